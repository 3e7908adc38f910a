"""Starts and stops a job's supervisor. No process id is stored, so none can be signalled after it was reused."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trainstack.common.errors import TrainstackError
from trainstack.common.poll import poll_until
from trainstack.targets.local.spool import JobFolder, Phase, Spool
from trainstack_trainer.node.locks import locked

_TOKEN = "TRAINSTACK_JOB"
_STOP_SECONDS = 50  # The nodes' grace, and the supervisor's own on top of it.


def start(spool: Spool, job: JobFolder, job_secrets: Mapping[str, str]) -> None:
    """Starts the job's supervisor. Secrets are handed over in the environment, and never touch the disk."""
    token = secrets.token_hex(16)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PULUMI_", "GRPC_"))}
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    (job.path / "stop").unlink(missing_ok=True)
    job.set_progress(replace(job.progress(), phase=Phase.SUBMITTING, reason="", token=token))
    with locked(job.path / "alive") as alive, (job.path / "supervisor.log").open("ab") as log:
        subprocess.run(
            [sys.executable, "-m", "trainstack.targets.local.supervisor", spool.path, job.path.name, str(alive)],
            env={**inherited, "PATH": path, **job_secrets, _TOKEN: token},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            pass_fds=[alive],
            start_new_session=True,
            check=False,
        )
    if job.progress().phase is Phase.SUBMITTING:
        raise TrainstackError(f"The job's supervisor did not start. See {job.path / 'supervisor.log'}.")


def stop(job: JobFolder) -> None:
    """Returns when nothing of the job runs. If it was live, it ends as withdrawn, unless it completes first."""
    if job.is_alive():
        (job.path / "stop").touch()
        if not _ends(job, _STOP_SECONDS):
            _kill_leftovers(job)
            if not _ends(job, 10):
                raise TrainstackError(f"The job in {job.path} does not stop. Stop it on {job.require_job().host}.")
            job.set_progress(replace(job.progress(), phase=Phase.WITHDRAWN, reason=""))
    _kill_leftovers(job)


def _ends(job: JobFolder, seconds: float) -> bool:
    return bool(poll_until(lambda: not job.is_alive(), seconds=seconds, pause=0.05))


def _kill_leftovers(job: JobFolder) -> None:
    """Kills what outlived a killed supervisor and its launchers, by the random token in its environment.

    A descriptor pins each process before its environment is read, so the signal cannot reach a successor.
    """
    token = job.progress().token
    if not token or not hasattr(os, "pidfd_open"):
        return
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(os.pidfd_open(int(pid)), "rb") as process:
            if f"{_TOKEN}={token}".encode() in Path("/proc", pid, "environ").read_bytes().split(b"\0"):
                signal.pidfd_send_signal(process.fileno(), signal.SIGKILL)
