"""Kills a process, or fills the disk, at a random moment of a `pulumi` command."""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable

import psutil

from benchmarks.soak import processes
from benchmarks.soak.user import User

VICTIMS = ("pulumi", "provider", "worker", "scheduler")
_MOST_WRITES = 14
_IDLE_SECONDS = 1.5


class Faults:
    def __init__(self, seed: int, wanted: int) -> None:
        self.random, self.wanted = random.Random(seed), wanted
        self.kills: Counter[str] = Counter()
        self.fills = 0

    def strike(self, user: User, verb: str) -> None:
        """The kind of victim that has been hit least goes next."""
        victim = min(self.random.sample(VICTIMS, len(VICTIMS)), key=self.kills.__getitem__)
        if victim in ("worker", "scheduler") and verb == "destroy" and not user.stage.workers():
            victim = self.random.choice(VICTIMS[:2])
        user.start(verb)
        self._await_moment(user)
        self.kill(user, victim)

    def kill(self, user: User, victim: str) -> None:
        while not (found := _candidates(user, victim)) and user.is_busy():
            time.sleep(0.05)
        if not found:
            return
        chosen = self.random.choice(found)
        # A stopped container takes the plugins too. The OOM killer leaves them running.
        plugins = processes.descendants(chosen.pid) if victim == "pulumi" and self.random.random() < 0.5 else []
        words = processes.words(chosen)
        if processes.kill(chosen):
            self.kills[victim] += 1
            others = sum(map(processes.kill, plugins))
            user.say(f"killed {victim}, and {others} of its children: {' '.join(words)[:200]}")
            if victim in ("pulumi", "provider"):
                user.wait()

    def fill_disk(self, user: User, verb: str) -> None:
        user.start(verb)
        self._await_moment(user)
        with user.stage.disk.full():
            user.say("filled the disk")
            time.sleep(1)
            _pause(self.random.uniform(0, 4), user.is_busy)
        user.say("freed the disk")
        self.fills += 1

    def _await_moment(self, user: User) -> None:
        """Pulumi writes its state around every step, so counting those spreads the faults over a command's work."""
        writes, seen = self.random.randint(1, _MOST_WRITES), _written(user)
        for number in range(writes):
            _pause(_IDLE_SECONDS if number else 60, lambda seen=seen: user.is_busy() and _written(user) == seen)
            if seen == (seen := _written(user)):
                break
        time.sleep(self.random.uniform(0, 0.05))


def _written(user: User) -> int:
    with contextlib.suppress(FileNotFoundError):
        return user.project.state_file.stat().st_mtime_ns
    return 0


def _pause(seconds: float, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + seconds
    while holds() and time.monotonic() < deadline:
        time.sleep(0.005)


def _candidates(user: User, victim: str) -> list[psutil.Process]:
    if victim == "worker":
        return user.stage.workers()
    if victim == "scheduler":
        return user.stage.schedulers()
    if not (user.pulumi and user.is_busy()):
        return []
    if victim == "pulumi":
        return [psutil.Process(user.pulumi.pid)]
    return processes.having(processes.descendants(user.pulumi.pid), "trainstack.provider")
