"""Getting a shell's environment back, without its secrets touching a file or an argument list."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from .children import Children

_SHELLS_OWN = ("_", "PWD", "OLDPWD", "SHLVL")
_END = b"\0\0"
_PYTHON_DUMP = "import os, sys; sys.stdout.buffer.writelines(b'%s=%s\\0' % pair for pair in os.environb.items())"


def open_fifo(path: Path) -> int:
    # Open for writing too, so that neither side waits for the other and no end-of-file comes between writers.
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def report_command(fifo_word: str) -> str:
    """The shell command that sends the environment to an `EnvironmentReport`, whose path is a shell word."""
    fallback = shlex.join([sys.executable, "-I", "-S", "-c", _PYTHON_DUMP])
    return f"{{ /usr/bin/env -0 2>/dev/null || {fallback}; printf '\\000'; }} >>{fifo_word}"


class EnvironmentReport:
    def __init__(self, children: Children, fifo: Path) -> None:
        self._data = bytearray()
        children.watch(open_fifo(fifo), self._data.extend)

    @property
    def arrived(self) -> bool:
        return _END in self._data

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """What the shell, which started with `given`, has exported."""
        pairs = (os.fsdecode(item).partition("=") for item in bytes(self._data).partition(_END)[0].split(b"\0"))
        exported = {name: value for name, _, value in pairs if name and name not in _SHELLS_OWN}
        # Some shells drop the names that they cannot spell.
        kept = {name: value for name, value in given.items() if name in _SHELLS_OWN or not name.isidentifier()}
        return {**kept, **exported}
