"""Training text, from plain files and JSON Lines."""

from __future__ import annotations

import json
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainstack_trainer.data.files import list_files, reading
from trainstack_trainer.errors import TrainerError

_STANDARD_LIBRARY_LIMIT_BYTES = 4 * 2**20


def text_files(paths: Sequence[str]) -> list[Path]:
    """The files under the given paths. With no paths, the source files of Python's standard library."""
    return list_files(paths) if paths else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


def read_text(paths: Sequence[str], column: str = "text") -> bytearray:
    """The given files and folders joined in order. A newline ends each document of a JSON Lines file."""
    text = bytearray()
    for file in text_files(paths):
        if is_json_lines(file):
            for document in documents(file, column):
                text += document.encode() + b"\n"
        else:
            with reading(file):
                text += file.read_bytes()
    return text if paths else text[:_STANDARD_LIBRARY_LIMIT_BYTES]


def is_json_lines(file: Path) -> bool:
    return file.suffix in (".jsonl", ".ndjson")


def documents(file: Path, column: str) -> Iterator[str]:
    """One column of a JSON Lines file."""
    with reading(file), file.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if line.strip():
                yield _column(line, column, f"line {number} of {file}")


def _column(line: bytes, column: str, place: str) -> str:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise TrainerError(f"{place} is not JSON ({error}); write one object a line") from None
    if not isinstance(row, dict):
        raise TrainerError(f"{place} is not a JSON object; write one object a line")
    text = row.get(column)
    if not isinstance(text, str):
        raise TrainerError(f"{place} has no text under {column!r}; set text_column to one of: {', '.join(row)}")
    # JSON can hold half of a surrogate pair, which UTF-8 cannot.
    return text.encode(errors="replace").decode()
