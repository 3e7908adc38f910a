"""The lives of a stack that the soak plays."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from benchmarks.soak import census, journal
from benchmarks.soak.faults import Faults
from benchmarks.soak.stages import Stage
from benchmarks.soak.user import Run, Stuck, User

_CHANGES = 10


@dataclass
class Findings:
    duplicates: list[str] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    lost_checkpoints: list[str] = field(default_factory=list)
    stuck: list[str] = field(default_factory=list)
    resumes: int = 0
    plugins_left: int = 0

    def faults(self) -> list[str]:
        return [*self.duplicates, *self.orphans, *self.lost_checkpoints, *self.stuck]


class Scenario(ABC):
    def __init__(self, stage: Stage, faults: Faults, findings: Findings, runs: dict[str, Run]) -> None:
        self.stage, self.faults, self.findings = stage, faults, findings
        self.user = User(stage, runs)

    def play(self) -> None:
        twins: set[str] = set()
        with census.watching(self.stage, twins):
            try:
                self.story()
            except Stuck as error:
                self.findings.stuck.append(str(error))
        entries = self.user.journal.entries()
        self.findings.duplicates += [*twins, *journal.duplicates(entries)]
        self.findings.lost_checkpoints += journal.lost_checkpoints(entries, self.stage.locate)
        self.findings.plugins_left += census.plugins_left(self.stage)
        self.findings.resumes += sum(each["event"] == "resumed" and each["step"] > 0 for each in entries)

    @abstractmethod
    def story(self) -> None: ...

    def let_finish(self, name: str) -> None:
        run = self.user.runs[name]
        run.listed, run.suspend, run.finishing = True, False, True
        self.user.journal.let_finish(name, run.version)

    def destroy(self, strikes: int) -> None:
        self.assail("destroy", strikes)
        self.user.finish_destroy()
        self.findings.orphans += [each for each in census.orphans(self.stage) if each not in self.findings.orphans]

    def assail(self, verb: str, strikes: int) -> None:
        """Returns when the command has ended, well or not."""
        if not (strikes and self.is_owed_kills()):
            self.user.start(verb)
            self.user.wait()
            return
        for _ in range(strikes):
            self.faults.strike(self.user, verb)
            if self.user.wait():
                return

    def is_owed_kills(self) -> bool:
        return self.faults.kills.total() < self.faults.wanted


class Changes(Scenario):
    """Two light runs are deployed and changed. One completes. All is destroyed, deployed and destroyed again."""

    def __init__(self, stage: Stage, faults: Faults, findings: Findings) -> None:
        super().__init__(stage, faults, findings, {"a": Run("light.py"), "b": Run("light.py", retries=2)})

    def story(self) -> None:
        chance = self.faults.random
        self.assail("up", 2)
        self.user.finish_up()
        full_at = chance.randrange(_CHANGES)
        for number in range(_CHANGES):
            # Each change meets whatever the faults have left of the one before.
            self.change(self.user.runs[chance.choice("ab")])
            if number == full_at:
                self.faults.fill_disk(self.user, "up")
                self.user.finish_up()
            elif self.is_owed_kills():
                self.assail("up", 1)
        self.let_finish("a")
        self.assail("up", 1)
        self.user.finish_up()
        self.destroy(2)
        self.user.runs["a"].retries += 1
        self.assail("up", 1)
        self.user.finish_up()
        self.faults.fill_disk(self.user, "destroy")
        self.destroy(0)

    def change(self, run: Run) -> None:
        kind = self.faults.random.choice(["arguments", "arguments", "memory", "retries", "suspend", "remove"])
        run.version += kind == "arguments"
        run.memory_mib += kind == "memory"
        run.retries += kind == "retries"
        run.suspend, run.listed = kind == "suspend", kind != "remove"


class Training(Scenario):
    """The built-in trainer loses workers and its disk while it saves, and then completes."""

    def __init__(self, stage: Stage, faults: Faults, findings: Findings) -> None:
        super().__init__(stage, faults, findings, {"mlp": Run("built_in.py", retries=1)})

    def story(self) -> None:
        self.assail("up", 0)
        for _ in range(2):
            self.user.finish_up()
            time.sleep(self.faults.random.uniform(0, 0.5))
            if workers := self.stage.workers():
                self.faults.kill(self.user, "worker", self.faults.random.choice(workers))
            time.sleep(0.5)
        self.user.finish_up()
        self.faults.fill_disk(self.user, "up")
        self.user.finish_up()
        self.let_finish("mlp")
        self.assail("up", 0)
        self.user.finish_up()
        self.destroy(0)
