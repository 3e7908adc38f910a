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
from trainstack_trainer.node import metric_lines, records, stored_metrics
from trainstack_trainer.node.log import PREFIX
from trainstack_trainer.node.metric_lines import TRAINING_LOSSES, first_name, number
from trainstack_trainer.node.relay import MARK

Point = tuple[float, float | None]
"""A step and its loss, which is None if it was not a finite number."""

_MOST_NODES_TRIED = 8
_OWN = PREFIX.encode()
_STARTED = re.compile(r"run (['\"].*['\"]), node \d+ of \d+, restart \d+: .*, (\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) UTC$")
_ENDED = re.compile(r"node \d+ (completed|failed|stopped) after (\d+\.\d) s(?:: (.*))?")


class Source(Enum):
    FOLDER = "folder"
    RELAY = "relay"
    NONE = "none"


@dataclass
class LoggedTry:
    """What node 0's log or record says of a try. `tries.Try` has what all the nodes say."""

    started: float
    seconds: float | None = None
    """None while it runs, and for good if its launcher was killed."""
    state: str = field(default="running", compare=False)
    error: str = field(default="", compare=False)


class LossCurve:
    """A run's loss by step, built from its lines of metrics.

    Steps that a later try repeats replace those that were lost. Steps that start again in each epoch are counted on.
    """

    def __init__(self, is_sampled: bool = False) -> None:
        self.points: list[Point] = []
        self._is_sampled = is_sampled
        """Whether lines are missing, so that the first step of an epoch is not likely to be seen."""
        self._passes: list[tuple[float | None, float]] = [(None, 0)]
        """For each time that the steps have started: the epoch, and what is added to them."""
        self._first = self._step = 0.0
        self._epoch: float | None = None
        self._may_be_new_try = False

    def begin_try(self) -> None:
        self._may_be_new_try = True

    def add(self, metrics: Mapping[str, Any]) -> None:
        if (name := first_name(metrics, TRAINING_LOSSES)) is None:
            return
        step, epoch = number(metrics.get("step")), number(metrics.get("epoch"))
        if step is None:
            step = self._step + 1
        if not self.points:
            self._first = step
        elif step < self._step and self._is_next_epoch(step, epoch):
            self._passes.append((epoch, self.points[-1][0] + max(0, 1 - step)))
        elif epoch is not None:
            while (began := self._passes[-1][0]) is not None and began > epoch:
                self._passes.pop()
        self._step, self._epoch, self._may_be_new_try = step, epoch, False
        place = self._passes[-1][1] + step
        while self.points and self.points[-1][0] >= place:
            self.points.pop()
        self.points.append((place, number(metrics[name])))

    def _is_next_epoch(self, step: float, epoch: float | None) -> bool:
        if epoch is not None and self._epoch is not None:
            return epoch > self._epoch
        return not self._may_be_new_try and (self._is_sampled or step <= max(self._first, 1))


@dataclass
class History:
    source: Source = Source.NONE
    losses: list[Point] = field(default_factory=list)
    tries: list[LoggedTry] = field(default_factory=list)
    trouble: str = ""
    """Why a part could not be read."""

    def add(self, metrics: Mapping[str, Any]) -> None:
        """Adds the run's latest loss, if the curve does not reach as far."""
        curve = LossCurve()
        curve.add(metrics)
        if curve.points and not (self.losses and self.losses[-1][0] >= curve.points[0][0]):
            self.losses.extend(curve.points)


def read_history(scheduler: Scheduler[Any], handle: Handle) -> History:
    history = History()
    try:
        if record := _record(scheduler, handle):
            history.source = Source.FOLDER
            _read_log(_file(scheduler, handle, records.log_path(handle.output, 0)), handle.run, history.tries)
            # The log may have lost lines, or be gone. The record has the latest try.
            if history.tries and abs(history.tries[-1].started - record.started) < 1:
                history.tries.pop()
            history.tries.append(LoggedTry(record.started, record.ended and record.ended - record.started))
            was_retried = len(history.tries) > 1 or record.restart > 0
            history.losses = _own_curve(scheduler, handle, record, was_retried) or _collected_curve(scheduler, handle)
        else:
            _read_relayed(history, scheduler, handle)
    except (TrainstackError, OSError) as error:
        history.trouble = str(error)
    if history.source is Source.NONE and (history.tries or history.losses):
        history.source = Source.RELAY
    return history


