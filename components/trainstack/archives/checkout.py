"""Describes what a checkout has beside its files' content: links, empty folders, modes and the commit.

These differ between two checkouts of the same code, so they travel in the manifest and are in no fingerprint. Every
point of a sweep has a manifest, so each list is bounded.
"""

import contextlib
import functools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from trainstack.archives import git
from trainstack.archives.listing import Listing, is_never_shipped
from trainstack.archives.snapshot import is_utf8
from trainstack.common.errors import TrainstackError
from trainstack_trainer.node.left_out import Reason

MAX_LISTED = 100
_MAX_LEFT_OUT_CHARACTERS = 2000


def describe(listing: Listing, files: Collection[str], links: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """The manifest's `checkout`, and warnings for the user."""
    folder, warnings = listing.folder, list(listing.warnings)
    found = {"links that git ignores": listing.links, "empty folders": listing.empty_folders}
    ignored_links, empty = (_names(folder, paths) for paths in found.values())
    for noun, names in zip(found, (ignored_links, empty), strict=True):
        if len(names) > MAX_LISTED:
            cause = (
                f"it has {len(names):,} {noun}, and the copy gets the first {MAX_LISTED}, without {names[MAX_LISTED]}"
            )
            warnings.append(f"{cause}. List those that the run does not need in .trainstackignore.")
    described = {
        "links": [[name, _target(folder, name, files)] for name in links],
        "ignored_links": [[name, _target(folder, name, files)] for name in ignored_links[:MAX_LISTED]],
        "empty_folders": empty[:MAX_LISTED],
        "private": _private(folder, files),
        "left_out": left_out(folder, listing.left_out),
        "source": _source(folder, has_untracked_files=listing.has_untracked_files) if listing.knows_git else None,
    }
    return {key: value for key, value in described.items() if value}, warnings


def describe_file(path: Path) -> dict[str, Any]:
    """The same for a script that is shipped alone."""
    folder, beside = path.parent, []
    with contextlib.suppress(OSError):
        beside = [each for each in folder.iterdir() if each != path and not is_never_shipped(each.name)]
    described = {
        "private": _private(folder, [path.name]),
        "left_out": left_out(folder, {each: Reason.NO_CODE for each in beside if not each.name.startswith(".")}),
        "source": _source(folder, path.name) if git.can_ask(folder) else None,
    }
    return {key: value for key, value in described.items() if value}


def left_out(folder: Path, reasons: Mapping[Path, Reason]) -> list[list[str]]:
    """Names with their reasons. Each folder gets its turn, so that one with many logs does not crowd out the others."""
    by_parent: dict[PurePosixPath, int] = {}
    turns = {}
    for name in _names(folder, reasons):
        parent = PurePosixPath(name).parent
        turns[name] = by_parent[parent] = by_parent.get(parent, 0) + 1
    listed, size = [], 0
    for name in sorted(turns, key=turns.__getitem__)[:MAX_LISTED]:
        if (size := size + len(name)) > _MAX_LEFT_OUT_CHARACTERS:
            break
        listed.append([name, reasons[folder / name].value])
    return listed


def _names(folder: Path, paths: Iterable[Path]) -> list[str]:
    """The shallowest first. A name that is not UTF-8 cannot be sent."""
    names = [path.relative_to(folder).as_posix() for path in paths]
    return sorted(filter(is_utf8, names), key=lambda name: (name.count("/"), name))


def _target(folder: Path, name: str, files: Collection[str]) -> str:
    """Where a link points on the nodes. One to shipped files points at their copy, and never at the live checkout."""
    link, top = folder / name, folder.resolve()
    real = Path(os.path.realpath(link))
    if real.is_relative_to(top):
        inside = real.relative_to(top).as_posix()
        if real == top or inside in files or any(each.startswith(f"{inside}/") for each in files):
            return os.path.relpath(folder / inside, link.parent)
    # Only this link is read. Further links on the way may lead elsewhere on the nodes than they do here.
    target = os.path.normpath(link.parent.resolve() / os.readlink(link))
    return target.encode(errors="replace").decode()


def _private(folder: Path, files: Collection[str]) -> list[list[Any]]:
    """The files and folders that not everyone may read, each with the permission bits that its copy must not have.

    If there are too many, as under a strict umask, the copy's top folder is closed instead.
    """
    names = {*files, *(str(parent) for name in files for parent in PurePosixPath(name).parents)} - {"."}
    masks: dict[str, int] = {}
    for name in sorted(names):
        mode = (folder / name).stat().st_mode
        if not mode & 0o004:
            masks[name] = 0o007 if mode & 0o040 else 0o077
    if len(masks) > MAX_LISTED:
        return [[".", functools.reduce(int.__or__, masks.values())]]
    return [[name, mask] for name, mask in masks.items()]


def _source(folder: Path, file: str | None = None, has_untracked_files: bool = False) -> dict[str, Any] | None:
    try:
        head = git.head(folder, file)
    except TrainstackError:  # The run is the same without its commit.
        return None
    if head is None:
        return None
    is_edited = any(not is_never_shipped(PurePosixPath(name).name) for name in head.edited)
    state = {"commit": head.commit, "dirty": is_edited or has_untracked_files}
    return state | {"date": head.date, "describe": head.description}
