"""Kills a process, or fills the disk, at a random moment of a `pulumi` command."""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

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
        self._most_writes = 6

    def strike(self, user: User, verb: str) -> None:
        """During one command, kills a worker or the scheduler, and the command or the provider."""
        pulumi = psutil.Process(user.start(verb).pid)
        provider = _await_provider(user, pulumi)
        first, second = (self.random.randint(0, self._most_writes) for _ in range(2))
        # Each keeps its own time, since looking for a victim takes longer than a step of Pulumi's.
        with ThreadPoolExecutor() as pool:
            beside = pool.submit(self._strike_job, user, first, random.Random(self.random.random()))
            self._strike_command(user, second, pulumi, provider)
            beside.result()
        user.wait()

    def _strike_job(self, user: User, writes: int, chance: random.Random) -> None:
        _await_writes(user, writes, chance)
        found = {"worker": user.stage.workers(), "scheduler": user.stage.schedulers()}
        if victim := min(filter(found.get, found), key=self.kills.__getitem__, default=None):
            self.kill(user, victim, chance.choice(found[victim]))

    def _strike_command(self, user: User, writes: int, pulumi: psutil.Process, provider: psutil.Process | None) -> None:
        victim = min(("pulumi", "provider"), key=self.kills.__getitem__)
        # A stopped container takes the plugins too. The OOM killer leaves them running.
        plugins = processes.descendants(pulumi.pid) if self.random.random() < 0.5 and victim == "pulumi" else []
        _await_writes(user, writes, self.random)
        hit = provider and self.kill(user, victim, pulumi if victim == "pulumi" else provider)
        for plugin in plugins:
            processes.kill(plugin)
        # The range follows what the commands have, so that few end before their moment and no step is out of reach.
        self._most_writes = self._most_writes + 1 if hit else self._most_writes // 2

    def kill(self, user: User, victim: str, process: psutil.Process) -> bool:
        words = processes.words(process)
        if hit := processes.kill(process):
            self.kills[victim] += 1
            user.say(f"killed {victim}: {' '.join(words)}")
        return hit

    def fill_disk(self, user: User, verb: str) -> None:
        _await_provider(user, psutil.Process(user.start(verb).pid))
        _await_writes(user, self.random.randint(0, 4), self.random)
        with user.stage.disk.full():
            user.say("filled the disk")
            time.sleep(1)
            _pause(self.random.uniform(0, 4), user.is_busy)
        user.say("freed the disk")
        self.fills += 1
        user.wait()


def _await_provider(user: User, pulumi: psutil.Process) -> psutil.Process | None:
    """Until it has the threads of a server. Killing anything before that would prove little."""
    while user.is_busy():
        with contextlib.suppress(psutil.Error):
            for provider in processes.having(pulumi.children(), "trainstack.provider"):
                _pause(60, lambda provider=provider: user.is_busy() and provider.num_threads() == 1)
                return provider
        time.sleep(0.1)
    return None


def _await_writes(user: User, writes: int, chance: random.Random) -> None:
    """Pulumi writes its state around every step, so counting those spreads the faults over a command's work."""
    for _ in range(writes):
        if not _await_write(user):
            break
    time.sleep(chance.uniform(0, 0.05))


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
        time.sleep(0.01)
