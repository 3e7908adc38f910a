"""Makes sure that no descendant outlives the launcher.

Only our own children are signalled, which is safe because the kernel cannot reuse a child's id before we reap it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time

from .process_list import list_processes

_LINUX = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILL_TIMEOUT_SECONDS = 60


def become_subreaper(adopts: bool = True) -> None:
    """Adopt orphaned descendants, so that `kill_children` also finds daemons. Does nothing off Linux."""
    _prctl(_PR_SET_CHILD_SUBREAPER, int(adopts))


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent dies. Does nothing off Linux."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_children() -> None:
    """SIGKILL and reap our children until there are none. No other thread may reap meanwhile.

    Gives up after a minute, because a process that is stuck in a driver cannot be killed.
    """
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
    while _reap_and_look_for_more() and time.monotonic() < deadline:
        own = [pid for pid, process in list_processes().items() if process.parent == os.getpid()]
        for pid in own:
            with contextlib.suppress(OSError):
                # This raises for anything but our child, whatever the process listing said.
                if os.waitpid(pid, os.WNOHANG)[0] == 0:
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _prctl(option: int, value: int) -> None:
    if _LINUX:
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _reap_and_look_for_more() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
