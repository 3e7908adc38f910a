"""Finding and reading data files, and creating a cached file once for all ranks."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from trainstack_trainer.errors import TrainerError


def list_files(paths: Sequence[str]) -> list[Path]:
    """The given files in order, with each folder's files in name order."""
    return [file for path in paths for file in _files(Path(path).expanduser())]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Hidden entries, such as .git, are not text and change under a run that resumes.
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainerError(
            f"cannot read the data {path.absolute()}: {error.strerror or error}; every node must be able to read it"
        ) from None


def make_once(path: Path, write: Callable[[BinaryIO], None]) -> None:
    """Create the file atomically, unless it exists. Among concurrent callers, one writes and the others wait."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("a") as lock:
        # On a file system without locks the work is repeated, which the rename makes harmless.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():
            return
        draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
        try:
            with draft.open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
