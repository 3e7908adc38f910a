"""What git knows of a folder: which files it tracks, and from which commit they come."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from trainstack.common.errors import TrainstackError

_SUBMODULE_MODE = "160000"
# Git sets these for its hooks. They would make it answer for that repository, whichever folder it is asked about.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


@dataclass(frozen=True)
class Tracked:
    paths: frozenset[Path] = frozenset()
    """The tracked files and submodules, and the folders that lead to them."""
    submodules: frozenset[Path] = frozenset()


@dataclass(frozen=True)
class Head:
    commit: str
    date: str
    description: str
    """The nearest tag that has a digit and the distance to it, as in `v1.2-3-g0a1b2c3`. Empty if there is none."""
    edited: tuple[str, ...]
    """The folder's tracked files and submodules that differ from the commit, from the top of the repository."""


def repository_of(folder: Path) -> Path | None:
    return next((path for path in (folder, *folder.parents) if os.path.exists(path / ".git")), None)


def can_ask(folder: Path) -> bool:
    return bool(repository_of(folder.resolve()) and shutil.which("git"))


def tracked(folder: Path) -> Tracked:
    paths, submodules = set[Path](), set[Path]()
    for line in filter(None, _git(folder, "ls-files", "--stage", "-z").split("\0")):
        path = folder / line.partition("\t")[2]
        if line.startswith(_SUBMODULE_MODE):
            submodules.add(path)
        while path != folder and path not in paths:
            paths.add(path)
            path = path.parent
    return Tracked(frozenset(paths), frozenset(submodules))


def head(folder: Path) -> Head | None:
    """None in a repository that has no commit yet."""
    shown = _git(folder, "log", "-1", "--ignore-missing", "--no-show-signature", "--format=%H %cI", "HEAD", "--")
    if not shown:
        return None
    commit, date = shown.split()
    described = _git(folder, "describe", "--tags", "--long", "--always", "--match", "*[0-9]*").strip()
    status = _git(folder, "status", "--porcelain", "-z", "--untracked-files=no", "--no-renames", "--", ".")
    edited = tuple(line[3:] for line in status.split("\0") if line)
    return Head(commit, date, "" if commit.startswith(described) else described, edited)


def _git(folder: Path, *arguments: str) -> str:
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    command = ["git", "--no-optional-locks", *arguments]
    done = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().partition("\n")[0].rstrip(".")
        raise TrainstackError(f"git cannot read {folder} ({reason})")
    return os.fsdecode(done.stdout)
