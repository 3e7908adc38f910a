"""Passes SIGTERM down a process group, from the top, so that a program can still use its helpers while it saves.

A signal to the whole group would also end a DataLoader's workers, and PyTorch then raises in the middle of the save.
So a process gets the signal only once every program above it has ended. Shells do not count as such programs, since
they pass no signal on to what they run.
"""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable

from .process_list import Process, list_processes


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

    def _living(self, among: Iterable[int] | None) -> dict[int, Process]:
        found = list_processes(among)
        return {
            pid: process for pid, process in found.items() if process.group in self._groups and not process.has_ended
        }
