"""What a run has done so far, read from its folder or its log: its loss at each step, and how long its tries took."""

import ast
import calendar
import contextlib
import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from trainstack.common.errors import TrainstackError
from trainstack.runs.model import Handle
from trainstack.runs.scheduler import Scheduler
from trainstack_trainer.node import records
from trainstack_trainer.node.log import PREFIX
from trainstack_trainer.node.relay import MARK

Point = tuple[float, float | None]
"""A step and its loss, which is None if it was not a finite number."""

_OWN = PREFIX.encode()
_STARTED = re.compile(r"run (['\"].*['\"]), node 0 of \d+, restart \d+: .*, (\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) UTC$")
_ENDED = re.compile(r"node 0 (?:completed|failed|stopped) after (\d+\.\d) s")


class Source(Enum):
    FOLDER = "folder"
    RELAY = "relay"
    NONE = "none"


@dataclass
class Try:
    started: float
    seconds: float | None = None
    """None while it runs, and for good if its launcher was killed."""


@dataclass
class History:
    source: Source = Source.NONE
    losses: list[Point] = field(default_factory=list)
    tries: list[Try] = field(default_factory=list)
    trouble: str = ""
    """Why a part could not be read."""

    def add(self, metrics: Mapping[str, Any]) -> None:
        """Adds a line of metrics. Steps that a resumed run repeats replace those that it lost."""
        if "loss" not in metrics:
            return
        step = number(metrics.get("step"))
        if step is None:
            step = self.losses[-1][0] + 1 if self.losses else 1
        while self.losses and self.losses[-1][0] >= step:
            self.losses.pop()
        self.losses.append((step, number(metrics["loss"])))


def number(value: Any) -> float | None:
    """A metric's value, if it is a finite number. A run may report anything."""
    with contextlib.suppress(OverflowError):
        if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
            return float(value)
    return None


def read_history(scheduler: Scheduler[Any], handle: Handle) -> History:
    history = History()
    try:
        if record := _record(scheduler, handle):
            history.source = Source.FOLDER
            for line in _lines(_file(scheduler, handle, records.metrics_path(handle.output), record.metrics_offset)):
                history.add(_object(line))
            _read_log(history, _file(scheduler, handle, records.log_path(handle.output, 0)), handle.run)
            # The log may have lost lines, or be gone. The record has the latest try.
            if history.tries and abs(history.tries[-1].started - record.started) < 1:
                history.tries.pop()
            history.tries.append(Try(record.started, record.ended and record.ended - record.started))
        else:
            _read_log(history, scheduler.relayed_log(handle), handle.run)
    except (TrainstackError, OSError) as error:
        history.trouble = str(error)
    if history.source is Source.NONE and (history.tries or history.losses):
        history.source = Source.RELAY
    return history


def try_started(scheduler: Scheduler[Any], handle: Handle) -> float | None:
    """When the try that is running began, if that can be found out."""
    with contextlib.suppress(TrainstackError, OSError):
        if record := _record(scheduler, handle):
            return None if record.ended else record.started
        tries = read_history(scheduler, handle).tries
        return tries[-1].started if tries and tries[-1].seconds is None else None
    return None


def _record(scheduler: Scheduler[Any], handle: Handle) -> records.Record | None:
    with contextlib.suppress(OSError, TypeError):
        stored = _object(
            scheduler.read_file(handle, records.record_path(handle.output, handle.fingerprint, 0), 0) or b""
        )
        return records.Record.load(stored)
    return None


def _read_log(history: History, chunks: Iterable[bytes], run: str) -> None:
    current = None
    for line in (each.decode(errors="replace") for each in _lines(chunks) if each.startswith(_OWN)):
        if line.startswith(MARK) and history.source is not Source.FOLDER:
            history.add(_object(line.removeprefix(MARK)))
        elif started := _STARTED.match(line, len(_OWN)):
            current = None
            with contextlib.suppress(ValueError, SyntaxError):
                if ast.literal_eval(started[1]) == run:  # Runs may share a folder.
                    current = Try(calendar.timegm(time.strptime(started[2], "%Y-%m-%d %H:%M:%S")))
                    history.tries.append(current)
        elif current and (ended := _ENDED.match(line, len(_OWN))):
            current.seconds = float(ended[1])


def _file(scheduler: Scheduler[Any], handle: Handle, path: Path, start: int = 0) -> Iterator[bytes]:
    while chunk := scheduler.read_file(handle, path, start):
        start += len(chunk)
        yield chunk


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from whole
    yield rest


def _object(text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
