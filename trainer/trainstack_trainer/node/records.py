"""Where things are in a run's output folder, and the record that each node keeps there of its tries."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import glob
import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

FORMAT = 1
WITHDRAWN_FILE = "withdrawn"
"""A file of this name beside a job's manifest says that the job has been stopped, so no node of it may start."""
TIME_LIMIT = "time_limit"
"""The `cause` of a try that the launcher stopped at the run's time limit."""
STALL = "stall"
"""The `cause` of a try that made no progress for the run's `stall_timeout`."""
PEER = "peer"
"""The `cause` of a node that only lost contact with another rank, or waited for one in vain."""
GAVE_UP = "gave_up"
"""The `cause` of a try that started no workers, because of the run's `give_up_after`."""
GPU_MEMORY, HOST_MEMORY, SHARED_MEMORY = "gpu_memory", "host_memory", "shared_memory"
LOSS_NOT_FINITE, DISK_FULL = "loss_not_finite", "disk_full"
HINTS = {
    GPU_MEMORY: "Lower the batch size for each GPU, recompute activations, or shard the model over more GPUs",
    HOST_MEMORY: "Raise `memory_per_node`, or use fewer data loader workers",
    SHARED_MEMORY: "Use fewer data loader workers, or make /dev/shm larger, on Kubernetes with `kubernetes.shm`",
    LOSS_NOT_FINITE: "Lower the learning rate, clip the gradients, prefer bf16 to fp16, or look for a bad batch",
    DISK_FULL: "Free some space, or keep fewer checkpoints",
    STALL: "If the run was only slow, as in a long evaluation, raise `stall_timeout`",
    PEER: "The cause is likely with another rank or in the network, so read the other nodes' logs",
    GAVE_UP: "Fix the cause, or use `trainstack retry` to try again",
}
"""What the user can do about each cause."""
REPEATS, FAILING_HOST = "trainstack.repeats", "trainstack.failing_host"
"""These travel with a live try's metrics: how many tries before it failed alike, and the host that keeps failing."""
REPEATS_FORMAT = 1
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
MOST_EARLIER = 50
ADDED_LATER = ("cause", "earlier", "culprit", "timeline", "job", "lines_before")
"""The keys of a record that the first release lacked."""
_OF_A_TRY = (
    *("started", "ended", "state", "restart", "host", "failed_at", "error"),
    *("cause", "rank", "culprit", "timeline", "job"),
)


@dataclasses.dataclass(frozen=True)
class Record:
    """One node's latest try. Times are epoch seconds; `state` is running, completed, failed or stopped."""

    run: str
    fingerprint: str
    node: int
    nodes: int
    host: str
    restart: int
    state: str
    started: float
    ended: float | None = None
    exit_code: int | None = None
    rank: int | None = None
    failed_at: float | None = None
    error: str | None = None
    last_lines: tuple[str, ...] = ()
    metrics_offset: int = 0
    format: int = FORMAT
    cause: str | None = None
    """Why the try failed, for programs: one of the causes above, or None. `error` is for people."""
    earlier: tuple[Mapping[str, Any], ...] = ()
    """This node's earlier tries, in every job of the run, oldest first. Older records lack it."""
    culprit: str | None = None
    """One sentence on which rank's stack differed from the others' as the try ended. Older records lack it."""
    timeline: Mapping[str, float] | None = None
    """When this node saw the try get going and make progress. See `watch.Timeline`. Older records lack it."""
    job: str | None = None
    """Tells one submission from the next where `restart` does not, which is on Volcengine and the local target."""
    lines_before: tuple[str, ...] = ()
    """The `last_lines` of the try before. They are stored only while this one runs, in case it is given up."""

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Record:
        """Reads a stored record. Unknown keys, which a newer launcher may have written, are ignored."""
        known = {field.name: stored[field.name] for field in dataclasses.fields(cls) if field.name in stored}
        for key in ("last_lines", "earlier", "lines_before"):
            known[key] = tuple(known.get(key) or ())
        return cls(**known)

    def tries(self) -> list[Mapping[str, Any]]:
        """The earlier tries and this one, each with its times and its end."""
        own = {key: value for key in _OF_A_TRY if (value := getattr(self, key)) is not None}
        return [*self.earlier, own | ({"error": self.error[:300]} if self.error else {})]

    def after(self, previous: Record | None) -> Record:
        """This record, with the tries of the one whose place it takes."""
        if previous is None:
            return self
        earlier = tuple(previous.tries()[-MOST_EARLIER:])
        return dataclasses.replace(self, earlier=earlier, lines_before=previous.last_lines)

    def dump(self) -> dict[str, Any]:
        """The record as it is stored. The keys that the first release lacked are left out if they are empty."""
        stored = dataclasses.asdict(self if self.state == "running" else dataclasses.replace(self, lines_before=()))
        return {key: value for key, value in stored.items() if value or key not in ADDED_LATER}


def log_path(output: str, node: int) -> Path:
    return Path(output, "logs", f"node-{node}.log")


def metrics_path(output: str) -> Path:
    return Path(output, "metrics.jsonl")


def collected_path(output: str, fingerprint: str, node: int) -> Path:
    """The metrics that a node's launcher has found in its workers' log and files."""
    return Path(output, "records", fingerprint, f"metrics-{node}.jsonl")


