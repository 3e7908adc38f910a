"""Starts and stops a job's supervisor. No process id is stored, so none can be signalled after it was reused."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from trainstack.common.errors import TrainstackError
from trainstack.targets.local.spool import SUBMITTING, WITHDRAWN, JobFolder, Spool
from trainstack_trainer.node.locks import locked

_MARK = "TRAINSTACK_JOB"
_STOP_SECONDS = 50  # The nodes' grace, and the supervisor's own on top of it.


def start(spool: Spool, job: JobFolder, job_secrets: Mapping[str, str]) -> None:
    """Secrets are handed over in the environment, and never touch the disk."""
    mark = secrets.token_hex(16)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PULUMI_", "GRPC_"))}
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    (job.path / "stop").unlink(missing_ok=True)
    job.set_status(state=SUBMITTING, reason="", mark=mark)
    with locked(job.path / "alive") as alive, (job.path / "supervisor.log").open("ab") as log:
        subprocess.run(
            [sys.executable, "-m", "trainstack.targets.local.supervisor", spool.path, job.path.name, str(alive)],
            env={**inherited, "PATH": path, **job_secrets, _MARK: mark},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            pass_fds=[alive],
            start_new_session=True,
            check=False,
        )
    if job.status()["state"] == SUBMITTING:
        raise TrainstackError(f"The job's supervisor did not start. See {job.path / 'supervisor.log'}.")


def stop(job: JobFolder) -> None:
    """Returns when nothing of the job runs. If it was live, it ends as withdrawn, unless it completes first."""
    if job.is_alive():
        (job.path / "stop").touch()
        if not _ends(job, _STOP_SECONDS):
            _kill_marked(job)
            if not _ends(job, 10):
                raise TrainstackError(f"The job in {job.path} does not stop. Stop it on {job.request()['host']}.")
            job.set_status(state=WITHDRAWN, reason="")
    _kill_marked(job)


def _ends(job: JobFolder, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while job.is_alive() and time.monotonic() < deadline:
        time.sleep(0.05)
    return not job.is_alive()


def _kill_marked(job: JobFolder) -> None:
    """Finds what outlived a killed supervisor and its launchers, by the random mark in its environment.

    A descriptor pins each process before its environment is read, so the signal cannot reach a successor.
    """
    mark = job.status().get("mark")
    if not mark or not hasattr(os, "pidfd_open"):
        return
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(os.pidfd_open(int(pid)), "rb") as process:
            if f"{_MARK}={mark}".encode() in Path("/proc", pid, "environ").read_bytes().split(b"\0"):
                signal.pidfd_send_signal(process.fileno(), signal.SIGKILL)
