"""The detached process that admits a spool's waiting jobs, and lives only while there are any.

All that it alone knows is the jobs' environments. A standby has a copy of those, and takes over if it is killed.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import time
from pathlib import Path

from trainstack.common.errors import TrainstackError
from trainstack.common.poll import OUTAGE_SECONDS
from trainstack.common.records import Document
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


class Dispatcher:
    def __init__(self, spool: Spool, lock: int, listener: socket.socket) -> None:
        self._spool, self._lock, self._listener = spool, lock, listener
        self._environments: dict[str, Environment] = {}
        self._standby: tuple[int, socket.socket] | None = None
        self._has_had_offer = False
        self._begin()

    def _begin(self) -> None:
        self._line: Line | None = None
        self._began = self._spool_seen_at = self._due_at = time.monotonic()
        self._rested_at = 0.0
        self._trouble = ""
        self._is_done = False

    def run(self) -> None:
        try:
            while not self._is_done:
                if self._standby is None:
                    self._fork_standby()
                standby = [self._standby[1]] if self._standby else []
                ready = select.select([self._listener, *standby], [], [], max(0, self._due_at - time.monotonic()))[0]
                if standby and standby[0] in ready:
                    self._end_standby()
                elif ready:
                    self._answer()
                if not self._is_done and time.monotonic() >= self._due_at:
                    self._look()
        finally:
            self._end_standby()  # It would only meet the same error, or find nothing to do.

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
        return self._trouble or (entry and entry.reason) or "waiting for its turn"

    def _keep(self, environment: Environment) -> None:
        self._has_had_offer = True
        if environment.key not in self._environments:
            self._environments[environment.key] = environment
            self._tell_standby({"keep": environment.dump()})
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
        if unused := list(self._environments.keys() - self._line.environments()):
            for key in unused:
                del self._environments[key]
            self._tell_standby({"drop": unused})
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

    # The standby

    def _fork_standby(self) -> None:
        """The child stays in here until it has taken over, and has a standby of its own."""
        while self._standby is None:
            ours, theirs = socket.socketpair()
            try:
                pid = os.fork()
            except OSError:  # Out of memory or of processes. It is tried again after the next look.
                ours.close()
                theirs.close()
                return
            (theirs if pid else ours).close()
            if pid:
                ours.settimeout(_PEER_SECONDS)
                self._standby = pid, ours
            else:
                self._stand_by(theirs)

    def _stand_by(self, connection: socket.socket) -> None:
        """Returns when the dispatcher has died."""
        os.setsid()
        if self._line:
            self._line.hide_all()
        self._line = None
        with contextlib.suppress(OSError, ValueError), connection, connection.makefile("rb") as messages:
            for message in map(json.loads, messages):
                if "keep" in message:
                    self._keep(Environment.load(message["keep"]))
                for key in message.get("drop", ()):
                    del self._environments[key]
        self._begin()

    def _tell_standby(self, message: Document) -> None:
        if self._standby:
            try:
                channel.send(self._standby[1], message)
            except OSError:
                self._end_standby()

    def _end_standby(self) -> None:
        """It is our own child, so its id cannot have been reused."""
        if self._standby:
            (pid, connection), self._standby = self._standby, None
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            connection.close()


def main() -> None:
    spool, lock, listener = Spool(Path(sys.argv[1])), int(sys.argv[2]), socket.socket(fileno=int(sys.argv[3]))
    if os.fork():  # Detach, since Pulumi ends its plugins' children.
        os._exit(0)
    Dispatcher(spool, lock, listener).run()


if __name__ == "__main__":
    main()