def summary_path(output: str, fingerprint: str, node: int | None) -> Path:
    """The summary of what a node has collected, or with None that of the run's own metrics file."""
    return Path(output, "records", fingerprint, "summary.json" if node is None else f"summary-{node}.json")


def record_path(output: str, fingerprint: str, node: int) -> Path:
    return Path(output, "records", fingerprint, f"node-{node}.json")


def repeats_path(output: str, fingerprint: str) -> Path:
    """What node 0 made of the earlier tries as the latest one began."""
    return Path(output, "records", fingerprint, "repeats.json")


def continued_path(output: str, fingerprint: str) -> Path:
    """It is there once the copy of `continue_from` is whole. The source's folder is then no longer needed."""
    return Path(output, "records", fingerprint, "continued.json")


def replace_file(path: Path, text: str, sync: bool = False) -> None:
    """Writes the text and a line break, so that a reader sees the old file or the new one and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text + "\n")
            file.flush()
            if sync:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_record(output: str, record: Record) -> None:
    path = record_path(output, record.fingerprint, record.node)
    try:
        replace_file(path, json.dumps(record.dump(), indent=2), sync=True)
    except OSError as error:
        if error.errno not in NO_SPACE or not _overwrite(path, record):
            raise


def _overwrite(path: Path, record: Record) -> bool:
    """Writes a record into the blocks that the old one has, which works on most full disks. False if it did not."""
    with contextlib.suppress(OSError), path.open("r+b", buffering=0) as file:
        old = os.fstat(file.fileno())
        room, stored = max(old.st_size, old.st_blocks * 512), {**record.dump(), "lines_before": ()}
        for key in ("last_lines", "earlier"):
            while stored.get(key) and len(json.dumps(stored)) > room:
                stored[key] = stored[key][1:]
        if len(data := json.dumps(stored).encode().ljust(old.st_size)) <= room and file.write(data) == len(data):
            os.fsync(file.fileno())
            return True
    return False


def read_record(output: str, fingerprint: str, node: int) -> Record | None:
    return _read(record_path(output, fingerprint, node))


def read_records(output: str, fingerprint: str) -> list[Record]:
    """The records that exist, by node. A file that is not a record counts as absent."""
    found = map(_read, Path(output, "records", fingerprint).glob("node-*.json"))
    return sorted((record for record in found if record), key=lambda record: record.node)


def runs_in(parents: Sequence[str], known: Collection[str]) -> list[tuple[str, Record]]:
    """The output folders in these folders, other than the `known` ones, each with its first node's record."""
    found = []
    for folder in sorted({str(path) for parent in parents for path in Path(parent).glob("*")}.difference(known)):
        with contextlib.suppress(OSError):
            # A folder's name ends with the start of its run's fingerprint. It may hold a copy of another's records.
            own = Path(folder, "records").glob(f"{glob.escape(folder[-12:])}*/node-0.json")
            found += [(folder, record) for record in map(_read, own) if record]
    return found


def is_completed(records: Sequence[Record]) -> bool:
    completed = {record.node for record in records if record.state == "completed"}
    return bool(records) and completed >= set(range(max(record.nodes for record in records)))


def failed_first(nodes: Mapping[int, Mapping[str, Any]]) -> int | None:
    """The node whose failure is the likely cause of the others, or None if none has failed.

    `nodes` has each node's part in one try, as `Record.tries` gives it. Times only break ties, since clocks differ and
    a rank may exit later than the peers whose connections it has broken.
    """

    def order(node: int) -> tuple[bool, float]:
        each = nodes[node]
        return each.get("cause") == PEER, each.get("failed_at") or each.get("ended") or math.inf

    return min((node for node in sorted(nodes) if nodes[node]["state"] == "failed"), key=order, default=None)


def first_failure(records: Sequence[Record]) -> Record | None:
    """The record of the node that failed first in the latest try."""
    if not records:
        return None
    # Go by start time, not the highest restart: a resumed run counts from 0 again, beside older nodes' records.
    restart = max(records, key=lambda record: (record.started, record.restart)).restart
    latest = {record.node: record for record in records if record.restart == restart}
    node = failed_first({node: vars(record) for node, record in latest.items()})
    return None if node is None else latest[node]


def with_hint(error: str, cause: str | None) -> str:
    return f"{error.rstrip('.')}. {HINTS[cause]}" if cause in HINTS else error


def describe_failure(record: Record, remarks: Sequence[str] = ()) -> str:
    """A headline with the error, its hint and these further sentences, and below it the worker's last lines."""
    error = with_hint(record.error or record.state, record.cause)
    headline = ". ".join([f"node {record.node} ({record.host}): {error}", *remarks])
    return "\n".join([headline, *(f"    {line}" for line in record.last_lines)])


def _read(path: Path) -> Record | None:
    try:
        return Record.load(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError):
        return None


def successors(output: str, own: Record) -> list[Record]:
    """Node 0's records of other fingerprints that used the folder later."""
    found = map(_read, Path(output, "records").glob("*/node-0.json"))
    return [other for other in found if other and other.fingerprint != own.fingerprint and other.started > own.started]
