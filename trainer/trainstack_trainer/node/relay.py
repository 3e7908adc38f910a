"""Passes results to clients that cannot read the output folder.

The latest metrics are copied to the node's stdout. A short copy of the final record goes to the termination log, which
Kubernetes shows in the pod's status.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import metric_lines, records, stored_metrics
from .giving_up import recent_tries
from .log import Log
from .manifest import Manifest
from .records import Record
from .redaction import Redactor
from .summaries import Summaries

MARK = "[trainstack] metrics "
_COLLECTOR = "trainstack.collector"
"""Among relayed metrics, the node that collected them. Those from the run's own file lack it."""
_OF_THE_TRY = (metric_lines.QUIET, records.REPEATS, records.FAILING_HOST)
"""These are node 0's to give, whichever node has the metrics."""
_EVERY_SECONDS = 3
_LIMIT_BYTES = 4000
_METRICS_BYTES = 1500
_TEXT_BYTES = 500
_SHARE_BYTES = 1200
"""The last lines are cut to this before an earlier try is dropped, and the tries before any further line is."""
_REPEAT_AFTER_BYTES = 4096
"""A client reads only the last lines of a pod's log, so the metrics are printed again after this much other output."""


class Relay:
    """Prints the latest metrics to stdout every few seconds, if they have changed.

    Node 0 prints those of any node whose files it can see. Another node prints only what it has collected itself.
    """

    def __init__(self, manifest: Manifest, node: int, summaries: Summaries, log: Log) -> None:
        self._manifest, self._node, self._summaries, self._log = manifest, node, summaries, log
        self._sent: dict[str, Any] = {}
        self._sent_at_bytes = 0
        self._next = 0.0

    def tick(self) -> None:
        if time.monotonic() < self._next or (self._node and not self._summaries.has_collected):
            return
        self._next = time.monotonic() + _EVERY_SECONDS
        with contextlib.suppress(OSError):
            metrics = metrics_to_relay(self._manifest)
            logged = self._logged_bytes()
            is_due = metrics != self._sent or abs(logged - self._sent_at_bytes) > _REPEAT_AFTER_BYTES
            if (metrics or self._sent) and is_due and self._node in (0, metrics.get(_COLLECTOR)):
                self._sent, self._sent_at_bytes = metrics, logged
                self._log.copy_to_stdout(f"{MARK}{json.dumps(shown_metrics(metrics, self._log.redactor))}\n".encode())

    def _logged_bytes(self) -> int:
        try:
            return records.log_path(self._manifest.output, self._node).stat().st_size
        except OSError:
            return 0


def metrics_to_relay(manifest: Manifest) -> dict[str, Any]:
    collector, metrics = stored_metrics.find_metrics(manifest.output, manifest.fingerprint)
    return metrics if collector is None else {**metrics, _COLLECTOR: collector}


def choose_relayed(nodes: int, relayed_by: Callable[[int], Mapping[str, Any]]) -> dict[str, Any]:
    """A run's metrics, chosen as in `stored_metrics`. The last node is asked only if node 0 leaves it open."""
    first = relayed_by(0)
    markers = {name: value for name, value in first.items() if name in _OF_THE_TRY}
    chosen: Mapping[str, Any] = {name: value for name, value in first.items() if name not in markers}
    is_settled = bool(chosen) and (_COLLECTOR not in chosen or (chosen[_COLLECTOR] == 0 and "loss" in chosen))
    if nodes > 1 and not is_settled:
        last = relayed_by(nodes - 1)
        if last and ("loss" in last or not chosen or chosen[_COLLECTOR] == last.get(_COLLECTOR)):
            chosen = last
    return {name: value for name, value in chosen.items() if name != _COLLECTOR} | markers


def relayed(log_text: str) -> dict[str, Any]:
    """The last metrics in a piece of a node's stdout."""
    for line in reversed(log_text.split("\n")):
        with contextlib.suppress(ValueError):
            if line.startswith(MARK) and isinstance(metrics := json.loads(line[len(MARK) :]), dict):
                return metrics
    return {}


def failures_of_others(manifest: Manifest, record: Record) -> list[Mapping[str, Any]]:
    """For each recent try that failed first on another node, that node's part in it, with the key `node`.

    A job that fails has its running pods deleted, so the record of the pod that failed may be the only one left.
    """
    if record.state != "failed" or not record.earlier:
        return []
    from .repeats import by_try

    firsts = ((nodes, records.failed_first(nodes)) for nodes in by_try(recent_tries(manifest)))
    return [{**nodes[node], "node": node} for nodes, node in firsts if node is not None and node != record.node]


def termination_message(
    record: Record, metrics: Mapping[str, Any], redactor: Redactor, others: Sequence[Mapping[str, Any]] = ()
) -> str:
    """The record and the metrics as compact JSON within the size limit.

    The last lines, the earlier tries and the `failures_of_others` share the room that is left, and each loses its
    oldest first.
    """
    message = _with_short_times(record.dump())
    for key in message.keys() & {"run", "host", "error", "culprit"}:
        message[key] = message[key] and _shorten(message[key])
    message["metrics"] = shown_metrics(metrics, redactor)
    earlier = list(map(_with_short_times, record.earlier))
    lines = [_shorten(line) for line in record.last_lines]
    message |= {"last_lines": lines, **({"earlier": earlier} if earlier else {})}
    if others := list(map(_with_short_times, others)):
        message["others"] = others
    for kept_bytes, items in itertools.product((_SHARE_BYTES, 0), (lines, earlier, message.get("others", []))):
        while items and len(_compact(items)) > kept_bytes and len(_compact(message)) > _LIMIT_BYTES:
            del items[0]
    if len(_compact(message)) > _LIMIT_BYTES:  # The kubelet would cut it, and then none of it could be read.
        message.pop("culprit", None)
    return _compact(message)


def _with_short_times(stored: Mapping[str, Any]) -> dict[str, Any]:
    timeline = {key: round(value, 2) for key, value in (stored.get("timeline") or {}).items()}
    return {**stored, **({"timeline": timeline} if timeline else {})}


def shown_metrics(metrics: Mapping[str, Any], redactor: Redactor) -> dict[str, Any]:
    """The metrics with secrets redacted, and without those that would exceed the size limit."""
    collector = {_COLLECTOR: metrics[_COLLECTOR]} if _COLLECTOR in metrics else {}
    return {**metric_lines.bounded(redactor.value(metrics), _METRICS_BYTES), **collector}


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _shorten(text: str) -> str:
    text = text[:_TEXT_BYTES]
    while len(_compact(text)) > _TEXT_BYTES:
        text = text[:-10]
    return text
