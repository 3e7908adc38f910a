"""Tells whether a run has failed on a file of the checkout that is not in its snapshot, and how to bring that."""

from __future__ import annotations

import dataclasses
import enum
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .code import code_folder
from .manifest import Manifest
from .records import Record

_ABOUT_A_MISSING_FILE = re.compile(
    r"no such|not ?found|not exist|n't exist|cannot|can't|could ?n.t|could not|unable|missing|no module|Error",
    re.IGNORECASE,
)
_MODULE = re.compile(r"No module named '?([\w.]+)")
_NAME_IN_PACKAGE = re.compile(r"cannot import name '(\w+)' from '([\w.]+)'")
_QUOTED = re.compile(r"'([^']+)'|\"([^\"]+)\"")
_WORD = re.compile(r"[^\s'\"`,:;=()\[\]<>]+")
# A bare word such as `data` is a file's name only in these forms, as in "cat: data: No such file or directory".
_BARE_NAME = re.compile(r"([^\s:'\"]+): (?:No such file|not found)")
_GIT_FAILED = re.compile(r"CalledProcessError: .*\bgit\b|InvalidGitRepositoryError|exited with code 128\b")
_NO_REPOSITORY = re.compile(r"fatal: not a git repository|InvalidGitRepositoryError")
_MOST_NEIGHBOURS = 5


class Reason(enum.Enum):
    """Why a path was left out. The values are stored in manifests."""

    GIT_IGNORES = "git"
    OUR_IGNORE_FILE = "trainstackignore"
    EMPTY_SUBMODULE = "submodule"
    NO_CODE = "alone"
    OLDER_RULES = "older"


def explained(failed: Record, manifest: Manifest) -> Record:
    """The record, with the advice added to its error if there is any."""
    lines = [failed.error or "", *failed.last_lines]
    advice = explain(manifest, lines) or _about_git(manifest, lines)
    return dataclasses.replace(failed, error=f"{(failed.error or '').rstrip('.')}. {advice}") if advice else failed


def explain(manifest: Manifest, lines: Iterable[str]) -> str:
    """A sentence about the first left-out path that the lines miss, going from the last line up. Empty if none is."""
    listed = manifest.checkout.get("left_out")
    if not (manifest.code and listed):
        return ""
    folder = code_folder(manifest.code["digest"], manifest.output)
    for line in reversed(list(lines)):
        if not _ABOUT_A_MISSING_FILE.search(line):
            continue
        for path in _missing_paths(line, folder):
            for name, reason in listed:
                if _is_about(path, name, folder):
                    return _advice(name, Reason(reason)) + _neighbours(name, reason, listed)
    return ""


def _about_git(manifest: Manifest, lines: Sequence[str]) -> str:
    """Advice if the failure is git's. Many libraries only warn that there is no repository, which explains nothing."""
    has_commit = manifest.code and manifest.checkout.get("source")
    if has_commit and _GIT_FAILED.search(lines[0]) and any(_NO_REPOSITORY.search(line) for line in lines):
        return "The snapshot has no .git. Take the commit from the variable TRAINSTACK_COMMIT"
    return ""


def _missing_paths(line: str, folder: Path) -> Iterator[str]:
    """The paths that the line may name and that the copy lacks, relative to the copy."""
    modules = _MODULE.findall(line) + [f"{package}.{name}" for name, package in _NAME_IN_PACKAGE.findall(line)]
    found = [module.replace(".", "/") + ending for module in modules for ending in (".py", "/__init__.py")]
    if not modules:
        found += [single or double for single, double in _QUOTED.findall(line) if "No such file" in line]
        found += [word.rstrip(".") for word in _WORD.findall(line) if re.search(r"/|\w\.\w", word)]
        found += _BARE_NAME.findall(line)
    for text in found:
        for top in (os.path.realpath(folder), str(folder)):
            text = text.removeprefix(f"{top}/")
        path = posixpath.normpath(text)
        if not path.startswith(("/", "..")) and not os.path.exists(folder / path):
            yield path


def _is_about(path: str, name: str, folder: Path) -> bool:
    """Whether a missing path is the left-out `name`, lies in it, or leads to it.

    The program may have named it from a folder further down, as an import from `src/` does.
    """
    parts = name.split("/")
    for depth in range(len(parts)):
        rest, base = "/".join(parts[depth:]), folder.joinpath(*parts[:depth])
        if depth and (not base.is_dir() or os.path.exists(base / path)):
            continue
        package = path.removesuffix("/__init__.py")
        if (
            path == rest
            or path.startswith(f"{rest}/")
            or (rest.startswith(f"{package}/") and not (base / package).exists())
        ):
            return True
    return False


def _neighbours(name: str, reason: str, listed: Iterable[Sequence[str]]) -> str:
    """Names what else is missing from a data folder, since a script may go on without it and train something else."""
    parent = posixpath.dirname(name)
    others = sorted(
        posixpath.basename(other)
        for other, why in listed
        if why == reason and other != name and posixpath.dirname(other) == parent
    )
    if not (parent and others):
        return ""
    more = f" and {len(others) - _MOST_NEIGHBOURS} more" if len(others) > _MOST_NEIGHBOURS else ""
    return f". Also left out of {parent}: {', '.join(others[:_MOST_NEIGHBOURS])}{more}"


def _advice(name: str, reason: Reason) -> str:
    parent, own_name = posixpath.split(name)
    ignore_file = posixpath.join(parent, ".trainstackignore")
    return (
        f"{name} is in your checkout, but was left out of the snapshot"
        + {
            Reason.GIT_IGNORES: (
                f", since git ignores it. To ship it, add the line `!/{own_name}` to {ignore_file} in `code`. "
                "Keep large data on a `storage`, or behind one of `links`"
            ),
            Reason.OUR_IGNORE_FILE: ", since .trainstackignore names it. To ship it, take it out of that file",
            Reason.EMPTY_SUBMODULE: (
                ", since that submodule is not checked out. Run `git submodule update --init --recursive`"
            ),
            Reason.NO_CODE: ", since a script without `code` is shipped alone. Set `code` to its folder",
            Reason.OLDER_RULES: (
                " by the release of trainstack that first deployed this run. Raise `attempt` for a new run that has it"
            ),
        }[reason]
    )
