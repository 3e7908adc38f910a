"""Fills in the parts of `${{ runs.NAME }}` that are known only once those runs have ended."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import records, stored_metrics
from .errors import Failure
from .manifest import Manifest

_ESCAPED = "${{ '${{' }}"
_PLACEHOLDER = re.compile(r"\$\{\{\s*(?:'\$\{\{'|runs\.((?:(?!\$\{\{).)+?)\.checkpoint)\s*\}\}", re.DOTALL)


def with_earlier_checkpoints(manifest: Manifest) -> Manifest:
    """Fills in `${{ runs.NAME.checkpoint }}`. Other placeholders are filled in later, so the paths are escaped."""
    paths = {
        name: [_checkpoint(name, run).replace("${{", _ESCAPED) for run in _completed(runs)]
        for name, runs in manifest.checkpoints_of.items()
    }
    sweeps = {name for name, runs in manifest.checkpoints_of.items() if runs[0]["run"] != name}

    def in_text(text: str) -> str:
        return _PLACEHOLDER.sub(lambda found: ":".join(paths.get(found[1], [found[0]])), text)

    def filled(value: Any) -> Any:
        """A sweep's placeholder that is a whole value becomes a list, which is spliced into an enclosing one."""
        if isinstance(value, str):
            whole = _PLACEHOLDER.fullmatch(value)
            return paths[whole[1]] if whole and whole[1] in sweeps else in_text(value)
        if isinstance(value, Mapping):
            return {key: filled(item) for key, item in value.items()}
        if not isinstance(value, (list, tuple)):
            return value
        done = [(item, filled(item)) for item in value]
        return [each for item, new in done for each in (new if type(item) is str and type(new) is list else [new])]

    env = {name: in_text(value) for name, value in manifest.env.items()}
    texts = {key: filled(getattr(manifest, key)) for key in ("entry", "args", "resume")}
    return dataclasses.replace(manifest, env=env, **texts)


def _completed(runs: Sequence[Mapping[str, str]]) -> Sequence[Mapping[str, str]]:
    """Leaves out the points of a sweep that were cancelled. If that leaves none, the error names the first."""
    return [
        run for run in runs if records.is_completed(records.read_records(run["output"], run["fingerprint"]))
    ] or runs


def _checkpoint(name: str, run: Mapping[str, str]) -> str:
    """The last checkpoint that the run reported. A relative path is taken from its output folder."""
    output, problem = run["output"], f"cannot fill in runs.{name}.checkpoint"
    if not os.path.isdir(output):
        raise Failure(f"{problem}: this node does not see {output}; mount the storage that `{run['run']}` wrote to")
    reported = stored_metrics.latest_metrics(output, run["fingerprint"]).get("checkpoint")
    if not isinstance(reported, str) or not reported:
        fix = f"have it call report(checkpoint=PATH), or name a path under runs.{name}.output"
        raise Failure(f"{problem}: `{run['run']}` reported no checkpoint; {fix}")
    if "://" in reported:
        return reported
    if not os.path.exists(path := os.path.join(output, reported)):
        fix = "if it was deleted, raise that run's `attempt`; if it is elsewhere, report its absolute path"
        raise Failure(f"{problem}: `{run['run']}` reported {reported}, but this node has no {path}; {fix}")
    return path


def with_completed_points(manifest: Manifest) -> Manifest:
    """Takes the points that were cancelled out of `${{ runs.SWEEP.output }}`.

    A run after a sweep starts once each point has completed or was cancelled. Its job may have been submitted long
    before, with the folders of all of them.
    """
    has_completed = functools.lru_cache(maxsize=None)(_has_completed)

    def choose(folders: Sequence[str]) -> list[str]:
        """If none shows that it has completed, this node cannot see them, and they all stay."""
        return list(filter(has_completed, folders)) or list(folders)

    texts = {key: getattr(manifest, key) for key in ("entry", "args", "env", "resume")}
    for first, last in manifest.sweep_folders:
        texts = _thinned(texts, first, last, choose)
    return dataclasses.replace(manifest, **texts)


def _has_completed(folder: str) -> bool:
    try:
        versions = [path.name for path in Path(folder, "records").glob("*")]
        return any(records.is_completed(records.read_records(folder, version)) for version in versions)
    except OSError:
        return False


def _thinned(value: Any, first: str, last: str, choose: Callable[[Sequence[str]], list[str]]) -> Any:
    """A sweep's folders are items of a list, or joined with colons in a text. They run from `first` to `last`."""
    if isinstance(value, dict):
        return {key: _thinned(item, first, last, choose) for key, item in value.items()}
    if isinstance(value, list):
        if first in value and last in value[(start := value.index(first)) :]:
            end = value.index(last, start) + 1
            before, after = (_thinned(part, first, last, choose) for part in (value[:start], value[end:]))
            return [*before, *choose(value[start:end]), *after]
        return [_thinned(item, first, last, choose) for item in value]
    if isinstance(value, str) and ":" not in first + last:
        before, has_first, rest = value.partition(f"{first}:")
        between, has_last, after = f":{rest}".partition(f":{last}")
        if has_first and has_last:
            folders = [first, *between.split(":")[1:], last]
            return before + ":".join(choose(folders)) + _thinned(after, first, last, choose)
    return value
