"""The code of the last release, from git's history, and a way to see which code a command really ran."""

import json
import os
import subprocess
import sys
from pathlib import Path

RELEASE = "aa69b59"
"""The commit whose stacks today's code must take over. `.ci/run` reads this line."""
_FOLDERS = ("components", "trainer", "policy")
_REPOSITORY = Path(__file__).parents[2]

_SITECUSTOMIZE = """\
import json, sys
from importlib.machinery import PathFinder


class Recorder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "trainstack" and (spec := PathFinder.find_spec(name)):
            with open({log!r}, "a") as log:
                log.write(json.dumps([" ".join(sys.orig_argv), spec.origin]) + "\\n")


sys.meta_path.insert(0, Recorder)
"""
_ROLES = {
    "init": ("trainstack init ",),
    "command": ("trainstack status ",),
    "program": ("pulumi-language-python-exec",),
    "plugin": ("trainstack.provider", "pulumi-resource-trainstack"),
}


def unpack_release(folder):
    """Returns the folders to put first on PYTHONPATH."""
    archive = subprocess.run(["git", "archive", RELEASE, *_FOLDERS], cwd=_REPOSITORY, capture_output=True)
    assert archive.returncode == 0, (
        f"The release's commit {RELEASE} cannot be read. In a shallow clone, run `git fetch --unshallow`.\n"
        f"{archive.stderr.decode()}"
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return [folder / name for name in _FOLDERS]


def python_path(*folders):
    """The variable that puts these folders before today's code."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))}


def todays_package():
    words = [sys.executable, "-c", "from importlib.util import find_spec; print(find_spec('trainstack').origin)"]
    return Path(subprocess.run(words, capture_output=True, text=True, check=True).stdout.strip()).parent


class ImportLog:
    """Records where each Python process finds `trainstack`, if `folder` is on its PYTHONPATH."""

    def __init__(self, folder):
        self.folder, self._log = folder, folder / "imports.jsonl"
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(log=str(self._log)))

    def packages(self):
        """The folders of the package that were imported, by the role of the process."""
        found = {}
        for command, origin in map(json.loads, self._log.read_text().splitlines()):
            for role, signs in _ROLES.items():
                if any(sign in command for sign in signs):
                    found.setdefault(role, set()).add(Path(origin).parent)
        return found