def logged_tries(scheduler: Scheduler[Any], handle: Handle) -> list[LoggedTry]:
    """The tries in node 0's log, from the output folder or else from the scheduler."""
    tries: list[LoggedTry] = []
    with contextlib.suppress(TrainstackError, OSError):
        _read_log(_file(scheduler, handle, records.log_path(handle.output, 0)), handle.run, tries)
        if not tries:
            _read_log(scheduler.relayed_log(handle), handle.run, tries)
    return tries


def try_started(scheduler: Scheduler[Any], handle: Handle) -> float | None:
    """When the try that is running began, if that can be found out."""
    with contextlib.suppress(TrainstackError, OSError):
        if record := _record(scheduler, handle):
            return None if record.ended else record.started
        tries = read_history(scheduler, handle).tries
        return tries[-1].started if tries and tries[-1].seconds is None else None
    return None


def _record(scheduler: Scheduler[Any], handle: Handle) -> records.Record | None:
    with contextlib.suppress(OSError, TypeError, ValueError):
        stored = scheduler.read_file(handle, records.record_path(handle.output, handle.fingerprint, 0), 0)
        return records.Record.load(json.loads(stored or b"{}"))
    return None


def _own_curve(scheduler: Scheduler[Any], handle: Handle, record: records.Record, was_retried: bool) -> list[Point]:
    """The file does not show where a try begins. The summary does, and without one it may be at any line."""
    stored = scheduler.read_file(handle, records.summary_path(handle.output, handle.fingerprint, None), 0)
    summary = stored_metrics.Summary.parse(stored or b"")
    starts = sorted(summary.tries, reverse=True) if summary else []
    unknown_until = starts[-1] if starts else math.inf if was_retried else 0
    curve, first = LossCurve(), record.metrics_offset
    for offset, line in _lines(_file(scheduler, handle, records.metrics_path(handle.output), first), first):
        while starts and starts[-1] <= offset:
            starts.pop()
            curve.begin_try()
        if offset < unknown_until:
            curve.begin_try()
        curve.add(metric_lines.parse(line))
    return curve.points


def _collected_curve(scheduler: Scheduler[Any], handle: Handle) -> list[Point]:
    for node in stored_metrics.in_order_of_preference(range(handle.nodes))[:_MOST_NODES_TRIED]:
        curve = LossCurve()
        for _, line in _lines(
            _file(scheduler, handle, records.collected_path(handle.output, handle.fingerprint, node))
        ):
            if "_try" in (metrics := metric_lines.parse(line)):
                curve.begin_try()
            curve.add(metrics)
        if curve.points:
            return curve.points
    return []


def _read_relayed(history: History, scheduler: Scheduler[Any], handle: Handle) -> None:
    """The last node has the loss of a pipeline whose nodes share no folder. What is read before an error is kept."""
    curve = LossCurve(is_sampled=True)
    history.losses = curve.points
    try:
        _read_log(scheduler.relayed_log(handle), handle.run, history.tries, curve)
    finally:
        if handle.nodes > 1 and not curve.points:
            _read_log(scheduler.relayed_log(handle, handle.nodes - 1), handle.run, [], curve)


def _read_log(chunks: Iterable[bytes], run: str, tries: list[LoggedTry], curve: LossCurve | None = None) -> None:
    """Adds the run's tries to the list, and the relayed metrics to the curve."""
    current, relayed = None, ""
    for line in (each.decode(errors="replace") for _, each in _lines(chunks) if each.startswith(_OWN)):
        if line.startswith(MARK) and curve:
            if line != relayed:  # The launcher repeats itself in a busy log, and at the start of a try.
                curve.add(metric_lines.parse(line.removeprefix(MARK).encode()))
            relayed = line
        elif started := _STARTED.match(line, len(_OWN)):
            current = None
            if curve:
                curve.begin_try()
            with contextlib.suppress(ValueError, SyntaxError):
                if ast.literal_eval(started[1]) == run:  # Runs may share a folder.
                    current = LoggedTry(calendar.timegm(time.strptime(started[2], "%Y-%m-%d %H:%M:%S")))
                    tries.append(current)
        elif current and (ended := _ENDED.match(line, len(_OWN))):
            current.state, current.seconds, current.error = ended[1], float(ended[2]), ended[3] or ""


def _file(scheduler: Scheduler[Any], handle: Handle, path: Path, start: int = 0) -> Iterator[bytes]:
    while chunk := scheduler.read_file(handle, path, start):
        start += len(chunk)
        yield chunk


def _lines(chunks: Iterable[bytes], offset: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each line with its offset. Of one that is too long to be metrics, only the end is given."""
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        for line in whole:
            yield offset, line
            offset += len(line) + 1
        if len(rest) > metric_lines.LONGEST_LINE_BYTES:
            offset, rest = offset + len(rest), b""
    yield offset, rest
