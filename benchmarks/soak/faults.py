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
_IDLE_SECONDS = 3


class Faults:
    def __init__(self, seed: int, wanted: int) -> None:
        self.random, self.wanted = random.Random(seed), wanted
        self.kills: Counter[str] = Counter()
        self.fills = 0
        self._most_writes = 10

    def strike(self, user: User, verb: str) -> None:
        """Kills a worker or the scheduler during a command, and later in it the command or the provider."""
        user.start(verb)
        first, second = sorted(self.random.randint(1, self._most_writes) for _ in range(2))
        self._await_writes(user, first)
        self._kill_one(user, ("worker", "scheduler"))
        self._await_writes(user, second - first)
        # The range follows what the commands have, so that few end before their moment and no step is out of reach.
        self._most_writes = self._most_writes + 1 if user.is_busy() else max(3, self._most_writes - 4)
        self._kill_one(user, ("pulumi", "provider"))
        user.wait()

    def _kill_one(self, user: User, victims: tuple[str, ...]) -> None:
        """Of the kind that is alive and has been hit least."""
        if alive := [victim for victim in victims if _candidates(user, victim)]:
            self.kill(user, min(alive, key=self.kills.__getitem__))

    def kill(self, user: User, victim: str) -> None:
        if not (found := _candidates(user, victim)):
            return
        chosen = self.random.choice(found)
        # A stopped container takes the plugins too. The OOM killer leaves them running.
        plugins = processes.descendants(chosen.pid) if victim == "pulumi" and self.random.random() < 0.5 else []
        words = processes.words(chosen)
        if processes.kill(chosen):
            self.kills[victim] += 1
            others = sum(map(processes.kill, plugins))
            user.say(f"killed {victim}, and {others} of its children: {' '.join(words)[:200]}")

    def fill_disk(self, user: User, verb: str) -> None:
        user.start(verb)
        self._await_writes(user, self.random.randint(1, 4))
        with user.stage.disk.full():
            user.say("filled the disk")
            time.sleep(1)
            _pause(self.random.uniform(0, 4), user.is_busy)
        user.say("freed the disk")
        self.fills += 1

    def _await_writes(self, user: User, writes: int) -> None:
        """Pulumi writes its state around every step, so counting those spreads the faults over a command's work."""
        while user.is_busy() and not _candidates(user, "provider"):
            time.sleep(0.05)
        for _ in range(writes):
            if not _await_write(user):
                break
        time.sleep(self.random.uniform(0, 0.05))


def _await_write(user: User) -> bool:
    seen = _written(user)
    _pause(_IDLE_SECONDS, lambda: user.is_busy() and _written(user) == seen)
    return _written(user) != seen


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
    providers = processes.having(processes.descendants(user.pulumi.pid), "trainstack.provider")
    return list(filter(_is_serving, providers))


def _is_serving(provider: psutil.Process) -> bool:
    """Killing one that is still importing its modules would prove nothing."""
    with contextlib.suppress(psutil.Error):
        return bool(provider.num_threads() > 1)
    return False
