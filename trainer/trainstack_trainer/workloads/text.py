"""Training text, as bytes."""

from __future__ import annotations

import sysconfig
from collections.abc import Sequence
from pathlib import Path

from trainstack_trainer.errors import TrainerError

_STANDARD_LIBRARY_LIMIT_BYTES = 4 * 2**20


def read_text(paths: Sequence[str]) -> bytearray:
    """The given files and folders joined in order; without any, the source of Python's standard library."""
    if not paths:
        library = Path(sysconfig.get_path("stdlib"))
        return _join(sorted(library.glob("*.py")))[:_STANDARD_LIBRARY_LIMIT_BYTES]
    return _join([file for path in paths for file in _files(Path(path).expanduser())])


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Hidden entries, such as .git, are not text and change under a run that resumes.
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )


def _join(files: list[Path]) -> bytearray:
    text = bytearray()
    for file in files:
        try:
            text += file.read_bytes()
        except OSError as error:
            raise TrainerError(
                f"cannot read the data {file.absolute()}: {error.strerror}; every node must be able to read it"
            ) from None
    return text
