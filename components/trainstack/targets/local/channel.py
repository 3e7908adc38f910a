"""How other processes reach a spool's dispatcher, and start one. Each connection has one question and one answer."""

import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.common.records import Document
from trainstack.targets.local.environment import Environment
from trainstack.targets.local.spool import Spool
from trainstack_trainer.node.locks import is_locked, try_lock

MESSAGE_FORMAT = 1
_LONGEST_ADDRESS = 100
_ANSWER_SECONDS = 60.0
"""A dispatcher that takes over first reads every job."""
_BACKER_SECONDS = 2.0


def has_dispatcher(spool: Spool) -> bool:
    return is_locked(spool.lock_path("dispatcher"))


def wake(spool: Spool) -> None:
    """Has the dispatcher look now, rather than at its next tick."""
    with contextlib.suppress(OSError), _connect(spool, 0):
        pass


def offer(spool: Spool, environment: Environment, seconds: float = _ANSWER_SECONDS) -> None:
    """Returns when the dispatcher and its standby have the environment. They are started if need be."""
    _ask(spool, {"offer": environment.dump()}, seconds, environment)


def why_waiting(spool: Spool, name: str, environment: str) -> str | None:
    """Why a job waits, or None if no process is left that has its environment."""

    def ask() -> str | None:
        return _ask(spool, {"why": name, "environment": environment}, _ANSWER_SECONDS).get("reason")

    if reason := ask():
        return reason
    if spool.socket.exists() and _has_backer(spool, environment):
        return "waiting for the local scheduler's dispatcher, which is being started again"
    return ask()  # A supervisor may have offered it, and ended, between those two looks.


class Backer:
    """A supervisor's part: it starts the dispatcher again if need be, and gives each new one its job's environment."""

    def __init__(self, spool: Spool, environment: Environment) -> None:
        self._spool, self._environment = spool, environment
        self._offered_to: tuple[int, int] | None = None

    def is_needed(self) -> bool:
        current = self._socket()
        return current is not None and (current != self._offered_to or not has_dispatcher(self._spool))

    def offer(self) -> None:
        current = self._socket()
        offer(self._spool, self._environment, _BACKER_SECONDS)
        self._offered_to = current

    def _socket(self) -> tuple[int, int] | None:
        """Tells one dispatcher from the next. A standby that takes over keeps both the socket and the environments."""
        try:
            found = self._spool.socket.stat()
        except FileNotFoundError:
            return None
        return found.st_ino, found.st_mtime_ns


def send(connection: socket.socket, message: Document) -> None:
    connection.sendall(json.dumps(message | {"format": MESSAGE_FORMAT}).encode() + b"\n")


def receive(connection: socket.socket) -> Document | None:
    """None if the other side has gone without sending a whole message."""
    text = b""
    while not text.endswith(b"\n"):
        if not (part := connection.recv(1 << 16)):
            return None
        text += part
    return dict(json.loads(text))


def _has_backer(spool: Spool, environment: str) -> bool:
    folders = map(spool.folder, spool.names("supervised"))
    return any(folder.is_alive() and folder.progress().environment == environment for folder in folders)


def _ask(spool: Spool, question: Document, seconds: float, starter: Environment | None = None) -> Document:
    """The answer. If there is no dispatcher, one is started with `starter`, or else the answer is empty."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        try:
            with _connect(spool, left) as connection:
                send(connection, question)
                if (answer := receive(connection)) is not None:
                    return answer
        except (FileNotFoundError, ConnectionRefusedError):
            spool.require()
            if starter is None and not has_dispatcher(spool):
                return {}
            if starter and _start_dispatcher(spool, starter):
                continue
        except (ConnectionError, BlockingIOError, TimeoutError):
            pass  # It has been killed, is just ending, or is busy.
        time.sleep(0.01)
    raise Unreachable(
        f"The dispatcher of the local scheduler in {spool.path} does not answer. If it runs on another machine that "
        "shares this folder, use that one. If its process has been stopped, continue or kill it."
    )


def _connect(spool: Spool, seconds: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(seconds)
        with _address(spool.socket) as address:
            connection.connect(address)
    except BaseException:
        connection.close()
        raise
    return connection


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    """A socket's path may have only about a hundred bytes, so a long one goes by a descriptor of its folder."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS or not os.path.isdir("/proc/self/fd"):
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def _start_dispatcher(spool: Spool, environment: Environment) -> bool:
    """False if another process has the lock. The socket listens from here on, so no question has to wait for it."""
    if (lock := try_lock(spool.lock_path("dispatcher"))) is None:
        return False
    log_path = spool.path / "dispatcher.log"
    with open(lock, "rb"), socket.socket(socket.AF_UNIX) as listener, log_path.open("ab") as log:
        _listen(listener, spool)
        descriptors = [lock, listener.fileno()]
        detached = subprocess.run(
            [environment.python, "-m", "trainstack.targets.local.dispatcher", spool.path, *map(str, descriptors)],
            env=environment.variables(),
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            pass_fds=descriptors,
            start_new_session=True,
            check=False,
        )
    if detached.returncode > 0:
        raise TrainstackError(f"The local scheduler's dispatcher did not start. See {log_path}.")
    return True


def _listen(listener: socket.socket, spool: Spool) -> None:
    """The new socket takes the place of a dead one in one step, since its absence would say that nothing waits."""
    draft = spool.path / ".dispatcher"
    draft.unlink(missing_ok=True)
    try:
        with _address(draft) as address:
            listener.bind(address)
    except OSError as error:
        fix = "Free some space, or set TRAINSTACK_HOME to a folder with a short path on this machine's own disk."
        cause = f"Runs cannot wait in {spool.path}, where no socket can be made: {error}"
        raise TrainstackError(f"{cause}. {fix}") from None
    draft.chmod(0o600)
    listener.listen(socket.SOMAXCONN)
    draft.replace(spool.socket)
