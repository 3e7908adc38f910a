"""Calls the agent: here on a login node, or through the user's own OpenSSH over one shared connection."""

import functools
import io
import json
import os
import shlex
import shutil
import stat
import subprocess
import tempfile
import threading
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.common.files import absolute, find_project_file
from trainstack.common.records import Record
from trainstack.planning.connection import Connection
from trainstack.targets.slurm import agent
from trainstack_trainer.node import records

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
print("{_GOT_CALL}")
call = json.loads(sys.stdin.buffer.readline())
with tempfile.NamedTemporaryFile(suffix=".zip") as code:
    code.write(sys.stdin.buffer.read(call["code"]))
    code.flush()
    sys.path.insert(0, code.name)
    import agent
    call["arguments"].update(dict(stream=sys.stdin.buffer) if call["stream"] else {{}})
    try:
        reply = dict(result=getattr(agent, call["function"])(**call["arguments"]))
    except (agent.NoAnswer, OSError) as error:
        reply = {{"silent" if isinstance(error, agent.NoAnswer) else "error": str(error)}}
print("\\n{_REPLY}" + json.dumps(reply))
"""
_SESSIONS = threading.Semaphore(6)  # sshd allows ten on one connection.
_FIRST = threading.Lock()
_connected: set[tuple[str, ...]] = set()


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
        self.host, self._config, self._python = settings.host, settings.ssh_config, settings.python
        self.poll_seconds = settings.poll_seconds

    def call(self, function: str, stream: IO[bytes] | None = None, **arguments: Any) -> Any:
        if self.host:
            reply = self._remotely(function, stream, arguments)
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

    def _remotely(self, function: str, stream: IO[bytes] | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Calls the agent over ssh.

        The command is one fixed line. The rest goes through standard input, which no shell reads and no process list
        shows.
        """
        ssh = _ssh(self.host, self._config)
        command = _command(self._python)
        call = {"function": function, "arguments": arguments, "code": len(_code()), "stream": stream is not None}
        # The connection's master outlives this call, and would hold a pipe open.
        with tempfile.TemporaryFile() as sent, tempfile.TemporaryFile() as errors:
            sent.write(f"{json.dumps(_SERVE)}\n{json.dumps(call)}\n".encode() + _code())
            shutil.copyfileobj(stream or io.BytesIO(), sent)
            sent.seek(0)
            with _SESSIONS if ssh in _connected else _FIRST:
                done = subprocess.run([*ssh, command], stdin=sent, stdout=subprocess.PIPE, stderr=errors, check=False)
                _connected.add(ssh)
            printed = done.stdout.decode(errors="replace")
            _, found, reply = printed.rpartition(_REPLY)
            if found:
                return dict(json.loads(reply.partition("\n")[0]))
            errors.seek(0)
            cause = (errors.read().decode(errors="replace").strip().splitlines() or [f"code {done.returncode}"])[-1]
        if done.returncode == 255:
            fix = f"`ssh {self.host}` must work without a prompt"
        elif _IN_SHELL not in printed:
            fix = f"Its login profile does not get to our command. {_PROFILE_FIX}"
        elif _IN_PYTHON not in printed:
            fix = "`target.python` must be Python 3.9 or later there"
        elif _GOT_CALL not in printed:
            fix = f"A start-up file of your shell there, such as ~/.bashrc, reads our input. {_PROFILE_FIX}"
        else:
            fix = "Try again later"
        raise Unreachable(f"{self.host} does not answer: {cause.rstrip('.')}. {fix}.")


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
    """The agent, with the one module of the launcher that it imports. It is sent with every call."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("agent.py", Path(agent.__file__).read_bytes())
        packed.writestr("trainstack_trainer/__init__.py", "")
        packed.writestr("trainstack_trainer/node/__init__.py", "")
        packed.writestr("trainstack_trainer/node/records.py", Path(records.__file__).read_bytes())
    return stream.getvalue()


@functools.cache
def _ssh(host: str, config: str) -> tuple[str, ...]:
    """The ssh command. If the user shares connections, theirs is used, since it may have needed a second factor."""
    if not shutil.which("ssh"):
        raise Unreachable("There is no `ssh` on PATH. Install OpenSSH.")
    project = find_project_file(Path.cwd())
    words = ["ssh", "-T", *(["-F", str(absolute(config, project.parent if project else Path.cwd()))] if config else [])]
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
