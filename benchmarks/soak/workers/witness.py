"""A worker's own account of what it did, kept outside the output disk.

Every worker gets the arguments FOLDER RUN VERSION. The soak raises VERSION when it changes what the run computes.
"""

import fcntl
import hashlib
import json
import os
import sys
from pathlib import Path


def content_digest(path: Path) -> str:
    """Of a file, or of the files in a folder."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class Witness:
    def __init__(self) -> None:
        self._folder, self._run, self._version = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
        self.rank = int(os.environ["RANK"])
        self.note("started", rivals=self._join())

    def note(self, event: str, **more: object) -> None:
        entry = {"event": event, "run": self._run, "version": self._version, "rank": self.rank, **more}
        with (self._folder / "journal").open("a") as journal:
            journal.write(json.dumps(entry) + "\n")

    def saved(self, path: Path, shard: int, step: int, weights: str) -> None:
        self.note("saved", shard=shard, step=step, weights=weights, path=str(path), content=content_digest(path))

    def may_finish(self) -> bool:
        return (self._folder / f"{self._run}-{self._version}.finish").exists()

    def _join(self) -> list[str]:
        """Holds a lock until we die. Returns the run's live workers that have our rank, or belong to another try."""
        meeting = [os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT", "TRAINSTACK_RESTART")]
        gang = "_".join([str(self._version), *meeting])
        own = self._folder / f"{self._run}.alive" / f"{gang} {self.rank} {os.urandom(4).hex()}"
        own.parent.mkdir(exist_ok=True)
        fcntl.flock(os.open(own, os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)
        live = [path.name.split() for path in own.parent.iterdir() if path != own and _is_held(path)]
        return [f"rank {rank} of {other}" for other, rank, _ in live if other != gang or int(rank) == self.rank]


def _is_held(path: Path) -> bool:
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
