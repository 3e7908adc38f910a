"""Reads Lightning's `metrics.csv` as it grows. Lightning writes the whole file again when it gains a column."""

from __future__ import annotations

import csv
import dataclasses
import os
import zlib

from .points import Point, numbers

_BLOCK_BYTES = 32 * 1024
_MOST_ROWS = 1000
_SKIMMED_ROWS = 10


@dataclasses.dataclass
class CsvFile:
    offset: int = 0
    rows: int = 0
    """How many rows come before `offset`."""
    rows_read: int = 0
    """How many rows have been collected. It is more than `rows` while a rewritten file is being passed over."""
    columns: int = 0
    first_row: int = 0
    """A checksum of the first row's values. It tells a rewritten file from a new one."""

    def skip(self, descriptor: int, size: int) -> None:
        self._follow(descriptor, size)
        self.offset = size

    def read(self, descriptor: int, size: int, skim: bool) -> list[Point] | None:
        """The points of the next block, or None if there is nothing new. An unfinished row is left for later."""
        header = self._follow(descriptor, size)
        block = os.pread(descriptor, _BLOCK_BYTES, self.offset) if "step" in header else b""
        if not block or self._header(descriptor)[0] != header:  # It may have been rewritten meanwhile.
            return None
        *lines, unfinished = block.split(b"\n", _MOST_ROWS)
        if not lines and len(block) < _BLOCK_BYTES:
            return None
        self.offset += len(block) - len(unfinished) if lines else len(block)
        new = lines[max(0, self.rows_read - self.rows) :]
        self.rows += len(lines)
        self.rows_read = max(self.rows_read, self.rows)
        rows = map(_cells, _sample(new, header) if skim else new)
        points = (numbers(dict(zip(header, cells))) for cells in rows if len(cells) == len(header))
        return [point for point in points if "step" in point]

    def _follow(self, descriptor: int, size: int) -> list[str]:
        """Return the columns, and go back to the first row if the file was rewritten or replaced."""
        header, start, first_row = self._header(descriptor)
        if header and ((len(header), first_row) != (self.columns, self.first_row) or size < self.offset):
            if first_row != self.first_row or len(header) <= self.columns:
                self.rows_read = 0
            self.offset, self.rows, self.columns, self.first_row = start, 0, len(header), first_row
        return header

    @staticmethod
    def _header(descriptor: int) -> tuple[list[str], int, int]:
        """The columns, where the first row starts, and its checksum. There are no columns until it is whole."""
        lines = os.pread(descriptor, _BLOCK_BYTES, 0).split(b"\n", 2)
        if len(lines) < 3:
            return [], 0, 0
        header = _cells(lines[0])
        filled = sorted((name, cell) for name, cell in zip(header, _cells(lines[1])) if cell)
        return header, len(lines[0]) + 1, zlib.crc32(ascii(filled).encode())


def _cells(line: bytes) -> list[str]:
    text = line.decode(errors="replace").rstrip("\r")
    try:
        return next(csv.reader([text])) if '"' in text else text.split(",")
    except csv.Error:
        return []


def _sample(lines: list[bytes], header: list[str]) -> list[bytes]:
    """The last rows, and those that have a value in the first column about validation."""
    older, last = lines[:-_SKIMMED_ROWS], lines[-_SKIMMED_ROWS:]
    column = next((index for index, name in enumerate(header) if "val" in name), None)
    if column is None:
        return last
    validation = [line for line in older if b"".join(line.split(b",")[column : column + 1]).strip()]
    return validation[-_SKIMMED_ROWS:] + last
