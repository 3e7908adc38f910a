"""The workers' Python, which need not be the launcher's, and the `packages` installed on top of it."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from .children import Children
from .environment import search_path
from .errors import Failure

_LOCAL_REQUIREMENT = re.compile(r"\s*(-[er]|--(editable|requirement)|[\w.-]*/|\.|.*file:)")
_MARKER = b"trainstack-probe "
# `-c` and `-m` put the working folder first on the path, where a types.py of the user's would be taken for Python's.
_WITHOUT_WORKING_FOLDER = "import sys; sys.path[:] = filter(None, sys.path)\n"
_RUN_MODULE = _WITHOUT_WORKING_FOLDER + "import runpy; runpy.run_module(sys.argv.pop(1), None, '__main__', True)"
# Its arguments are the folders of the run's code. Importing torch takes seconds, so its version is read from its files.
_PROBE = r"""
import importlib.machinery, importlib.util, json, os, re, site, sys

# Python has modules of these names, but libraries do not import them, so a script that does means its own.
YIELDING = "chunk formatter mailbox parser sched sitecustomize symbol test trace turtle".split()

def modules(folder):
    for entry in os.listdir(folder):
        if entry.endswith(".py") or os.path.isfile(os.path.join(folder, entry, "__init__.py")):
            name = entry[:-3] if entry.endswith(".py") else entry
            if name.isidentifier() and not name.startswith("__") and name not in YIELDING:
                yield name

def hidden(folder, places):
    for name in modules(folder) if os.access(folder, os.R_OK) else ():
        spec = importlib.machinery.PathFinder.find_spec(name)
        if spec and spec.origin:
            file = os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin
            # A link that leads out of these places is an editable install.
            if os.path.dirname(os.path.realpath(file)) in map(os.path.realpath, places):
                yield name, file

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
library = os.path.dirname(os.path.realpath(re.__path__[0] if hasattr(re, "__path__") else re.__file__))
standard = [library, os.path.join(library, "lib-dynload")]
# The working folder has always come before installed packages, and `src` has not.
found = dict(pair for folder in sys.argv[1:2] for pair in hidden(folder, standard))
for folder in sys.argv[2:]:
    on_top = set(modules(sys.argv[1]))
    found.update(pair for pair in hidden(folder, standard + sites) if pair[0] not in on_top)
sys.path += sys.argv[1:]
print("\ntrainstack-probe " + json.dumps({
    "hidden": found,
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
    hidden: Mapping[str, str]
    """The files of its own modules that the run's code would hide, by name."""

    def __str__(self) -> str:
        return f"Python {self.version} ({self.path}), " + (f"torch {self.torch}" if self.torch else "no torch")


def find_interpreter(
    wanted: str | None, env: Mapping[str, str], children: Children, folders: Sequence[str] = ()
) -> Interpreter:
    """`folders` are those of the run's code, which are not on `env`'s PYTHONPATH yet."""
    for name in [os.path.expanduser(wanted)] if wanted else ["python", "python3"]:
        if path := shutil.which(name, path=env.get("PATH", os.defpath)):
            return _probe(os.path.abspath(path), env, children, folders)
    if wanted:
        raise Failure(f"the interpreter {wanted!r} is not on this node, or is not executable; check the run's `python`")
    raise Failure("neither python nor python3 is on PATH; set the run's `python`, or extend PATH in `setup`")


def builds_in_place(packages: Sequence[str]) -> bool:
    """Whether pip may write to a folder that other nodes use too, as it does to build a project or check one out."""
    for word in packages:
        path = re.sub(r"\A(--[\w-]+=|-[rc] *)|\[.*\]\Z", "", word)
        if word.startswith(("-e", "--editable")) or "file:" in word or os.path.isdir(path):
            return True
        if os.path.isfile(path) and not path.endswith((".whl", ".gz", ".zip")):
            with open(path, errors="replace") as requirements:
                if any(map(_LOCAL_REQUIREMENT.match, requirements)):
                    return True
    return False


def install_packages(
    packages: Sequence[str], base: Interpreter, env: Mapping[str, str], children: Children, scratch: Path
) -> tuple[str, dict[str, str]]:
    """Install into a temporary venv that also sees `base`'s packages. Returns its Python and the workers' variables."""
    folder = scratch / "venv"
    pip_options = ["--without-pip"] if base.has_pip else []
    venv = [base.path, "-c", _RUN_MODULE, "venv", *pip_options, str(folder)]
    children.run("making an environment for packages", venv, env)
    site = next(folder.glob("lib/*/site-packages"))
    # --system-site-packages would skip a base that is itself a virtual environment.
    layers = "".join(f"import site; site.addsitedir({path!a})\n" for path in base.sites)
    (site / "trainstack-base.pth").write_text(layers, encoding="ascii")
    python = str(folder / "bin" / "python")
    pip_env = {name: value for name, value in env.items() if name not in ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT")}
    quietly = ["--no-input", "--disable-pip-version-check", "--no-warn-script-location"]
    pip = [python, "-c", _RUN_MODULE, "pip", "install", *quietly]
    children.run("pip install", [*pip, *packages], {**pip_env, "PIP_USER": "0"})
    return python, {
        **env,
        "PATH": search_path(str(folder / "bin"), env.get("PATH", os.defpath)),
        # For the base's console scripts, which name the base's interpreter.
        "PYTHONPATH": search_path(env.get("PYTHONPATH"), str(site)),
    }


def _probe(path: str, env: Mapping[str, str], children: Children, folders: Sequence[str]) -> Interpreter:
    stdout = bytearray()
    children.run(f"the interpreter {path}", [path, "-c", _WITHOUT_WORKING_FOLDER + _PROBE, *folders], env, stdout)
    try:
        return Interpreter(path=path, **json.loads(stdout.partition(_MARKER)[2].partition(b"\n")[0]))
    except ValueError:
        raise Failure(f"{path} is not a Python interpreter; check the run's `python`") from None
