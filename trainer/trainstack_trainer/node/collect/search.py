"""Looks for files of metrics in the output folder, a little at a time, since it may hold millions of others."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import time
from collections.abc import Iterator

CSV_NAME = "metrics.csv"

_SKIPPED_FOLDERS = {".git", "__pycache__", "node_modules", "site-packages"}
_QUICK_ENTRIES = 5000
_QUICK_ENTRIES_PER_FOLDER = 500
_DEPTH = 32
_LEAST_PAUSE_SECONDS = 2
_PAUSE_PER_SECOND_SPENT = 500


class Search:
    """A quick search of the upper folders, and one of everything if that was not all. Neither follows links.

    Each is repeated after a pause that is in proportion to what it took.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self._quick, self._full = _Walk(), _Walk()
        self._is_large = False

    def start_again(self) -> None:
        self._quick, self._full = _Walk(), _Walk()

    def advance(self, seconds: float) -> Iterator[str]:
        """Search for at most this long, and yield paths. A path comes again with every search."""
        deadline = time.monotonic() + seconds
        yield from self._quick.advance(self._breadth_first(), deadline)
        if self._is_large:
            yield from self._full.advance(_depth_first(self._root, _DEPTH), deadline)

    def _breadth_first(self) -> Iterator[os.DirEntry[str]]:
        folders, count, is_large = collections.deque([self._root]), 0, False
        while folders and count < _QUICK_ENTRIES:
            entries = list(itertools.islice(_entries(folders.popleft()), _QUICK_ENTRIES_PER_FOLDER))
            folders.extend(entry.path for entry in entries if _is_searched(entry))
            count += len(entries)
            is_large = is_large or len(entries) == _QUICK_ENTRIES_PER_FOLDER
            yield from entries
        self._is_large = is_large or bool(folders)


class _Walk:
    def __init__(self) -> None:
        self._entries: Iterator[os.DirEntry[str]] | None = None
        self._due = self._spent = 0.0

    def advance(self, fresh: Iterator[os.DirEntry[str]], deadline: float) -> Iterator[str]:
        """Go on with the walk that is under way, or start `fresh` if one is due."""
        if time.monotonic() < self._due:
            return
        began, self._entries = time.process_time(), self._entries or fresh
        for entry in self._entries:
            if entry.name == CSV_NAME or ".tfevents." in entry.name:
                yield entry.path
            if time.monotonic() > deadline:
                self._spent += time.process_time() - began
                return
        pause = (self._spent + time.process_time() - began) * _PAUSE_PER_SECOND_SPENT
        self._entries, self._spent, self._due = None, 0, time.monotonic() + max(_LEAST_PAUSE_SECONDS, pause)


def _depth_first(folder: str, depth: int) -> Iterator[os.DirEntry[str]]:
    for entry in _entries(folder):
        yield entry
        if depth and _is_searched(entry):
            yield from _depth_first(entry.path, depth - 1)


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def _is_searched(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir(follow_symlinks=False) and entry.name not in _SKIPPED_FOLDERS
    except OSError:
        return False
