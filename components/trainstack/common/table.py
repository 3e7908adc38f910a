"""Plain tables for the terminal."""

import unicodedata
from collections.abc import Sequence

MAX_LISTED_POINTS = 8
"""Tables and logs sum up a sweep that has more points than this."""


def printable(text: str) -> str:
    """Escapes control characters, so that a user's text, such as a run's name, cannot control the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def clip(text: str, columns: int) -> str:
    """The text, escaped and cut to that many terminal columns. An ellipsis marks a cut."""
    text = printable(text)
    if _width(text) <= columns:
        return text
    text = text[:columns]
    while text and _width(text) > columns - 3:
        text = text[:-1]
    return text + "..."[:columns]


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)) for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)
