"""The lives of a stack that the soak plays."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from benchmarks.soak import census, journal
from benchmarks.soak.faults import Faults
from benchmarks.soak.stages import Stage
from benchmarks.soak.user import Run, Stuck, User


@dataclass
class Findings:
    duplicates: list[str] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    lost_checkpoints: list[str] = field(default_factory=list)
    stuck: list[str] = field(default_factory=list)
    resumes: int = 0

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
        self.user.start(verb)
        for _ in range(strikes):
            if self.faults.kills.total() < self.faults.wanted - Training.KILLS:
                self.faults.strike(self.user, verb)
        self.user.wait()


class Changes(Scenario):
    """Two light runs are deployed and changed. One completes. All is destroyed, deployed and destroyed again."""

    def __init__(self, stage: Stage, faults: Faults, findings: Findings) -> None:
        super().__init__(stage, faults, findings, {"a": Run("light.py"), "b": Run("light.py")})

    def story(self) -> None:
        chance = self.faults.random
        self.assail("up", 2)
        self.user.finish_up()
        full_at = chance.randrange(3)
        for number in range(3):
            self.change(self.user.runs[chance.choice("ab")])
            if number == full_at:
                self.faults.fill_disk(self.user, "up")
            self.assail("up", chance.randint(1, 2))
            if chance.random() < 0.5:  # Otherwise the next change meets what the faults have left.
                self.user.finish_up()
        self.let_finish("a")
        self.assail("up", 1)
        self.user.finish_up()
        self.destroy(1)
        self.user.runs["a"].retries += 1
        self.assail("up", 1)
        if chance.random() < 0.5:
            self.user.finish_up()
        if chance.random() < 0.5:
            self.faults.fill_disk(self.user, "destroy")
        self.destroy(2)

    def change(self, run: Run) -> None:
        kind = self.faults.random.choice(["arguments", "arguments", "memory", "retries", "suspend", "remove"])
        run.version += kind == "arguments"
        run.memory_mib += kind == "memory"
        run.retries += kind == "retries"
        run.suspend, run.listed = kind == "suspend", kind != "remove"


class Training(Scenario):
    """The built-in trainer loses workers and its disk while it saves, and then completes."""

    KILLS = 2

    def __init__(self, stage: Stage, faults: Faults, findings: Findings) -> None:
        super().__init__(stage, faults, findings, {"mlp": Run("built_in.py")})

    def story(self) -> None:
        self.assail("up", 0)
        for _ in range(self.KILLS):
            self.user.finish_up()
            time.sleep(self.faults.random.uniform(0, 0.5))
            self.faults.kill(self.user, "worker")
            time.sleep(0.5)
        self.user.finish_up()
        self.faults.fill_disk(self.user, "up")
        self.user.finish_up()
        self.let_finish("mlp")
        self.assail("up", 0)
        self.user.finish_up()
        self.destroy(0)
