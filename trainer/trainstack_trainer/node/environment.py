"""The workers' environment, the `setup` lines that add to it, and reading an environment back from a shell."""

from __future__ import annotations

import os
import pwd
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import process_limits
from .checkout import git_variables
from .children import Children
from .errors import Failure
from .manifest import Manifest
from .placement import substitute
from .records import metrics_path

_SHELLS_OWN = ("_", "PWD", "OLDPWD", "SHLVL")
_END = b"\0\0"
_PYTHON_DUMP = "import os, sys; sys.stdout.buffer.writelines(b'%s=%s\\0' % pair for pair in os.environb.items())"


def initial_environment(manifest: Manifest, values: Mapping[str, str], restart: int) -> dict[str, str]:
    for name in manifest.secrets:
        if name not in os.environ:
            raise Failure(f"the secret {name} is not set; the scheduler must put it in the launcher's environment")
    ours = {
        **values,
        "run": manifest.run,
        "fingerprint": manifest.fingerprint,
        "gpus_per_node": str(manifest.gpus_per_node),
        "restart": str(restart),
        "metrics": str(metrics_path(manifest.output)),
    }
    return {
        **os.environ,
        **_for_a_nameless_user(),
        **git_variables(manifest),
        "PWD": os.getcwd(),
        "PYTHONUNBUFFERED": "1",
        **substitute(manifest.env, values),
        **{f"TRAINSTACK_{name.upper()}": value for name, value in ours.items()},
    }


def _for_a_nameless_user() -> dict[str, str]:
    """A container may run under a number that its image has no user for. torch then fails to name its cache."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        home = os.environ.get("HOME", "")
        home = home if os.access(home, os.W_OK) else tempfile.gettempdir()
        return {"USER": os.environ.get("USER") or f"user{os.getuid()}", "HOME": home}
    return {}


def run_setup(lines: Sequence[str], env: Mapping[str, str], children: Children, scratch: Path) -> dict[str, str]:
    """Run the lines in one shell, and return the environment that they leave. Later children get its limits."""
    from .setup_lines import with_checked_lists, with_reusable_venvs

    fifo, script = scratch / "setup-environment", scratch / "setup.sh"
    report = EnvironmentReport(children, fifo)
    commands = f"{process_limits.export_command()}; {report_command(shlex.quote(str(fifo)))}"
    send = f"{{ {commands}; }} 2>/dev/null"  # Silent under `set -x`.
    own = "\n".join([*lines, "", ""])
    if "UV_VENV_CLEAR" not in env and "UV_VENV_CLEAR" not in own:
        own = with_reusable_venvs(own)
    # The trap sends the environment after an early `exit 0`. The last line does so if the user replaces the trap.
    # The trap shares the user's first line, so that line numbers in the shell's messages are the user's.
    text = f"trap {shlex.quote(send)} EXIT; {with_checked_lists(own)}{send}\n"
    script.write_bytes(os.fsencode(text))
    bash = shutil.which("bash") or shutil.which("bash", path=os.defpath)
    shell = [bash, "-e", "-o", "pipefail"] if bash else ["/bin/sh", "-e"]
    children.run("setup", [*shell, str(script)], env)
    if not report.arrived:
        raise Failure("setup replaced its shell or left it early, so its exports are lost; remove `exec` or `exit`")
    exported = report.environment(env)
    try:
        children.limits = process_limits.ProcessLimits.parse(exported.pop(process_limits.VARIABLE, ""))
    except ValueError:
        children.log.say(f"{sys.executable} cannot start after setup, so a ulimit or umask there is not passed on")
    return exported


def with_defaults(env: Mapping[str, str], manifest: Manifest) -> dict[str, str]:
    """Add a default for OMP_NUM_THREADS."""
    result = dict(env)
    if manifest.cpus_per_node:
        result.setdefault("OMP_NUM_THREADS", str(max(1, int(manifest.cpus_per_node / manifest.processes_per_node))))
    elif manifest.nodes * manifest.processes_per_node > 1:
        result.setdefault("OMP_NUM_THREADS", "1")
    return result


def search_path(*parts: str | None) -> str:
    return os.pathsep.join(part for part in parts if part)


def open_fifo(path: Path) -> int:
    # Open for writing too, so that neither side waits for the other and no end-of-file comes between writers.
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def report_command(fifo_word: str) -> str:
    """The shell command that sends the environment to an `EnvironmentReport`, whose path is a shell word."""
    fallback = shlex.join([sys.executable, "-I", "-S", "-c", _PYTHON_DUMP])
    return f"{{ /usr/bin/env -0 2>/dev/null || {fallback}; printf '\\000'; }} >>{fifo_word}"


class EnvironmentReport:
    """Receives a shell's environment through a FIFO, so that its secrets touch no file and no argument list."""

    def __init__(self, children: Children, fifo: Path) -> None:
        self._data = bytearray()
        children.watch(open_fifo(fifo), self._data.extend)

    @property
    def arrived(self) -> bool:
        return _END in self._data

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """The variables that the shell has exported. `given` is the environment that it started with."""
        pairs = (os.fsdecode(item).partition("=") for item in bytes(self._data).partition(_END)[0].split(b"\0"))
        exported = {name: value for name, _, value in pairs if name and name not in _SHELLS_OWN}
        # Some shells drop variables whose names are not identifiers, so those are kept from `given`.
        kept = {name: value for name, value in given.items() if name in _SHELLS_OWN or not name.isidentifier()}
        return {**kept, **exported}
