"""What git knows of a folder: which files it tracks, and from which commit they come."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from trainstack.common.errors import TrainstackError, shorten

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
    """The files and submodules that differ from the commit, from the top of the repository."""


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


def head(folder: Path, file: str | None = None) -> Head | None:
    """None in a repository that has no commit yet.

    It compares the folder's tracked files with the commit, or else the one `file` in it, whether tracked or not.
    """
    shown = _git(folder, "log", "-1", "--ignore-missing", "--no-show-signature", "--format=%H %cI", "HEAD", "--")
    if not shown:
        return None
    commit, date = shown.split()
    described = _git(folder, "describe", "--tags", "--long", "--always", "--match", "*[0-9]*").strip()
    described = described.encode(errors="replace").decode()  # A tag that is not UTF-8 could not be sent.
    untracked = ("--untracked-files=all", "--ignored") if file else ("--untracked-files=no",)
    status = _git(folder, "status", "--porcelain", "-z", *untracked, "--no-renames", "--", f":(literal){file or '.'}")
    edited = tuple(line[3:] for line in status.split("\0") if line)
    return Head(commit, date, "" if commit.startswith(described) else described, edited)


def _git(folder: Path, *arguments: str) -> str:
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    env["GIT_OPTIONAL_LOCKS"] = "0"  # An older git refuses the flag that says the same.
    done = subprocess.run(["git", *arguments], cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        # The later lines often hold the fix, as they do for a repository of another user.
        reason = shorten(" ".join(done.stderr.decode(errors="replace").split()), 600).rstrip(".")
        raise TrainstackError(f"git cannot read {folder} ({reason})")
    return os.fsdecode(done.stdout)
