"""Stands in for a container: `container.py SPEC` runs one command, and nothing that it starts outlives it.

A `T` on stdin sends SIGTERM to the command alone, as a container runtime does. Anything else, or the end of stdin,
kills every process in the container.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36


def kill_descendants():
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        os.wait()


def wait_for(command):
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == command:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        if not pid and select.select([0], [], [], 0.05)[0]:
            os.kill(command, signal.SIGTERM if os.read(0, 1) == b"T" else signal.SIGKILL)


def main():
    spec = json.loads(Path(sys.argv[1]).read_text())
    # Orphans come to this process, so those that left the session are still found.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    command = subprocess.Popen(
        ["bash", "-c", spec["command"]], env=spec["environment"], stdin=subprocess.DEVNULL, start_new_session=True
    )
    try:
        return wait_for(command.pid)
    finally:
        kill_descendants()


if __name__ == "__main__":
    sys.exit(main())
