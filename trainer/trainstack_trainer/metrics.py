"""The run's metrics file: one JSON object a line."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any


def report(**metrics: Any) -> None:
    """Append one line of metrics, as in ``report(step=10, loss=loss)``.

    Every rank may call this; only rank 0 writes. Tensors and NumPy values become plain numbers, and numbers that
    are not finite become ``null``. Outside a run it does nothing, so that a script also works on its own.
    """
    path = _metrics_file()
    if path is None or not _is_first_rank():
        return
    line = json.dumps(_plain(metrics), default=str) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(line.encode())


def _metrics_file() -> Path | None:
    if path := os.environ.get("TRAINSTACK_METRICS"):
        return Path(path)
    if output := os.environ.get("TRAINSTACK_OUTPUT"):
        return Path(output, "metrics.jsonl")
    return None


def _is_first_rank() -> bool:
    # A command that is started once per node has no RANK.
    return int(os.environ.get("RANK") or os.environ.get("TRAINSTACK_NODE_RANK") or 0) == 0


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
