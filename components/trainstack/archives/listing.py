"""Which files of a folder belong in its snapshot.

Only ignore files inside a checkout count. Git's global and per-clone excludes would make two checkouts differ.
"""

import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from trainstack.common.errors import TrainstackError
from trainstack.common.files import OUTPUT_MARKER, home

IGNORE_FILES = (".gitignore", ".trainstackignore")
_NEVER = (".git", ".pulumi", "__pycache__", "*.pyc", ".DS_Store", "Pulumi.yaml", "Pulumi.*.yaml", "Pulumi.*.yml")
_SKIPPED_FOLDERS_HOLD = (OUTPUT_MARKER, "pyvenv.cfg", "conda-meta")

Rules = list[tuple[Path, GitIgnoreSpec]]


def list_files(folder: Path, project: Path) -> Iterator[Path]:
    """The files to ship. Symbolic links are followed, because their targets do not exist on the nodes."""
    inherited = [rule for parent in _parents(folder, project) for rule in _rules(parent)]
    # A folder that the user names is shipped even if git ignores it, because it may be the output of a build.
    return _walk(folder, [rule for rule in inherited if not _ignored(folder, True, [rule])], {folder.resolve()})


def _parents(folder: Path, project: Path) -> list[Path]:
    """The folders whose ignore files apply: from the repository's root, or else the project's, down to the parent."""
    top = next((path for path in (folder, *folder.parents) if (path / ".git").exists()), project)
    return [parent for parent in reversed(folder.parents) if parent.is_relative_to(top)]


def _rules(folder: Path) -> Rules:
    paths = [folder / name for name in IGNORE_FILES if (folder / name).is_file()]
    lines = [line for path in paths for line in path.read_text("utf-8-sig", "replace").splitlines()]
    return [(folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines)))] if lines else []


def _is_pattern(line: str) -> bool:
    """Whether a line of an ignore file is well formed. Git skips a malformed line, but pathspec would raise."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for base, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(base).as_posix() + ("/" if is_folder else "")).include
        if verdict is not None:
            return verdict
    return False


def _walk(folder: Path, rules: Rules, ancestors: set[Path]) -> Iterator[Path]:
    rules = rules + _rules(folder)
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir()
        if any(fnmatch.fnmatchcase(path.name, name) for name in _NEVER) or _ignored(path, is_folder, rules):
            continue
        if is_folder:
            ours = path == home() or any(os.path.exists(path / name) for name in _SKIPPED_FOLDERS_HOLD)
            if not ours and path.resolve() not in ancestors:
                yield from _walk(path, rules, ancestors | {path.resolve()})
        elif path.is_file():
            yield path
        elif not path.exists() and not path.name.startswith(".#"):  # Emacs locks a file with a dangling link.
            raise TrainstackError(f"{path} is a link to nothing. Mend it, or list it in .trainstackignore.")
