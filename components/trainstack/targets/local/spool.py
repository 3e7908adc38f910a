"""The local scheduler's files.

queues/NAME.json       a queue's capacity
snapshots/STACK/       archives of code
jobs/NAME/request.json what the job is. The provider writes it, and the supervisor reads it again as it runs
jobs/NAME/status.json  how it is doing. The supervisor writes it
jobs/NAME/alive        locked for as long as the supervisor or a node launcher lives
jobs/NAME/stop         asks the supervisor to stop the job. It is empty, so that a full disk has room for it
"""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainstack.common.errors import Unreachable
from trainstack.common.files import read_json, write_json
from trainstack.common.formats import SPOOL_FORMAT, refuse_newer
from trainstack_trainer.node.locks import is_locked, locked

Document = dict[str, Any]

# States that only the spool knows, beside those of `State`.
SUBMITTING = "submitting"
WITHDRAWN = "withdrawn"


def _read(path: Path) -> Document:
    document: Document = read_json(path) or {}
    refuse_newer(document, SPOOL_FORMAT, str(path))
    return document


def _write(path: Path, document: Document) -> None:
    write_json(path, document | {"format": SPOOL_FORMAT})


@dataclass(frozen=True)
class JobFolder:
    path: Path

    def request(self) -> Document:
        """Empty if there is no such job."""
        return _read(self.path / "request.json")

    def set_request(self, request: Document) -> None:
        _write(self.path / "request.json", request)

    def status(self) -> Document:
        return {"state": SUBMITTING, "reason": "", "tries": 0, "failures": 0} | _read(self.path / "status.json")

    def set_status(self, **changes: Any) -> None:
        _write(self.path / "status.json", self.status() | changes)

    def is_alive(self) -> bool:
        return is_locked(self.path / "alive")

    def is_told_to_stop(self) -> bool:
        return (self.path / "stop").exists()


@dataclass(frozen=True)
class Spool:
    path: Path

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def require(self) -> None:
        if not self.path.is_dir():
            raise Unreachable(
                f"The local scheduler's folder {self.path} is not there, so its jobs cannot be seen. Use the machine "
                "that has it. If it is gone for good, create it empty: unfinished runs are then lost."
            )

    def job(self, name: str) -> JobFolder:
        return JobFolder(self.path / "jobs" / name)

    def jobs(self) -> list[JobFolder]:
        return [JobFolder(path) for path in self._list("jobs")]

    def lock(self, name: str) -> AbstractContextManager[int]:
        self.require()
        return locked(self.lock_path(name))

    def lock_path(self, name: str) -> Path:
        (self.path / "locks").mkdir(exist_ok=True)
        return self.path / "locks" / name

    def queues(self) -> list[Document]:
        return [queue for path in self._list("queues") if (queue := _read(path))]

    def queue(self, name: str) -> Document:
        """By the scheduler's name, or by the key that it has in its own stack if no other queue has that key."""
        if "/" not in name and (exact := _read(self._queue_path(name[:200]))):
            return exact
        matches = [queue for queue in self.queues() if queue["key"] == name]
        return matches[0] if len(matches) == 1 else {}

    def set_queue(self, queue: Document) -> None:
        self.require()
        _write(self._queue_path(queue["name"]), queue)

    def remove_queue(self, name: str) -> None:
        self._queue_path(name).unlink(missing_ok=True)

    def _queue_path(self, name: str) -> Path:
        return self.path / "queues" / f"{name}.json"

    def _list(self, folder: str) -> list[Path]:
        names = os.listdir(self.path / folder) if (self.path / folder).is_dir() else []
        return [self.path / folder / name for name in sorted(names) if not name.startswith(".")]
