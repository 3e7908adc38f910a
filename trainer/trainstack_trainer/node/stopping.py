"""Passes SIGTERM down a process group, from the top, so that a program can still use its helpers while it saves.

A signal to the whole group would also end a DataLoader's workers, and PyTorch then raises in the middle of the save.
So a process gets the signal only once every program above it has ended. Shells do not count as such programs, since
they pass no signal on to what they run.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

SHELLS = frozenset({"sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish", "busybox"})


class _Process(NamedTuple):
    parent: int
    group: int
    program: str

    @property
    def is_shell(self) -> bool:
        return self.program in SHELLS


class GroupStop:
    """The stop of the process groups that these processes lead.

    Processes that start later are left alone, since they may be part of the save.
    """

    def __init__(self, leaders: Iterable[int]) -> None:
        self._groups = set(leaders)
        self._members = self._living(None)
        # `tee` ends by itself with its input. If it ended first, the next line that the program prints would raise.
        self._unsignalled = {pid for pid, process in self._members.items() if process.program != "tee"}

    def advance(self) -> None:
        """Signal the processes whose turn has come."""
        if not self._unsignalled:
            return
        self._members = self._living(self._members)
        self._unsignalled &= self._members.keys()
        # Shells come first, so that none goes on to its next command when its program ends.
        for pid in sorted(filter(self._is_due, self._unsignalled), key=lambda pid: not self._members[pid].is_shell):
            self._unsignalled.remove(pid)
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)

    def _is_due(self, pid: int) -> bool:
        above = self._members.get(self._members[pid].parent)
        while above and above.is_shell:
            above = self._members.get(above.parent)
        return above is None

    def _living(self, among: Iterable[int] | None) -> dict[int, _Process]:
        found = _from_proc(among) if sys.platform == "linux" else _from_ps(among)
        return {pid: process for pid, process in found.items() if process.group in self._groups}


def _from_proc(among: Iterable[int] | None) -> dict[int, _Process]:
    found = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if among is None else among:
        with contextlib.suppress(OSError, ValueError):
            # The command's name comes first, and may hold spaces and brackets.
            state, parent, group = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:3]
            if state != b"Z":
                found[pid] = _Process(int(parent), int(group), _program(pid))
    return found


def _program(pid: int) -> str:
    with contextlib.suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    return ""


def _from_ps(among: Iterable[int] | None) -> dict[int, _Process]:
    listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid=,pgid=,state=,comm="], capture_output=True, check=False)
    rows = (line.split(None, 4) for line in os.fsdecode(listing.stdout).splitlines())
    found = {
        int(pid): _Process(int(parent), int(group), os.path.basename("".join(name)))
        for pid, parent, group, state, *name in rows
        if not state.startswith("Z")
    }
    return found if among is None else {pid: found[pid] for pid in among if pid in found}
