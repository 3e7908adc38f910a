"""The workers' Python, which need not be the launcher's, and the `packages` installed on top of it."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from .children import Children
from .environment import search_path
from .errors import Failure

_MARKER = b"trainstack-probe "
# Importing torch takes seconds, so its version is read from its files.
_PROBE = r"""
import importlib.util, json, os, re, site, sys

def torch_version():
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    try:
        with open(os.path.join(os.path.dirname(spec.origin), "version.py")) as file:
            return re.search(r"__version__ = .([\w.+-]+)", file.read()).group(1)
    except (OSError, AttributeError):
        return "of unknown version"

sites = site.getsitepackages() + [site.getusersitepackages()]
print("\ntrainstack-probe " + json.dumps({
    "version": sys.version.split()[0],
    "torch": torch_version(),
    "has_accelerate": getattr(importlib.util.find_spec("accelerate"), "origin", None) is not None,
    "has_pip": importlib.util.find_spec("pip") is not None,
    "sites": [path for path in sys.path if path in sites],
}))
"""


@dataclasses.dataclass(frozen=True)
class Interpreter:
    path: str
    version: str
    torch: str | None
    has_accelerate: bool
    has_pip: bool
    sites: Sequence[str]

    def __str__(self) -> str:
        return f"Python {self.version} ({self.path}), " + (f"torch {self.torch}" if self.torch else "no torch")


def find_interpreter(wanted: str | None, env: Mapping[str, str], children: Children) -> Interpreter:
    for name in [os.path.expanduser(wanted)] if wanted else ["python", "python3"]:
        if path := shutil.which(name, path=env.get("PATH", os.defpath)):
            return _probe(os.path.abspath(path), env, children)
    if wanted:
        raise Failure(f"the interpreter {wanted!r} is not on this node, or is not executable; check the run's `python`")
    raise Failure("neither python nor python3 is on PATH; set the run's `python`, or extend PATH in `setup`")


def install_packages(
    packages: Sequence[str], base: Interpreter, env: Mapping[str, str], children: Children, scratch: Path
) -> tuple[str, dict[str, str]]:
    """Install into a temporary venv that also sees `base`'s packages. Returns its Python and the workers' variables."""
    folder = scratch / "venv"
    pip_options = ["--without-pip"] if base.has_pip else []
    children.run("making an environment for packages", [base.path, "-m", "venv", *pip_options, str(folder)], env)
    site = next(folder.glob("lib/*/site-packages"))
    # --system-site-packages would skip a base that is itself a virtual environment.
    layers = "".join(f"import site; site.addsitedir({path!a})\n" for path in base.sites)
    (site / "trainstack-base.pth").write_text(layers, encoding="ascii")
    python = str(folder / "bin" / "python")
    pip_env = {name: value for name, value in env.items() if name not in ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT")}
    pip = [python, "-m", "pip", "install", "--no-input", "--disable-pip-version-check", "--no-warn-script-location"]
    children.run("pip install", [*pip, *packages], {**pip_env, "PIP_USER": "0"})
    return python, {
        **env,
        "PATH": search_path(str(folder / "bin"), env.get("PATH", os.defpath)),
        # For the base's console scripts, which name the base's interpreter.
        "PYTHONPATH": search_path(env.get("PYTHONPATH"), str(site)),
    }


def _probe(path: str, env: Mapping[str, str], children: Children) -> Interpreter:
    stdout = bytearray()
    children.run(f"the interpreter {path}", [path, "-c", _PROBE], env, stdout)
    try:
        return Interpreter(path=path, **json.loads(stdout.partition(_MARKER)[2].partition(b"\n")[0]))
    except ValueError:
        raise Failure(f"{path} is not a Python interpreter; check the run's `python`") from None
