"""Passes results to clients that cannot read the output folder.

The latest metrics are copied to the node's stdout. A short copy of the final record goes to the termination log, which
Kubernetes shows in the pod's status.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Mapping
from typing import Any

from . import records
from .log import Log
from .manifest import Manifest
from .records import Record
from .redaction import Redactor

MARK = "[trainstack] metrics "
_EVERY_SECONDS = 3
_LIMIT_BYTES = 4000
_METRICS_BYTES = 1500
_TEXT_BYTES = 500


class Relay:
    """Prints the latest metrics to stdout every few seconds, if they have changed."""

    def __init__(self, manifest: Manifest, log: Log) -> None:
        self._manifest, self._log = manifest, log
        self._sent: dict[str, Any] = {}
        self._next = 0.0

    def tick(self) -> None:
        if time.monotonic() < self._next:
            return
        self._next = time.monotonic() + _EVERY_SECONDS
        with contextlib.suppress(OSError):
            metrics = records.latest_metrics(self._manifest.output, self._manifest.fingerprint)
            if metrics != self._sent:
                self._sent = metrics
                self._log.copy_to_stdout(f"{MARK}{json.dumps(shown_metrics(metrics, self._log.redactor))}\n".encode())


def relayed(log_text: str) -> dict[str, Any]:
    """The last metrics in a piece of a node's stdout."""
    for line in reversed(log_text.split("\n")):
        with contextlib.suppress(ValueError):
            if line.startswith(MARK) and isinstance(metrics := json.loads(line[len(MARK) :]), dict):
                return metrics
    return {}


def termination_message(record: Record, metrics: Mapping[str, Any], redactor: Redactor) -> str:
    """The record and the metrics as compact JSON within the size limit. The oldest last lines are dropped first."""
    message = record.dump()
    for key in ("run", "host", "error"):
        message[key] = message[key] and _shorten(message[key])
    message["metrics"] = shown_metrics(metrics, redactor)
    lines = message["last_lines"] = [_shorten(line) for line in record.last_lines]
    while lines and len(_compact(message)) > _LIMIT_BYTES:
        del lines[0]
    return _compact(message)


def shown_metrics(metrics: Mapping[str, Any], redactor: Redactor) -> dict[str, Any]:
    """The metrics with secrets redacted, and without those that would exceed the size limit."""
    return _fitting(redactor.value(metrics))


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _shorten(text: str) -> str:
    text = text[:_TEXT_BYTES]
    while len(_compact(text)) > _TEXT_BYTES:
        text = text[:-10]
    return text


def _fitting(metrics: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, value in metrics.items():
        if len(_compact({**kept, name: value})) <= _METRICS_BYTES:
            kept[name] = value
    return kept
