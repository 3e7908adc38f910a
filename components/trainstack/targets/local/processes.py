"""Starts and stops a job's supervisor. No process id is stored, so none can be signalled after it was reused."""

import contextlib
import errno
import json
import os
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

from trainstack.common.errors import TrainstackError
from trainstack.common.poll import poll_until
from trainstack.planning.manifest_format import STOP_GRACE_SECONDS
from trainstack.targets.local.admission import Grant
from trainstack.targets.local.environment import TOKEN, Environment
from trainstack.targets.local.spool import JobFolder, Phase, Spool
from trainstack_trainer.node.locks import locked

_STOP_SECONDS = 20
"""How long the launchers and the supervisor may take to end, after the workers' grace."""
_PASSING_ERRORS = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


def start(
    spool: Spool, job: JobFolder, grant: Grant, environment: Environment, stdout: int = subprocess.DEVNULL
) -> subprocess.Popen[bytes] | None:
    """Starts the supervisor of a job that has been admitted, or says in its log why not. Hold the admission lock.

    The supervisor inherits the lock on `alive`. So wherever we are killed, the job either has a supervisor, or is
    `starting` without being alive, and then still waits. The process returned ends as soon as it has detached.
    """
    progress = job.progress()
    given = {"devices": grant.devices, "locks": grant.locks, "settings": json.loads(environment.settings)}
    given["secret_names"] = list(environment.secrets)
    program = [environment.python, "-m", "trainstack.targets.local.supervisor", json.dumps(given)]
    with locked(job.path / "alive") as alive, job.log.open("ab") as log:
        spool.mark("supervised", job.name)
        job.set_progress(replace(progress, phase=Phase.RUNNING, starting=True, waits_for_devices=False))
        try:
            return subprocess.Popen(
                [*program, spool.path, job.name, str(alive)],
                env={**environment.variables(), **environment.secrets, TOKEN: progress.token or ""},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=log,
                pass_fds=[alive, *grant.locks],
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _PASSING_ERRORS:
                raise
            log.write(f"The supervisor cannot be started: {error}\n".encode())
            return None


def await_stop(job: JobFolder) -> None:
    """Returns when nothing runs of a job that has ended, or has been told to stop."""
    spooled = job.job()
    grace_seconds = spooled.manifest["stop_grace_seconds"] if spooled else STOP_GRACE_SECONDS
    if not _ends(job, grace_seconds + _STOP_SECONDS):
        _kill_leftovers(job)
        if not _ends(job, 10):
            raise TrainstackError(f"The job in {job.path} does not stop. Stop it on {job.require_job().host}.")
        job.set_progress(replace(job.progress(), phase=Phase.WITHDRAWN, reason=""))
    elif _has_lost_its_supervisor(job):  # One that has recorded an end has left nothing.
        _kill_leftovers(job)


def _has_lost_its_supervisor(job: JobFolder) -> bool:
    progress = job.progress()
    return progress.phase is Phase.RUNNING and not progress.needs_dispatcher(is_alive=False) and not job.is_alive()


def _ends(job: JobFolder, seconds: float) -> bool:
    """A job that is alive and has not been told to stop has been submitted since."""
    return bool(poll_until(lambda: not (job.is_alive() and job.is_told_to_stop()), seconds=seconds, pause=0.05))


def _kill_leftovers(job: JobFolder) -> None:
    """Kills what outlived a killed supervisor and its launchers, by the random token in its environment.

    A descriptor pins each process before its environment is read, so the signal cannot reach a successor.
    """
    token = job.progress().token
    if not token or not hasattr(os, "pidfd_open"):
        return
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(os.pidfd_open(int(pid)), "rb") as process:
            if f"{TOKEN}={token}".encode() in Path("/proc", pid, "environ").read_bytes().split(b"\0"):
                signal.pidfd_send_signal(process.fileno(), signal.SIGKILL)
