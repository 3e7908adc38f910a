"""`pull`: copies files of a run's output folder to this machine."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from trainstack.cli.console import signals_as_ctrl_c, warn
from trainstack.cli.destination import Destination
from trainstack.cli.lookup import KnownRun, find_runs
from trainstack.common.errors import TrainstackError, count, shorten
from trainstack.common.names import folder_name
from trainstack.common.table import printable
from trainstack.common.units import format_rough_size
from trainstack.runs.folder_access import Folders, NoFolder, RunFolder, ThisMachine
from trainstack.targets import connect


class _NoMatch(TrainstackError):
    pass


class _Spoiled(Exception):
    """A file could not be read to its end."""


@dataclass
class Tally:
    files: int = 0
    size: int = 0
    failed: int = 0


def pull(arguments: Namespace) -> None:
    pattern, into = arguments.glob or "**", Path(arguments.output)
    if pattern.startswith("/") or ".." in PurePosixPath(pattern).parts:
        raise TrainstackError(f"{pattern!r} leaves the run's folder. Give a path inside it, such as 'checkpoints/*'.")
    runs, tally, filled, missed = find_runs(arguments.stack, arguments.run), Tally(), [], []
    is_sweep = any(run.run.startswith(f"{arguments.run}/") for run in runs)
    with signals_as_ctrl_c(), connect(runs[0].handle.connection).folders() as folders:
        for run in runs:
            place = into / _point_folder(run, arguments.run) if is_sweep else into
            try:
                if not run.output:
                    raise NoFolder("It has not been submitted, so it has no folder.")
                copy(folders, RunFolder(run.handle, run.definition), pattern, Destination(place), tally)
                filled.append(place.absolute())
            except (NoFolder, _NoMatch) as error:
                missed.append(printable(f"Run `{run.run}`: {error}"))
    if len(missed) == len(runs):
        raise TrainstackError(missed[0])
    if missed:
        _warn(f"Nothing came of {count(len(missed), 'point')}. {missed[0]}")
    where = f"a folder for each point, such as {filled[0]}" if is_sweep else into.absolute()
    print(printable(f"Copied {count(tally.files, 'file')} ({format_rough_size(tally.size)}) to {where}"))
    if tally.failed:
        raise TrainstackError(f"{count(tally.failed, 'file')} could not be copied. Mend the cause, and pull again.")


def _point_folder(run: KnownRun, sweep: str) -> str:
    """The point's values, unless they would not be the name of one folder."""
    values = run.run.removeprefix(f"{sweep}/")
    is_plain = values.isprintable() and "/" not in values and values.strip(".") and len(values.encode()) < 200
    return values if is_plain else folder_name(values)


def copy(folders: Folders, run: RunFolder, pattern: str, destination: Destination, tally: Tally) -> None:
    place = folders.place_of(run)
    source = os.path.realpath(place.path(run.handle.output))
    if isinstance(place, ThisMachine) and destination.path.resolve().is_relative_to(source):
        raise TrainstackError(f"{destination.path} is in the run's own folder. Choose another with -o.")
    with contextlib.closing(folders.stream(run, [pattern])) as items:
        for item in items:
            if "file" in item:
                with contextlib.suppress(_Spoiled):
                    _copy_file(item, items, destination, tally)
            elif "link" in item:
                destination.link(item["link"], item["to"])
            elif "unmatched" in item:
                has = shorten(", ".join(item["unmatched"]), 400) or "nothing"
                hint = "" if "**" in pattern else f" To look at every depth, write '**/{pattern}'."
                raise _NoMatch(f"No file matches {pattern!r}. Its folder has: {has}.{hint}")
            else:
                _note_left_out(item, tally)


def _copy_file(start: dict[str, Any], items: Iterator[Any], destination: Destination, tally: Tally) -> None:
    with destination.file(start["file"], start["mode"], start["time"]) as stream:
        while isinstance(item := next(items), bytes):
            stream.write(item)
        if "done" not in item:
            _note_left_out(item, tally)
            raise _Spoiled
    if item["grew"]:
        _warn(f"{start['file']} is still being written, so its copy lacks the end.")
    tally.files, tally.size = tally.files + 1, tally.size + start["size"]


def _note_left_out(item: dict[str, Any], tally: Tally) -> None:
    _warn(f"{item.get('skipped', item.get('failed')) or 'The folder'} is left out: {item['why']}.")
    tally.failed += "failed" in item


def _warn(text: str) -> None:
    warn(printable(text))
