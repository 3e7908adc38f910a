"""The workers' PYTHONPATH: the run's own code first, without hiding what the same script would import by hand."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from .environment import search_path
from .log import Log
from .manifest import Manifest

# The folder or zip that holds this package. Resolved at import, because it may be relative to the starting folder.
_RUNTIME = str(Path(os.path.abspath(__file__)).parents[2])


def own_folders(manifest: Manifest) -> list[str]:
    """The working folder if it holds the user's code, and then the `src` of a snapshot that is a Python project."""
    if not (manifest.code or manifest.workdir):
        return []
    is_src_layout = manifest.code and os.path.isfile("pyproject.toml") and os.path.isdir("src")
    return [os.getcwd(), os.path.abspath("src")] if is_src_layout else [os.getcwd()]


def with_import_path(
    env: Mapping[str, str], folders: Sequence[str], hidden: Mapping[str, str], scratch: Path, log: Log
) -> dict[str, str]:
    """Put our entries around the user's PYTHONPATH.

    `hidden` has the files of the interpreter's own modules that `folders` would hide, by name. PYTHONPATH comes before
    the standard library, so links to them go in a folder ahead of the rest.
    """
    first = [_without_colon(folder, scratch / f"path-{index}") for index, folder in enumerate(folders)]
    if hidden:
        links = scratch / "installed"
        links.mkdir()
        for name, file in hidden.items():
            (links / os.path.basename(file)).symlink_to(file)
            log.say(
                f"`import {name}` finds {file} before the code's own, unless that is beside the script "
                "or its folder is in the run's PYTHONPATH"
            )
        first.insert(0, str(links))
    runtime = _without_colon(_RUNTIME, scratch / "runtime")
    return {**env, "PYTHONPATH": search_path(*first, env.get("PYTHONPATH"), runtime)}


def _without_colon(path: str, link: Path) -> str:
    """The path, or a link to it, since PYTHONPATH has no way to escape its separator."""
    if os.pathsep not in path:
        return path
    link.symlink_to(path)
    return str(link)
