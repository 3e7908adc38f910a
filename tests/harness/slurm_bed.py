"""The real Slurm that SLURM_CONF names. Each test has an owner of its own, so that several can run at once."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
from pathlib import Path

from tests.harness.bed import Bed
from tests.harness.names import queue_names
from tests.harness.waiting import eventually


def slurm(*words):
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + done.stdout
    return done.stdout


def spy_on(project, command, script):
    """Puts a wrapper before one of Slurm's commands."""
    folder = project.path.parent / "bin"
    folder.mkdir(exist_ok=True)
    (folder / command).write_text(f"#!/bin/sh\nreal={shutil.which(command)}\n{script}\n")
    (folder / command).chmod(0o755)
    project.environment["PATH"] = f"{folder}:{project.environment['PATH']}"


class SlurmBed(Bed):
    shortest_time_limit = "1m"

    def __init__(self, folder):
        super().__init__(folder)
        self.owner = secrets.token_hex(4)
        self.conf = folder / "slurm.conf"
        self.conf.write_text(Path(os.environ["SLURM_CONF"]).read_text())
        self.environment = {"SLURM_CONF": str(self.conf)}

    def config(self):
        return {"target": {"kind": "slurm", "owner": self.owner, "root": str(self.shared / "runs")}}

    def hidden_gpus(self, number):
        return {"slurm": {"directives": {"gres": f"gpu:{number}"}}}

    def jobs(self, states="PENDING,RUNNING,COMPLETING"):
        listing = slurm("squeue", "--noheader", f"--states={states}", "--format=%i %Z").splitlines()
        return [line.split()[0] for line in listing if f"/{self.owner}/" in line]

    def _entries(self):
        return sorted(path.name for path in (self.folder / "home" / "slurm").glob("*.json"))

    def objects(self):
        names = queue_names(self.owner)
        made = slurm("sacctmgr", "-nP", "show", "qos", "format=name") + slurm(
            "sacctmgr", "-nP", "show", "account", "format=account"
        )
        return [*self.jobs(), *self._entries(), *(name for name in names if name in made)]

    def has_job(self):
        return bool(self._entries())

    def forget(self):
        eventually(lambda: not self.jobs("all"), "the controller to forget the jobs", pause=0.5)

    def vanish(self):
        """Slurm's accounting would still know the jobs by id, so our record of the ids is deleted too."""
        slurm("scancel", "--signal=KILL", "--full", *self.jobs())
        self.forget()
        shutil.rmtree(self.folder / "home" / "slurm")

    def preempt(self):
        slurm("scontrol", "requeue", *self.jobs())

    @contextlib.contextmanager
    def configured(self, *lines, without=()):
        """Changes what the clients are told about the cluster."""
        working = self.conf.read_text()
        kept = [line for line in working.splitlines() if not line.startswith(without)]
        self.conf.write_text("\n".join([*kept, *lines, ""]))
        try:
            yield
        finally:
            self.conf.write_text(working)

    @contextlib.contextmanager
    def unreachable(self):
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            lines = ("SlurmctldHost=localhost", f"SlurmctldPort={deaf.getsockname()[1]}", "MessageTimeout=2")
            with self.configured(*lines, without=("SlurmctldHost", "SlurmctldPort", "MessageTimeout")):
                yield

    def close(self):
        if left := self.jobs():
            slurm("scancel", *left)
