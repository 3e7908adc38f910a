"""The short copy of a node's final record that Kubernetes shows in the pod's status."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from .records import Record
from .redaction import Redactor

_LIMIT_BYTES = 4000
_METRICS_BYTES = 1500
_TEXT_BYTES = 500


def termination_message(record: Record, metrics: Mapping[str, Any], redactor: Redactor) -> str:
    """Compact JSON within the limit. The oldest of the last lines give way first."""
    message = dataclasses.asdict(record)
    for key in ("run", "host", "error"):
        message[key] = message[key] and _shorten(message[key])
    message["metrics"] = shown_metrics(metrics, redactor)
    lines = message["last_lines"] = [_shorten(line) for line in record.last_lines]
    while lines and len(_compact(message)) > _LIMIT_BYTES:
        del lines[0]
    return _compact(message)


def shown_metrics(metrics: Mapping[str, Any], redactor: Redactor) -> dict[str, Any]:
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
