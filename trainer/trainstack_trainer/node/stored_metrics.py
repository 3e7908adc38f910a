"""Reads a run's latest metrics from its output folder: a launcher's summary, and the lines written since."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from . import metric_lines, records

SUMMARY_FORMAT = 1
_CHECKED_BYTES = 256
_MOST_COLLECTORS = 8


@dataclasses.dataclass
class Summary:
    """The latest values in a file of metrics, without secrets and of bounded size. A launcher keeps it up to date."""

    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    start: int = 0
    position: int = 0
    """It covers the file's bytes from `start` to here."""
    checksum: int | None = None
    """Of the last bytes before `position`."""
    tries: list[int] = dataclasses.field(default_factory=list)
    """The offsets at which the latest tries began."""
    has_secrets: bool = False
    has_secret_numbers: bool = False
    """Whether the file's texts and names, and whether even its numbers, could be secrets."""
    steps: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The fields of `starting_over.Steps`."""
    started_over_after: float | None = None
    format: int = SUMMARY_FORMAT

    @classmethod
    def parse(cls, text: bytes) -> Summary | None:
        """None for what is not a summary in our format. Unknown keys are ignored."""
        try:
            stored = json.loads(text)
            known = {field.name: stored[field.name] for field in dataclasses.fields(cls) if field.name in stored}
            return cls(**known) if stored["format"] == SUMMARY_FORMAT else None
        except (ValueError, TypeError, KeyError):
            return None

    def matches(self, file: IO[bytes]) -> bool:
        """False if a script has emptied or replaced the file since."""
        is_long_enough = file.seek(0, os.SEEK_END) >= self.position
        return is_long_enough and self.checksum in (None, checksum_before(file, self.position))


def write_summary(path: Path, summary: Summary) -> None:
    """The first one is synced. Later ones come often, and the launcher's loop must not wait for the disk."""
    records.replace_file(path, json.dumps(vars(summary)), sync=summary.has_secrets and not path.exists())


def read_summary(path: Path) -> Summary | None:
    try:
        return Summary.parse(path.read_bytes())
    except OSError:
        return None


def latest_metrics(output: str, fingerprint: str) -> dict[str, Any]:
    """The last value of each metric of this fingerprint."""
    return find_metrics(output, fingerprint)[1]


def find_metrics(output: str, fingerprint: str) -> tuple[int | None, dict[str, Any]]:
    """The node that collected the latest metrics, or None if they are from the run's own file, and those metrics.

    The markers of a live try come with them.
    """
    node, metrics = _preferred_metrics(output, fingerprint)
    return node, {**metrics, **_live_markers(output, fingerprint)}


def _preferred_metrics(output: str, fingerprint: str) -> tuple[int | None, dict[str, Any]]:
    """The run's own file wins. After it comes the first node that has a loss, and then the first that has anything.

    Some trainers print only their settings on node 0.
    """
    if own := _own_metrics(output, fingerprint):
        return None, own
    found: tuple[int | None, dict[str, Any]] = None, {}
    for node in _collectors(output, fingerprint):
        summary = read_summary(records.summary_path(output, fingerprint, node)) or Summary()
        metrics = without_markers(_brought_up_to_date(summary, records.collected_path(output, fingerprint, node)))
        if "loss" in metrics:
            return node, metrics
        if metrics and not found[1]:
            found = node, metrics
    return found


def _live_markers(output: str, fingerprint: str) -> dict[str, Any]:
    """What node 0 knows of a try that is running: for how long it has been quiet, and how those before it failed."""
    record = records.read_record(output, fingerprint, 0)
    if record is None or record.state != "running":
        return {}
    markers = {metric_lines.QUIET: (record.timeline or {}).get("quiet_seconds")}
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads(records.repeats_path(output, fingerprint).read_bytes())
        if (stored["format"], stored["started"]) == (records.REPEATS_FORMAT, record.started):
            markers.update({name: stored[name] for name in (records.REPEATS, records.FAILING_HOST)})
    return {name: value for name, value in markers.items() if value}


def in_order_of_preference(nodes: Sequence[int]) -> list[int]:
    """Node 0, and then the others from the last one down, since a pipeline prints its loss on the last."""
    return sorted(nodes, key=lambda node: (node != 0, -node))


def without_markers(collected: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in collected.items() if not name.startswith("_")}


def open_metrics(path: Path) -> IO[bytes]:
    """Opens a file of metrics without waiting, even if a script has put a pipe in its place."""
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def checksum_before(file: IO[bytes], position: int) -> int:
    start = file.seek(max(0, position - _CHECKED_BYTES))
    return zlib.crc32(file.read(position - start))


def metrics_offset(output: str, fingerprint: str) -> int:
    """The offset in the metrics file at which this fingerprint's lines begin, for a try that starts now.

    The lines of earlier tries are included, unless another run has used the folder since.
    """
    own = records.read_record(output, fingerprint, 0)
    size = _metrics_size(output)
    return size if own is None or records.successors(output, own) else min(own.metrics_offset, size)


def _metrics_size(output: str) -> int:
    try:
        return records.metrics_path(output).stat().st_size
    except OSError:
        return 0


def _own_metrics(output: str, fingerprint: str) -> dict[str, Any]:
    """A launcher of the first release keeps no summary, so there the end of the file is all that is read."""
    record = records.read_record(output, fingerprint, 0)
    summary = read_summary(path := records.summary_path(output, fingerprint, None))
    if record is None:
        return _brought_up_to_date(summary, None) if summary else {}
    if summary is None or summary.start != record.metrics_offset:
        # A crash of the node can leave an empty summary.
        has_secrets = summary.has_secrets if summary else path.exists()
        summary = Summary(position=record.metrics_offset, has_secrets=has_secrets)
    end = min((other.metrics_offset for other in records.successors(output, record)), default=None)
    return _brought_up_to_date(summary, records.metrics_path(output), end)


def _collectors(output: str, fingerprint: str) -> list[int]:
    names = (path.stem.partition("-")[2] for path in Path(output, "records", fingerprint).glob("metrics-*.jsonl"))
    return in_order_of_preference([int(name) for name in names if name.isdecimal()])[:_MOST_COLLECTORS]


def _brought_up_to_date(summary: Summary, path: Path | None, end: int | None = None) -> dict[str, Any]:
    """A summary's metrics, with what the file has gained since, as far as that cannot hold a secret."""
    newer: dict[str, Any] = {}
    if path and not summary.has_secret_numbers:
        with contextlib.suppress(OSError), open_metrics(path) as file:
            size = file.seek(0, os.SEEK_END)
            if summary.matches(file):
                newer = metric_lines.latest(file, summary.position, size if end is None else min(size, end))
            elif end is None:  # Otherwise it may be a later run that has replaced the file.
                newer = metric_lines.latest(file, 0, size)
    if summary.has_secrets:
        known = {*summary.metrics, "step", "steps", "loss"}
        newer = {name: value for name, value in newer.items() if name in known and isinstance(value, (int, float))}
    metrics = metric_lines.bounded({**summary.metrics, **newer}) if newer else dict(summary.metrics)
    if summary.started_over_after is not None:
        metrics[metric_lines.STARTED_OVER] = summary.started_over_after
    return metrics
