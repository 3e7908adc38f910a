"""What a run leaves in its output folder, as the launcher writes it and clients read it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

FORMAT = 1
TIME_LIMIT = "time_limit"
"""The `cause` of a try that the launcher stopped at the run's time limit."""
_METRICS_TAIL_BYTES = 256 * 1024
_KEY = re.compile(rb'("[^"\n]*")\s*:')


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
    """Why the try failed, for programs: `TIME_LIMIT` or None. `error` is for people. Older records lack it."""

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Record:
        """Reads a stored record. Unknown keys, which a newer launcher may have written, are ignored."""
        known = {field.name: stored[field.name] for field in dataclasses.fields(cls) if field.name in stored}
        known["last_lines"] = tuple(known.get("last_lines") or ())
        return cls(**known)

    def dump(self) -> dict[str, Any]:
        """The record as it is stored. `cause` is left out unless there is one."""
        stored = dataclasses.asdict(self)
        if self.cause is None:
            del stored["cause"]
        return stored


def log_path(output: str, node: int) -> Path:
    return Path(output, "logs", f"node-{node}.log")


def metrics_path(output: str) -> Path:
    return Path(output, "metrics.jsonl")


def collected_path(output: str, fingerprint: str, node: int) -> Path:
    """The metrics that a node's launcher has found in its workers' log and files."""
    return Path(output, "records", fingerprint, f"metrics-{node}.jsonl")


def record_path(output: str, fingerprint: str, node: int) -> Path:
    return Path(output, "records", fingerprint, f"node-{node}.json")


def write_record(output: str, record: Record) -> None:
    """Replace the node's record, so that a reader sees the old one or the new one and never a part."""
    path = record_path(output, record.fingerprint, record.node)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        with draft.open("w", encoding="ascii") as file:
            file.write(json.dumps(record.dump(), indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def read_records(output: str, fingerprint: str) -> list[Record]:
    """The records that exist, by node. A file that is not a record counts as absent."""
    found = map(_read, Path(output, "records", fingerprint).glob("node-*.json"))
    return sorted((record for record in found if record), key=lambda record: record.node)


def is_completed(records: Sequence[Record]) -> bool:
    completed = {record.node for record in records if record.state == "completed"}
    return bool(records) and completed >= set(range(max(record.nodes for record in records)))


def first_failure(records: Sequence[Record]) -> Record | None:
    """The latest try's earliest failure, which is the likely cause of its others."""
    if not records:
        return None
    # Go by start time, not the highest restart: a resumed run counts from 0 again, beside older nodes' records.
    restart = max(records, key=lambda record: (record.started, record.restart)).restart
    failed = [record for record in records if record.state == "failed" and record.restart == restart]
    return min(failed, key=lambda record: math.inf if record.failed_at is None else record.failed_at, default=None)


def describe_failure(record: Record) -> str:
    headline = f"node {record.node} ({record.host}): {record.error or record.state}"
    return "\n".join([headline, *(f"    {line}" for line in record.last_lines)])


def latest_metrics(output: str, fingerprint: str) -> dict[str, Any]:
    """The last value of each metric near the end of this fingerprint's part of the metrics file."""
    own = _read(record_path(output, fingerprint, 0))
    if own is None:
        return {}
    size = _metrics_size(output)
    start = own.metrics_offset if own.metrics_offset <= size else 0
    end = min([size, *(record.metrics_offset for record in _successors(output, own))])
    tail = _tail(metrics_path(output), start, end)
    # Mostly the last few lines have every key, and the thousands before them need not be parsed.
    missing, newest_first = set(_KEY.findall(tail)), []
    for line in reversed(tail.splitlines()):
        newest_first.append(_parse_metrics(line))
        missing -= {json.dumps(key).encode() for key in newest_first[-1]}
        if not missing and newest_first[-1]:
            break
    return {key: value for line in reversed(newest_first) for key, value in line.items()}


def metrics_offset(output: str, fingerprint: str) -> int:
    """The offset in the metrics file at which this fingerprint's lines begin, for a try that starts now.

    The lines of earlier tries are included, unless another run has used the folder since.
    """
    own = _read(record_path(output, fingerprint, 0))
    size = _metrics_size(output)
    return size if own is None or _successors(output, own) else min(own.metrics_offset, size)


def _read(path: Path) -> Record | None:
    try:
        return Record.load(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError):
        return None


def _successors(output: str, own: Record) -> list[Record]:
    """Node 0's records of other fingerprints that used the folder later."""
    found = map(_read, Path(output, "records").glob("*/node-0.json"))
    return [other for other in found if other and other.fingerprint != own.fingerprint and other.started > own.started]


def _metrics_size(output: str) -> int:
    try:
        return metrics_path(output).stat().st_size
    except OSError:
        return 0


def _tail(path: Path, start: int, end: int) -> bytes:
    start = max(start, end - _METRICS_TAIL_BYTES)
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(max(0, end - start))
    except OSError:
        return b""


def _parse_metrics(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(line, parse_float=_finite_or_text, parse_constant=_finite_or_text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _finite_or_text(text: str) -> float | str:
    # JSON and Pulumi's state have no NaN, yet a loss that has diverged is worth showing.
    number = float(text)
    return number if math.isfinite(number) else str(number)
