"""Calls the agent: here on a login node, or through the user's own OpenSSH over one shared connection.

A login shell and a Python take long to start, so a few sessions stay open and serve one call after another.
"""

import atexit
import contextlib
import functools
import hashlib
import inspect
import io
import json
import os
import shlex
import shutil
import stat
import subprocess
import tempfile
import threading
import time
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.common.files import absolute, project_folder
from trainstack.common.records import Record
from trainstack.planning.connection import Connection
from trainstack.targets.slurm import agent
from trainstack_trainer.node import metric_lines, owner, records, stored_metrics

_REPLY = "trainstack reply: "
# The far end prints these as it gets on, so that a failure can be blamed on the right part.
_IN_SHELL, _IN_PYTHON, _GOT_CALL = "trainstack-in-shell", "trainstack-in-python", "trainstack-got-call"
_PROFILE_FIX = "Have it prompt, or start another shell, only where `[ -t 0 ]` finds a terminal"
_ONE_LINE = (
    'import json, sys; assert sys.version_info >= (3, 9), "this is Python " + sys.version.split()[0]; '
    f'print("{_IN_PYTHON}"); exec(json.loads(sys.stdin.buffer.readline()))'
)
_SERVE = f"""\
import json, sys, tempfile
print("{_GOT_CALL}", flush=True)
source, kept = sys.stdin.buffer, {{}}
with tempfile.NamedTemporaryFile(suffix=".zip") as code:
    code.write(source.read(int(source.readline())))
    code.flush()
    sys.path.insert(0, code.name)
    import agent
    del sys.path[0]
for line in source:
    call = json.loads(line)
    for name, digest, size in call["bytes"]:
        if digest not in kept:
            kept[digest] = source.read(size)
        if len(kept[digest]) < size:
            sys.exit("the call arrived incomplete")
        call["arguments"][name] = kept[digest]
    call["arguments"].update(dict(stream=source) if call["stream"] else {{}})
    try:
        reply = dict(result=getattr(agent, call["function"])(**call["arguments"]))
    except (agent.NoAnswer, OSError) as error:
        reply = {{"silent" if isinstance(error, agent.NoAnswer) else "error": str(error)}}
    print("\\n{_REPLY}" + json.dumps(reply), flush=True)
    if call["stream"]:
        break
"""
_MOST_SESSIONS = 4  # sshd allows ten on one connection, which other commands of the user share.
_SPARE_SESSION_SECONDS = 5.0
_GREETING_SECONDS = 15.0


@dataclass(frozen=True)
class SlurmConnection(Record):
    host: str
    """Empty on a login node."""
    ssh_config: str
    python: str
    poll_seconds: int | None = None
    kind: str = "slurm"


class Shell:
    def __init__(self, connection: Connection) -> None:
        settings = SlurmConnection.load(connection.values)
        self.host, self._config, self.python = settings.host, settings.ssh_config, settings.python
        self.poll_seconds = settings.poll_seconds

    def call(self, function: str, stream: IO[bytes] | None = None, **arguments: Any) -> Any:
        """Calls a function of the agent. An argument is JSON data, or bytes, which each session is sent only once."""
        if self.host:
            reply = _pool(self.host, _ssh(self.host, self._config), self.python).call(function, stream, arguments)
        else:
            try:
                reply = {"result": getattr(agent, function)(**arguments, **({"stream": stream} if stream else {}))}
            except agent.NoAnswer as error:
                reply = {"silent": str(error)}
        if "silent" in reply:
            raise self.no_answer(reply["silent"])
        if "error" in reply:
            raise TrainstackError(f"On {self.host}: {reply['error']}")
        return reply["result"]

    def no_answer(self, cause: str) -> Unreachable:
        fix = "Try again later." if self.host else "Try again later, on a login node or with one as `target.host`."
        return Unreachable(f"Slurm does not answer: {cause.rstrip('.')}. {fix}")

    def run(self, *words: str, script: str = "") -> tuple[int, str, str]:
        code, printed, errors = self.call("run", words=list(words), script=script)
        return code, printed, errors

    def python_words(self) -> list[str]:
        """The ssh command for a Python that runs the source in the first line of its input, which is JSON."""
        return [*_ssh(self.host, self._config), _command(self.python)]

    def attached(self, words: Sequence[str], has_terminal: bool) -> list[str]:
        """The command that runs these words on the login node with our input and output. A profile gets neither."""
        if not self.host:
            return list(words)
        program, _, *options = _ssh(self.host, self._config)
        start = f"exec {shlex.join(words)} <&3 >&4"
        outer = 'exec 3<&0 4>&1; { echo; printf %s "$1"; echo; } | bash -lc "$1" >/dev/null'
        terminal = ["-tt", "-e", "none", "-o", "LogLevel=ERROR"] if has_terminal else ["-T"]
        return [program, *terminal, *options, f"exec sh -c {shlex.quote(outer)} sh {shlex.quote(start)}"]


