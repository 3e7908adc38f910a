"""Edits the stack, runs `pulumi`, and recovers in no other way than docs/runs.md gives."""

import json
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.soak.journal import Journal
from benchmarks.soak.processes import MARK
from benchmarks.soak.stages import Stage
from tests.harness.project import Project, isolated_environment

NODES = 2
_PATIENCE_SECONDS = 240


class Stuck(Exception):
    """The documented recovery did not bring the stack to where it should be."""


@dataclass
class Run:
    script: str
    version: int = 1
    retries: int = 0
    memory_mib: int = 1024
    suspend: bool = False
    listed: bool = True
    finishing: bool = False


class User:
    def __init__(self, stage: Stage, runs: dict[str, Run]) -> None:
        bed = stage.bed
        self.stage, self.runs, self.journal = stage, runs, Journal(bed.shared)
        environment = isolated_environment(bed.folder) | bed.environment | {MARK: stage.mark}
        self.project = Project(bed.folder / "my project", environment, bed)
        self.project.create()
        shutil.copytree(Path(__file__).with_name("workers"), self.project.path / "workers")
        self.log = bed.folder / "pulumi.log"
        self.pulumi: subprocess.Popen[bytes] | None = None

    def say(self, text: str) -> None:
        with self.log.open("a") as log:
            log.write(f"\n== {time.strftime('%H:%M:%S')} {text}\n")

    def start(self, verb: str) -> subprocess.Popen[bytes]:
        """Starts `pulumi up` or `destroy`, unless it is running."""
        if self.pulumi and self.pulumi.poll() is None:
            return self.pulumi
        if self.pulumi and self.pulumi.returncode < 0:
            self.project.pulumi("cancel", "--yes")
        runs = {name: self._definition(name, run) for name, run in self.runs.items() if run.listed}
        self.project.write_config(self.stage.config() | {"queues": {"q": {"gpus": 4}}, "runs": runs})
        self.say(f"{verb} {self.runs}")
        words = ["pulumi", verb, "--yes", "--skip-preview", "--non-interactive", "--stack", self.project.stack]
        with self.log.open("a") as log:
            self.pulumi = subprocess.Popen(
                words, cwd=self.project.path, env=self.project.environment, stdout=log, stderr=log, process_group=0
            )
        return self.pulumi

    def is_busy(self) -> bool:
        return self.pulumi is not None and self.pulumi.poll() is None

    def wait(self) -> bool:
        """Whether the last command succeeded."""
        try:
            return self.pulumi is not None and self.pulumi.wait(_PATIENCE_SECONDS) == 0
        except subprocess.TimeoutExpired:
            raise Stuck("`pulumi` does not end") from None

    def finish_destroy(self) -> None:
        self._until("`destroy` to succeed", self.wait, lambda: self.start("destroy"))

    def finish_up(self) -> None:
        """Returns when the workers' own account shows each run training or finished, as the stack wants."""

        def recover() -> None:
            states = self._states()
            ended = [name for name, state in states.items() if state in ("failed", "lost", "cancelled")]
            for name in ended:
                self.runs[name].retries += 1
            if ended or "queued" in states.values() or not self.wait():
                self.start("up")

        self.wait()
        since = len(self.journal.entries())
        self._until("the runs to train", lambda: self.wait() and self._are_well(since), recover)
        for name, run in self.runs.items():
            if run.finishing:
                self.journal.note_completed(name, run.version)

    def _until(self, what: str, done: Callable[[], bool], recover: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not done():
            if time.monotonic() > deadline:
                raise Stuck(f"gave up waiting for {what}")
            recover()

    def _are_well(self, since: int) -> bool:
        def is_well(name: str, run: Run) -> bool:
            if run.finishing:
                return len(self.journal.ranks("finished", name, run.version)) == NODES
            return not run.listed or run.suspend or bool(self.journal.ranks("saved", name, run.version, since))

        deadline = time.monotonic() + 1.5
        while not (well := all(is_well(*each) for each in self.runs.items())) and time.monotonic() < deadline:
            time.sleep(0.1)
        return well

    def _states(self) -> dict[str, str]:
        """`status` tells a user which runs to resume. It is never evidence."""
        words = ["trainstack", "status", "--json", "--stack", self.project.stack]
        shown = subprocess.run(words, cwd=self.project.path, env=self.project.environment, capture_output=True).stdout
        states = {name: run for name, run in json.loads(shown or "{}").items() if name in self.runs}
        self.say(f"status { {name: (run['state'], run['reason']) for name, run in states.items()} }")
        return {name: run["state"] for name, run in states.items()}

    def _definition(self, name: str, run: Run) -> dict[str, Any]:
        return {
            "code": "workers",
            "script": run.script,
            "args": [self.stage.bed.shared_on_nodes, name, str(run.version)],
            "env": {MARK: self.stage.mark},
            "launcher": "direct",
            "nodes": NODES,
            "queue": "q",
            "memory_per_node": f"{run.memory_mib}Mi",
            "retries": run.retries,
            "suspend": run.suspend,
            "wait": "completed" if run.finishing else "running",
        }
