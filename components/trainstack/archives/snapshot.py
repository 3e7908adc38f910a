"""Hashes a folder's files when planning, and packs the same files when submitting."""

import gzip
import hashlib
import io
import os
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO

from trainstack.common.errors import TrainstackError
from trainstack_trainer.node.code import tree_digest

MAX_BYTES = 256 * 2**20
MAX_FILES = 50_000
_FIX = "List what is not code in .trainstackignore, and keep data on a `storage`."


def scan(folder: Path, paths: Iterable[Path], known: Mapping[str, str] | None = None) -> tuple[dict[str, str], int]:
    """Returns each file's mode and hash by its relative path, and the total size.

    The limits on the number and size of files are checked before any file is read. Those in `known` are not read again.
    """
    sizes: dict[str, int] = {}
    for path in paths:
        name = path.relative_to(folder).as_posix()
        if not is_utf8(name):
            raise TrainstackError(f"the name of {name!a} is not UTF-8. Rename it, or list it in .trainstackignore.")
        sizes[name] = path.stat().st_size
        if len(sizes) > MAX_FILES:
            raise TrainstackError(f"a snapshot holds at most {MAX_FILES} files, and {path.parent} passes that. {_FIX}")
    total = sum(sizes.values())
    if total > MAX_BYTES:
        largest = ", ".join(f"{name} ({_mib(sizes[name])})" for name in sorted(sizes, key=sizes.__getitem__)[:-6:-1])
        raise TrainstackError(
            f"this is {_mib(total)}, and a snapshot holds {_mib(MAX_BYTES)}. Largest: {largest}. {_FIX}"
        )
    return {name: (known or {}).get(name) or _read(folder / name)[0] for name in sizes}, total


def is_utf8(name: str) -> bool:
    """False for a file's name with other bytes, which cannot be sent."""
    return name == name.encode(errors="replace").decode()


def pack(folder: Path, names: Iterable[str], digest: str, stream: IO[bytes]) -> None:
    """Writes a reproducible tar.gz of the files. Raises if they no longer have the digest that was planned."""
    changed = f"the code in {folder} changed while Pulumi was running. Nothing was submitted with it: run again."
    files = {}
    with gzip.GzipFile("", "wb", 6, stream, mtime=0) as zipped, tarfile.open(fileobj=zipped, mode="w") as archive:
        for name in sorted(names):
            try:
                files[name], content = _read(folder / name)
            except FileNotFoundError:
                raise TrainstackError(changed) from None
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755 if files[name].startswith("x") else 0o644
            archive.addfile(member, io.BytesIO(content))
    if tree_digest(files) != digest:
        raise TrainstackError(changed)


def _read(path: Path) -> tuple[str, bytes]:
    content = path.read_bytes()
    return ("x" if os.stat(path).st_mode & 0o100 else "-") + hashlib.sha256(content).hexdigest(), content


def _mib(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"