class _Session:
    """One agent at the far end of ssh. It ends when its input does, and so at the latest with this process.

    The command is one fixed line. The rest goes through standard input, which no shell reads and no process list shows.
    """

    def __init__(self, host: str, ssh: tuple[str, ...], python: str) -> None:
        self._host = host
        # The connection's master outlives this session, and would hold a pipe open.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        pipe = subprocess.PIPE
        self._process = subprocess.Popen([*ssh, _command(python)], stdin=pipe, stdout=pipe, stderr=self._errors)
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self._printed = ""
        """What the far end has printed up to its greeting."""
        self._digests: set[str] = set()
        self.used_at = time.monotonic()

    @property
    def is_open(self) -> bool:
        return not self._input.closed and self._process.poll() is None

    def call(self, function: str, stream: IO[bytes] | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A call with a stream is the session's last, since the stream ends with the session's input."""
        is_first = _GOT_CALL not in self._printed
        with contextlib.suppress(BrokenPipeError):  # What the far end has printed tells why.
            if is_first:
                self._input.write(f"{json.dumps(_SERVE)}\n{len(_code())}\n".encode() + _code())
            self._send(function, stream, arguments)
        if is_first:
            self._await_greeting()
        for line in self._output:
            if line.startswith(_REPLY.encode()) and line.endswith(b"\n"):
                self.used_at = time.monotonic()
                return dict(json.loads(line[len(_REPLY) :]))
        raise self._failure()

    def close(self) -> None:
        self._end_input()
        try:
            self._process.wait(1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._output.close()
        self._errors.close()

    def _send(self, function: str, stream: IO[bytes] | None, arguments: Mapping[str, Any]) -> None:
        blobs = [(name, _digest(value), value) for name, value in arguments.items() if isinstance(value, bytes)]
        call = {
            "function": function,
            "arguments": {name: value for name, value in arguments.items() if not isinstance(value, bytes)},
            "bytes": [(name, digest, len(value)) for name, digest, value in blobs],
            "stream": stream is not None,
        }
        self._input.write(f"{json.dumps(call)}\n".encode())
        for _, digest, value in blobs:
            if digest not in self._digests:
                self._digests.add(digest)
                self._input.write(value)
        self._input.flush()
        if stream is not None:
            shutil.copyfileobj(stream, self._input)
            self._end_input()

    def _await_greeting(self) -> None:
        """A start-up file may read our input to its end, so the input is ended if the greeting is late.

        After a login that was only slow, the session still answers its first call.
        """
        timer = threading.Timer(_GREETING_SECONDS, self._end_input)
        timer.start()
        try:
            while _GOT_CALL not in self._printed and (line := self._output.readline()):
                self._printed += line.decode(errors="replace")
        finally:
            timer.cancel()
            timer.join()

    def _end_input(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._input.close()

    def _failure(self) -> Unreachable:
        self._end_input()
        code = self._process.wait()
        self._errors.seek(0)
        cause = (self._errors.read().decode(errors="replace").strip().splitlines() or [f"code {code}"])[-1]
        if _GOT_CALL in self._printed:
            fix = "Try again later"
        elif code == 255:
            fix = f"`ssh {self._host}` must work without a prompt"
        elif _IN_SHELL not in self._printed:
            fix = f"Its login profile does not get to our command. {_PROFILE_FIX}"
        elif _IN_PYTHON not in self._printed:
            fix = "`target.python` must be Python 3.9 or later there"
        else:
            fix = f"A start-up file of your shell there, such as ~/.bashrc, reads our input. {_PROFILE_FIX}"
        return Unreachable(f"{self._host} does not answer: {cause.rstrip('.')}. {fix}.")


class _Pool:
    """The sessions of this process on one login node."""

    def __init__(self, host: str, ssh: tuple[str, ...], python: str) -> None:
        self._start = functools.partial(_Session, host, ssh, python)
        self._room, self._first, self._lock = threading.Semaphore(_MOST_SESSIONS), threading.Lock(), threading.Lock()
        self._has_connected = False
        self._idle: list[_Session] = []
        """The one that was used last is at the end."""
        atexit.register(self.close)

    def call(self, function: str, stream: IO[bytes] | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
        with self._first:  # The first call opens the connection that the others share.
            if not self._has_connected:
                self._has_connected = True
                return self._call(function, stream, arguments)
        with self._room:
            return self._call(function, stream, arguments)

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _call(self, function: str, stream: IO[bytes] | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
        session = self._take() or self._start()
        try:
            reply = session.call(function, stream, arguments)
        except BaseException:
            session.close()
            raise
        with self._lock:
            self._idle.append(session)
        return reply

    def _take(self) -> _Session | None:
        """An idle session. Those that have ended are dropped, and so are those that a long wait does not need."""
        with self._lock:
            usable = [session for session in self._idle if session.is_open]
            taken, since = usable.pop() if usable else None, time.monotonic() - _SPARE_SESSION_SECONDS
            kept = [session for session in usable if session.used_at > since]
            dropped, self._idle = [each for each in self._idle if each is not taken and each not in kept], kept
        for session in dropped:
            session.close()
        return taken


_pools: dict[tuple[tuple[str, ...], str], _Pool] = {}


def _pool(host: str, ssh: tuple[str, ...], python: str) -> _Pool:
    return _pools.get((ssh, python)) or _pools.setdefault((ssh, python), _Pool(host, ssh, python))


@functools.lru_cache(maxsize=4)
def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _command(python: str) -> str:
    """One line that any login shell can parse, and that starts `python` under bash's login profile.

    Many clusters put Slurm on PATH only in a profile. A profile may read its input, so ours is kept from it on
    descriptor 3. It may also `exec` another shell, which then reads the same command from the input that it does get.
    """
    start = f"echo {_IN_SHELL}; exec {shlex.quote(python)} -c {shlex.quote(_ONE_LINE)} <&3"
    outer = 'exec 3<&0; { echo; printf %s "$1"; echo; } | bash -lc "$1"'
    return f"exec sh -c {shlex.quote(outer)} sh {shlex.quote(start)}"


@functools.cache
def _code() -> bytes:
    """The agent, with the modules of the launcher that it imports. It is sent to each session."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("agent.py", Path(agent.__file__).read_bytes())
        packed.writestr("trainstack_trainer/__init__.py", "")
        packed.writestr("trainstack_trainer/node/__init__.py", "")
        for module in (metric_lines, owner, records, stored_metrics):
            source = Path(inspect.getfile(module))
            packed.writestr(f"trainstack_trainer/node/{source.name}", source.read_bytes())
    return stream.getvalue()


@functools.cache
def _ssh(host: str, config: str) -> tuple[str, ...]:
    """The ssh command. If the user shares connections, theirs is used, since it may have needed a second factor."""
    if not shutil.which("ssh"):
        raise Unreachable("There is no `ssh` on PATH. Install OpenSSH.")
    words = ["ssh", "-T", *(["-F", str(absolute(config, project_folder()))] if config else [])]
    settings = subprocess.run([*words, "-G", "--", host], capture_output=True, text=True, check=False).stdout
    options = ["BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=15"]
    if "\ncontrolpath " not in settings:
        options += ["ControlMaster=auto", "ControlPersist=60", f"ControlPath={_socket_folder()}/%C"]
    return (*words, *(word for option in options for word in ("-o", option)), "--", host)


def _socket_folder() -> Path:
    """A folder for our shared connections. Its path is short, as a socket's must be, and only the user can enter."""
    folder = Path(f"/tmp/trainstack-ssh-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise TrainstackError(f"{folder} is open to others. Remove it, or set ControlPath in your ssh config.")
    return folder
