"""Reads the workers' own account, and finds duplicates and lost checkpoints in it."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.soak.workers.witness import content_digest

Entry = dict[str, Any]


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "journal"
        self._entries: list[Entry] = []
        self._position = 0
        self._path.touch()

    def entries(self) -> list[Entry]:
        with self._path.open("rb") as file:
            file.seek(self._position)
            whole = file.read().split(b"\n")[:-1]
        self._position += sum(len(line) + 1 for line in whole)
        self._entries += map(json.loads, whole)
        return self._entries

    def ranks(self, event: str, run: str, version: int, since: int = 0) -> set[int]:
        wanted = event, run, version
        return {each["rank"] for each in self.entries()[since:] if (each["event"], *_version(each)) == wanted}

    def let_finish(self, run: str, version: int) -> None:
        (self._folder / f"{run}-{version}.finish").touch()

    def note_completed(self, run: str, version: int) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({"event": "completed", "run": run, "version": version}) + "\n")


def _version(entry: Entry) -> tuple[str, int]:
    return entry["run"], entry["version"]


def _name(entry: Entry) -> str:
    return f"rank {entry['rank']} of `{entry['run']}`, version {entry['version']},"


def duplicates(entries: Sequence[Entry]) -> Iterator[str]:
    completed = set()
    for entry in entries:
        if entry["event"] == "completed":
            completed.add(_version(entry))
        elif entry["event"] == "started" and entry["rivals"]:
            yield f"{_name(entry)} started beside {', '.join(entry['rivals'])}"
        elif entry["event"] == "started" and _version(entry) in completed:
            yield f"{_name(entry)} started after the run had completed"


def lost_checkpoints(entries: Sequence[Entry], locate: Callable[[str], Path]) -> Iterator[str]:
    """For when no worker lives. `locate` finds a node's path from here."""
    latest: dict[tuple[str, int, int], Entry] = {}
    for entry in entries:
        key = *_version(entry), entry.get("shard", 0)
        if entry["event"] == "saved":
            latest[key] = entry
        elif entry["event"] == "unreadable":
            yield f"{_name(entry)} could not read its checkpoint: {entry['error']}"
        elif entry["event"] == "resumed" and (saved := latest.get(key)):
            # A later step is no fault: a kill can fall between a save and its note.
            if entry["step"] < saved["step"]:
                yield f"{_name(entry)} resumed at step {entry['step']}, after saving step {saved['step']}"
            elif entry["step"] == saved["step"] and entry["weights"] != saved["weights"]:
                yield f"{_name(entry)} resumed at step {entry['step']} with other weights than it saved"
    for saved in latest.values():
        path = locate(saved["path"])
        if not path.exists() or content_digest(path) != saved["content"]:
            yield f"{_name(saved)} saved {saved['path']}, which is gone or changed"
