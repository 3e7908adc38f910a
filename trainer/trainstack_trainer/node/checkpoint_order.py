"""Which of several checkpoints is the newest.

The numbers in their names decide wherever they can, since a copy has new times and some file systems keep only seconds.
"""

from __future__ import annotations

import contextlib
import heapq
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+(?:e-?[0-9]+)?)?")
_REPEAT = re.compile(r"-v([0-9]+)(?=\.ckpt$)")
"""Lightning saves as `last-v1.ckpt` if `last.ckpt` is taken."""


def newest_first(paths: Iterable[Path], depth: int = 0) -> Iterator[Path]:
    """Orders absolute paths by the first name in which they differ. The first `depth` names are the same in all.

    Names that differ only in their numbers are a series, in which the higher number is the newer. Between one series
    and another the time of writing decides.
    """
    by_name: dict[str, list[Path]] = {}
    for path in sorted(paths):
        if len(path.parts) == depth:
            yield path
        else:
            by_name.setdefault(path.parts[depth], []).append(path)
    series: dict[str, dict[tuple[int, ...], list[Iterator[Path]]]] = {}
    for name, inside in by_name.items():
        shape, counts = _split(name)
        series.setdefault(shape, {}).setdefault(counts, []).append(newest_first(inside, depth + 1))
    yield from _by_time([_by_counts(members) for members in series.values()])


def _split(name: str) -> tuple[str, tuple[int, ...]]:
    """The name without its numbers, and those of them that count something. A fraction is a score, such as a loss."""
    repeat = _REPEAT.search(name)
    name = _REPEAT.sub("", name)
    counts = [int(number) for number in _NUMBER.findall(name) if number.isdecimal()]
    return _NUMBER.sub("/", name), (*counts, int(repeat[1]) if repeat else 0)


def _by_counts(members: dict[tuple[int, ...], list[Iterator[Path]]]) -> Iterator[Path]:
    for counts in sorted(members, reverse=True):
        yield from _by_time(members[counts])


def _by_time(sequences: list[Iterator[Path]]) -> Iterable[Path]:
    return sequences[0] if len(sequences) == 1 else heapq.merge(*sequences, key=_written, reverse=True)


def _written(path: Path) -> tuple[int, bool]:
    """When the checkpoint was written. Of two with the same time, one that is called `last` or `latest` is newer."""
    times = [0]
    with contextlib.suppress(OSError):
        times.append(path.stat().st_mtime_ns)
        # A folder's own time does not change when its files are overwritten.
        with os.scandir(path) as entries:
            times.extend(entry.stat().st_mtime_ns for entry in entries)
    return max(times), bool(re.search("last|latest", path.name))
