"""Marks output folders, so that one inside a folder of code never becomes part of its snapshot."""

from pathlib import Path

OUTPUT_MARKER = ".trainstack-output"


def mark_output(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / OUTPUT_MARKER).touch()
