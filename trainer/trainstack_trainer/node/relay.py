"""Copies the latest metrics to stdout, for targets whose clients can read a node's log but not its output folder."""

from __future__ import annotations

import contextlib
import json
import time
from typing import Any

from . import records
from .log import Log
from .manifest import Manifest
from .termination import shown_metrics

MARK = "[trainstack] metrics "
_EVERY_SECONDS = 3


class Relay:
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
