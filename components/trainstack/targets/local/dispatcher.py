"""The detached process that admits a spool's waiting jobs, and lives only while there are any.

All that it alone knows is the jobs' environments. A standby has a copy of those, and starts another
dispatcher if this one is killed.
"""

import contextlib
import itertools
import json
import os
import select
import socket
import stat
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from trainstack.common.errors import TrainstackError
from trainstack.common.poll import OUTAGE_SECONDS
from trainstack.targets.local import channel
from trainstack.targets.local.environment import Environment
from trainstack.targets.local.line import Line
from trainstack.targets.local.spool import Spool

_TICK_SECONDS = 0.25
_TICK_SECONDS_PER_SUPERVISOR = 0.005
_SHORT_LINE = 50
"""Up to this length, each change is followed by a round at once."""
_PAUSE_SECONDS_PER_JOB = 30e-6
"""Between the rounds of a longer line, so that they take a fixed share of the time while thousands are submitted."""
_OFFER_SECONDS = 5.0
"""How long a new dispatcher waits for the environments that other processes are known to have."""
_PEER_SECONDS = 5.0


class Standby:
    """Our end of `standby.py`. The environments are changed only through it, so that it always has them all."""

    def __init__(self, arguments: Sequence[str], descriptors: Sequence[int]) -> None:
        self._arguments, self._descriptors = arguments, descriptors
        self.environments: dict[str, Environment] = {}
        self._connection: socket.socket | None = None
        if stat.S_ISSOCK(os.fstat(0).st_mode):  # It has started us, in place of a dispatcher that was killed.
            self._connection = socket.socket(fileno=os.dup(0))
            with contextlib.suppress(OSError, ValueError, IndexError), self._connection.makefile("rb") as lines:
                for line in itertools.takewhile(lambda line: line != b"end\n", lines):
                    environment = Environment.load(json.loads(line.split(maxsplit=2)[2]))
                    self.environments[environment.key] = environment

    def ensure(self) -> list[socket.socket]:
        """Starts one if there is none. Returns what becomes readable when it dies."""
        if self._connection and select.select([self._connection], [], [], 0)[0]:
            self._connection.close()
            self._connection = None
        if self._connection is None:
            with contextlib.suppress(OSError, subprocess.SubprocessError):  # The next call tries again.
                self._start()
        return [self._connection] if self._connection else []

    def keep(self, environment: Environment) -> None:
        self.environments[environment.key] = environment
        self._tell(f"keep {environment.key} {json.dumps(environment.dump())}")

    def drop(self, key: str) -> None:
        del self.environments[key]
        self._tell(f"drop {key}")

    def end(self) -> None:
        self._tell("end")

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("standby.py")), *self._arguments]
            subprocess.run(program, stdin=theirs.fileno(), pass_fds=self._descriptors, process_group=0, check=True)
            self._connection = ours.dup()
        for environment in list(self.environments.values()):
            self.keep(environment)

    def _tell(self, line: str) -> None:
        if self._connection:
            with contextlib.suppress(ConnectionError):
                self._connection.sendall(f"{line}\n".encode())


class Dispatcher:
    def __init__(self, spool: Spool, lock: int, listener: socket.socket, standby: Standby) -> None:
        self._spool, self._lock, self._listener, self._standby = spool, lock, listener, standby
        self._environments = standby.environments
        self._has_had_offer = bool(self._environments)
        self._line: Line | None = None
        self._began = self._spool_seen_at = self._due_at = time.monotonic()
        self._rested_at = 0.0
        self._trouble = ""
        self._is_done = False

    def run(self) -> None:
        self._standby.ensure()
        self._look()
        while not self._is_done:
            watched = [self._listener, *self._standby.ensure()]
            ready = select.select(watched, [], [], max(0, self._due_at - time.monotonic()))[0]
            if ready == [self._listener]:  # A standby that has died is replaced first.
                self._answer()
            if not self._is_done and time.monotonic() >= self._due_at:
                self._look()

    # Questions

    def _answer(self) -> None:
        with contextlib.suppress(OSError, ValueError, KeyError), self._listener.accept()[0] as connection:
            connection.settimeout(_PEER_SECONDS)
            question = channel.receive(connection) or {}
            if "why" in question:
                channel.send(connection, {"reason": self._why(question["why"], question["environment"])})
                return
            if "offer" in question:
                self._keep(Environment.load(question["offer"]))
            self._due_at = min(self._due_at, self._rested_at)
            if time.monotonic() >= self._due_at:
                self._look()
            if question:
                channel.send(connection, {})

    def _why(self, name: str, environment: str) -> str | None:
        if environment not in self._environments:
            return None
        entry = self._line.waiting.get(name) if self._line else None
        return self._trouble or (entry and entry.why()) or "waiting for its turn"

    def _keep(self, environment: Environment) -> None:
        self._has_had_offer = True
        if environment.key not in self._environments:
            self._standby.keep(environment)
            if self._line:
                self._line.unsettle()

    # Admission

    def _look(self) -> None:
        if self._has_spool():
            try:
                with self._spool.lock("admission"):
                    self._admit()
                self._trouble = ""
            except (TrainstackError, OSError) as error:  # Such as a full disk. The next tick tries again.
                self._trouble = f"the local scheduler cannot start runs at present: {error}"
        supervised = len(self._line.supervised) if self._line else 0
        self._due_at = time.monotonic() + _TICK_SECONDS + supervised * _TICK_SECONDS_PER_SUPERVISOR

    def _admit(self) -> None:
        if self._line is None:
            line = Line(self._spool)
            line.read_all()
            self._line, self._began = line, time.monotonic()
        self._line.catch_up()
        if self._line.is_settled() or self._expects_offers(self._line):
            return
        self._line.admit(self._environments)
        if (waiting := len(self._line.waiting)) > _SHORT_LINE:
            self._rested_at = time.monotonic() + waiting * _PAUSE_SECONDS_PER_JOB
        for key in self._environments.keys() - self._line.environments():
            self._standby.drop(key)
        if not self._environments:
            self._spool.socket.unlink(missing_ok=True)
            self._is_done = True

    def _expects_offers(self, line: Line) -> bool:
        """Whether to hold back, so that no job overtakes one whose environment a supervisor is about to bring."""
        if time.monotonic() - self._began > _OFFER_SECONDS:
            return False
        missing = line.environments() - self._environments.keys()
        return not self._has_had_offer or any(entry.environment in missing for entry in line.supervised.values())

    def _has_spool(self) -> bool:
        """A spool that has been moved is waited for, for a while. One that has been deleted is not."""
        ours, was_there = os.fstat(self._lock), self._spool.path.exists()
        with contextlib.suppress(OSError):
            if self._spool.socket.exists() and os.path.samestat(ours, self._spool.lock_path("dispatcher").stat()):
                self._spool_seen_at = time.monotonic()
                return True
        is_deleted = not ours.st_nlink or (was_there and self._spool.path.exists())
        self._is_done = is_deleted or time.monotonic() - self._spool_seen_at > OUTAGE_SECONDS
        return False


def main() -> None:
    """The arguments are the spool, and the descriptors of its lock and its socket. A standby passes them on."""
    spool, lock, listener = Spool(Path(sys.argv[1])), int(sys.argv[2]), socket.socket(fileno=int(sys.argv[3]))
    if os.fork():  # Detach, since Pulumi ends its plugins' children.
        os._exit(0)
    standby = Standby(sys.argv[1:], [lock, listener.fileno()])
    try:
        Dispatcher(spool, lock, listener, standby).run()
    finally:
        standby.end()  # After an error too, which the next dispatcher would only meet again.


if __name__ == "__main__":
    main()
