"""Prints the live table: redrawn in place on a terminal, and as one line for each change anywhere else."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import TextIO

from trainstack.cli.large_sweeps import URGENCY, Progress, fold, split, tally
from trainstack.cli.live.board import Row
from trainstack.common.table import clip, printable, table

_BAR = 10


def frame(rows: Sequence[Row], notice: str, columns: int, height: int) -> list[str]:
    """The table's lines for a terminal of this size. If not all runs fit, running and failed ones come first."""
    summary = tally(rows)
    room = max(0, height - (3 if notice else 2))  # The heading, the summary and the notice take a line each.
    if len(rows) > room:
        # A large sweep's running points get half of the room, so that they do not crowd out its failed ones.
        shown = sorted(fold(rows, running=room // 2)[0], key=lambda row: URGENCY.index(row.state))[:room]
        rows, summary = shown, f"{len(rows) - len(shown):,} not shown; {summary}"
    lines = [*(_table(rows, columns) if rows else []), *filter(None, [summary, notice])]
    return [clip(line, columns) for line in lines[-height:]]


def last_frame(rows: Sequence[Row], notice: str, columns: int) -> list[str]:
    """The table that stays. It is never redrawn, so it may scroll, and leaves out only points of large sweeps."""
    shown, counts = fold(rows)
    lines = [*(_table(shown, columns) if shown else []), *counts, *filter(None, [tally(rows), notice])]
    return [clip(line, columns) for line in lines]


def _table(rows: Sequence[Row], columns: int) -> list[str]:
    cells = [("STATE", "PROGRESS", "LOSS", "LEFT")]
    cells += [(row.state, _progress(row, bar=columns >= 100), row.loss, row.left) for row in rows]
    has_reasons = any(row.reason for row in rows)
    reserved = max(map(len, table(cells).split("\n"))) + 2 + (20 if has_reasons else 0)
    names = ["RUN", *(_shortened(printable(row.name), max(16, columns - reserved)) for row in rows)]
    reasons = ["DETAIL" if has_reasons else "", *(row.reason for row in rows)]
    return table([(name, *own, reason) for name, own, reason in zip(names, cells, reasons, strict=True)]).split("\n")


def _shortened(name: str, columns: int) -> str:
    """Shortens a run's name in the middle, because the names of a sweep's points differ at the end."""
    head = columns // 3
    return clip(name if len(name) <= columns else f"{name[:head]}...{name[head + 3 - columns :]}", columns)


def _progress(row: Row, bar: bool) -> str:
    if row.done is None:
        return row.steps
    drawn = f"[{'#' * int(row.done * _BAR):-<{_BAR}}] " if bar else ""
    return f"{drawn}{int(row.done * 100):3}% {row.steps}"


class Screen:
    """Redraws the table in place on a terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._drawn = 0
        self._columns = 0

    @staticmethod
    def suits(stream: TextIO) -> bool:
        return stream.isatty() and os.environ.get("TERM") != "dumb"

    def show(self, rows: Sequence[Row], notice: str, final: bool) -> None:
        """Draws over the previous table."""
        columns, height = shutil.get_terminal_size()
        width = max(1, columns - 1)
        lines = last_frame(rows, notice, width) if final else frame(rows, notice, width, max(1, height - 1))
        # Narrowing the window wraps the old lines, so their number is unknown and we start from the top.
        back = "\x1b[H" if columns < self._columns else f"\r\x1b[{self._drawn}A" if self._drawn else "\r"
        self._stream.write(back + "\x1b[J" + "".join(f"{line}\n" for line in lines))
        self._stream.flush()
        self._drawn, self._columns = len(lines), columns


class Pipe:
    """Prints a line whenever a run changes, for output that is not a terminal. A large sweep is summed up."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._printed: dict[str, Row] = {}
        self._sweeps: dict[str, Progress] = {}
        self._notice = ""

    def show(self, rows: Sequence[Row], notice: str, final: bool) -> None:
        """Prints the rows that changed. A new estimate of the time left does not count as a change."""
        plain, large = split(rows)
        current = {row.name: replace(row, left="") for row in plain}
        lines = [_line(row) for row in plain if current[row.name] != self._printed.get(row.name)]
        present = {name for row in rows for name in (row.name, row.sweep)}
        lines += [f"{name}: removed from the stack" for name in (*self._printed, *self._sweeps) if name not in present]
        self._sweeps = {name: self._sweeps.get(name) or Progress(name) for name in large}
        for name, points in large.items():
            troubled, counts = self._sweeps[name].news(points)
            lines += [*map(_line, troubled), *counts]
        lines += [notice] if notice and notice != self._notice else []
        self._printed, self._notice = current, notice
        self._stream.writelines(f"{printable(line)}\n" for line in lines)
        self._stream.flush()


def _line(row: Row) -> str:
    parts = [row.steps and f"step {row.steps}", row.loss and f"loss {row.loss}", row.left and f"{row.left} left"]
    return f"{row.name}: " + ", ".join(filter(None, [row.state, *parts, row.reason]))
