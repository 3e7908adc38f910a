"""Explains the failure of a command that is a script, where the system's own message is misleading."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence

from .errors import Failure
from .process_list import SHELLS

_FIRST_LINE_BYTES = 4096


@contextlib.contextmanager
def explaining_script(command: Sequence[str], env: Mapping[str, str]) -> Iterator[None]:
    """Add what is wrong with the command's script, if anything is, to a failure."""
    try:
        yield
    except Failure as failure:
        if fault := _fault(command, env):
            failure.args = (f"{failure}; {fault}",)
        raise


def _fault(command: Sequence[str], env: Mapping[str, str]) -> str | None:
    by_shell = os.path.basename(command[0]) in SHELLS
    if by_shell:
        name = path = next((word for word in command[1:] if os.path.isfile(word)), "")
    else:
        name, path = command[0], shutil.which(command[0], path=env.get("PATH", os.defpath)) or command[0]
    try:
        with open(path, "rb") as file:
            line = file.readline(_FIRST_LINE_BYTES)
    except (OSError, ValueError):
        return None
    if line.endswith(b"\r\n") and (by_shell or line.startswith(b"#!")):
        return f"{name} has Windows line endings (CRLF), so convert it with dos2unix or save it with LF"
    if not by_shell and line.startswith(b"#!") and (words := line[2:].split()) and not os.path.exists(words[0]):
        return f"the first line of {name} names {os.fsdecode(words[0])}, which is not on this node"
    return None
