"""How a job is doing, and what its output folder says about that."""

import contextlib
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import Any, Self

from trainstack.common.records import Document
from trainstack.common.table import printable
from trainstack.common.units import format_duration
from trainstack.runs import repeats
from trainstack_trainer.node import records, stored_metrics
from trainstack_trainer.node.metric_lines import (
    QUIET,
    STARTED_OVER,
    TRAINING_LOSSES,
    VALIDATION_LOSSES,
    first_name,
    number,
)

_NOT_FINITE = ("nan", "inf", "-inf")
_LOSSES = (*TRAINING_LOSSES, *VALIDATION_LOSSES)
_COUNTS = ("step", "steps", "total_steps")
_OF_A_LIVE_TRY = (QUIET, *repeats.MARKERS)
MARKERS = (STARTED_OVER, *_OF_A_LIVE_TRY)
"""The launcher reports these among the metrics, but they are not shown as metrics."""


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUSPENDED = "suspended"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"
    UNKNOWN = "unknown"
    """Its job has ended without a result, and the part of the scheduler that knows how does not answer."""

    @property
    def live(self) -> bool:
        return self in (State.QUEUED, State.RUNNING)

    @property
    def unsuccessful(self) -> bool:
        return self in (State.FAILED, State.CANCELLED, State.LOST, State.UNKNOWN)

    @property
    def ending(self) -> str:
        """The end of a sentence that starts with the run, such as "was cancelled"."""
        endings = {
            State.FAILED: "failed",
            State.CANCELLED: "was cancelled",
            State.UNKNOWN: "has ended without a result",
        }
        return endings.get(self, f"is {self}")


_ENDS = (State.COMPLETED, State.FAILED, State.CANCELLED)


class Cause(Enum):
    """Why a job is in its state, where code needs to know. `Status.reason` says it in words, for people only."""

    TIME_LIMIT = auto()
    WORKER_FAILED = auto()
    """A node's record in the output folder explains the failure."""
    STOPPED_BY_UPDATE = auto()
    """We stopped it, in an update that then failed or was killed. A job that is live has yet to obey."""
    LAUNCH_FAILED = auto()
    """The scheduler could not launch it, and holds it for good or has given it up."""
    EVIDENCE_GONE = auto()
    """It has failed, and whatever could have said why has been deleted."""
    STALE_DEPENDENCY = auto()
    """It waits for a job whose run has since been submitted again."""
    DEFERRED = auto()
    """It has no job yet, since there was no room for one."""
    UPSTREAM = auto()
    """It does not start, since a run that it comes after has ended badly."""
    ON_REQUEST = auto()
    """It was cancelled with `trainstack cancel`, or comes after a run that was. That fails no `up`."""


@dataclass(frozen=True)
class Status:
    state: State
    reason: str = ""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    cause: Cause | None = None
    stuck: bool = False
    """It is queued for a reason that waiting is not likely to cure."""
    rewording: tuple[str, str] = field(default=("", ""), compare=False)
    """Some words of the reason, and those that `shown_reason` has in their place. What is stored keeps the former."""

    def __post_init__(self) -> None:
        metrics = _storable(_with_numbers(self.metrics))
        if self.state in (*_ENDS, State.SUSPENDED):  # A killed launcher could not clear these.
            metrics = {name: value for name, value in metrics.items() if name not in _OF_A_LIVE_TRY}
        object.__setattr__(self, "metrics", metrics)

    @property
    def needs_new_job(self) -> bool:
        """Whether the job cannot go on, through no fault of the run. The next `up` submits the run again."""
        return self.cause in (Cause.STOPPED_BY_UPDATE, Cause.LAUNCH_FAILED, Cause.STALE_DEPENDENCY)

    @property
    def warning(self) -> str:
        """What the user should know of the run whatever its state, or nothing."""
        if (step := number(self.metrics.get(STARTED_OVER))) is None:
            return ""
        return f"it began from zero again after step {step:.0f}: set `resume` so that it continues from a checkpoint"

    @property
    def quiet_seconds(self) -> float | None:
        """For how long a running job has made no progress, if that is unusually long for it."""
        return number(self.metrics.get(QUIET)) if self.state is State.RUNNING else None

    @property
    def quiet(self) -> str:
        """The same in words, or nothing."""
        if not (seconds := self.quiet_seconds):
            return ""
        return f"no progress for {format_duration(seconds // 60 * 60 or seconds)}"

    @property
    def flags(self) -> list[str]:
        """What else is amiss with a live run."""
        if not self.state.live:
            return []
        has_diverged = metric_text(self.metrics, first_name(self.metrics, TRAINING_LOSSES) or "loss") == "NaN"
        diverged = [records.with_hint("its loss is not a number", records.LOSS_NOT_FINITE)] if has_diverged else []
        return [*repeats.Flags.of_markers(self.metrics).sentences(), *diverged]

    def or_recorded(self, recorded: "Status | None") -> "Status":
        """An end that was once seen stays true when the scheduler and the folder no longer show it."""
        if recorded is None:
            return self
        forgotten = self.state is State.LOST and recorded.state in (State.COMPLETED, State.FAILED)
        forgotten = forgotten or (self.state is State.UNKNOWN and recorded.state in _ENDS)
        forgotten = forgotten or (
            self.cause is Cause.EVIDENCE_GONE and recorded.state in (State.FAILED, State.CANCELLED)
        )
        without_result = self.state in (State.SUSPENDED, State.COMPLETED) and not self.metrics
        return recorded if forgotten or (without_result and recorded.state is State.COMPLETED) else self

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Self:
        checkpoint = {"checkpoint": stored["checkpoint"]} if stored.get("checkpoint") else {}
        started_over = {STARTED_OVER: stored["started_over_after"]} if "started_over_after" in stored else {}
        return cls(State(stored["state"]), stored["reason"], stored["metrics"] | checkpoint | started_over)

    def dump(self) -> Document:
        """Metrics that are text are left out, since text that a run wrote could hold a secret."""
        metrics = {
            key: value for key, value in self.metrics.items() if _is_numeric(value) and key not in _OF_A_LIVE_TRY
        }
        started_over = {"started_over_after": metrics.pop(STARTED_OVER)} if STARTED_OVER in metrics else {}
        checkpoint = str(self.metrics.get("checkpoint") or "")
        stored = {"state": self.state.value, "reason": self.reason, "metrics": metrics, "checkpoint": checkpoint}
        return stored | started_over

    def summary(self) -> str:
        return ": ".join(filter(None, [self.state, self.detail()]))

    def detail(self) -> str:
        """The run's progress, the first line of the reason for its state, and any warning."""
        return "; ".join(filter(None, [self.progress(), self.remarks()]))

    @property
    def shown_reason(self) -> str:
        return self.reason.replace(*self.rewording, 1)

    def remarks(self) -> str:
        reason = self.shown_reason.partition("\n")[0]
        return "; ".join(filter(None, [self.quiet, reason, self.warning, *self.flags]))

    def progress(self) -> str:
        """One line, such as `step 40/100, loss 2.31`."""
        metrics, parts = self.metrics, []
        if (step := number(metrics.get("step"))) is not None:
            total = reported_total(metrics)
            parts.append(f"step {step:.15g}" + (f"/{total:.15g}" if total else ""))
        names = [name for name in result_names(metrics) if metric_text(metrics, name)]
        others = (name for name, value in metrics.items() if isinstance(value, int | float))
        hidden = (*MARKERS, *_COUNTS) if parts else MARKERS
        names = names or [name for name in others if name not in hidden and metric_text(metrics, name)][:3]
        return ", ".join(parts + [f"{name} {metric_text(metrics, name)}" for name in names])


def reported_total(metrics: Mapping[str, Any]) -> float | None:
    """The total of steps that a run has reported."""
    totals = (number(metrics.get(name)) for name in ("steps", "total_steps"))
    return next((total for total in totals if total and total > 0), None)


def result_names(metrics: Mapping[str, Any]) -> list[str]:
    """The names of a run's training loss, validation loss and accuracy, as far as it has them."""
    return [
        name for names in (TRAINING_LOSSES, VALIDATION_LOSSES, ("accuracy",)) if (name := first_name(metrics, names))
    ]


def metric_text(metrics: Mapping[str, Any], name: str) -> str:
    """A metric's value for display. Text that is no number is never shown, because it could hold a secret."""
    value = metrics.get(name, "")
    if (finite := number(value)) is not None:
        return f"{finite:.4g}"
    alone = value[0] if isinstance(value, list) and len(value) == 1 else value
    return "NaN" if alone is None or alone in _NOT_FINITE else ""


def _is_numeric(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_numeric, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) or value in _NOT_FINITE


def _with_numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A shell script may quote a step or a loss, and `report` writes null for a loss that is not finite."""
    changed: dict[str, float | str] = {}
    for name in metrics.keys() & {*_LOSSES, *_COUNTS}:
        if metrics[name] is None and name in _LOSSES:
            changed[name] = "nan"
        elif isinstance(metrics[name], str):
            with contextlib.suppress(ValueError):
                value = float(metrics[name])
                changed[name] = value if math.isfinite(value) else str(value)
    return {**metrics, **changed}


def _storable(value: Any) -> Any:
    """The value as Pulumi can keep and print it.

    Pulumi prints names as they are, takes only UTF-8, and keeps every number as a float. So control characters in names
    and bytes that are not UTF-8 are escaped, and an integer that no float can hold counts as infinite.
    """
    if isinstance(value, Mapping):
        return {key if key.isprintable() else printable(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_storable(item) for item in value]
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        return "inf" if value > 0 else "-inf"
    return value


INTERRUPTED = Status(State.CANCELLED, "an update that did not finish had stopped it", cause=Cause.STOPPED_BY_UPDATE)


def deferred(why: str) -> Status:
    return Status(State.QUEUED, f"it is left for `pulumi up` to submit, since {why}", cause=Cause.DEFERRED)


def timed_out(limit: str) -> Status:
    return Status(State.FAILED, f"it reached its time limit of {limit}", cause=Cause.TIME_LIMIT)


CANCELLED_BY_COMMAND = Status(State.CANCELLED, "it was stopped with `trainstack cancel`")
"""How a try that `trainstack cancel` has stopped is noted in the journal."""


def cancelled(run: str, by: str, seen: Status | None = None) -> Status:
    """The status of a run that `trainstack cancel` has stopped. `by` is its own name, or a name in its `after`."""
    reason = CANCELLED_BY_COMMAND.reason if by == run else f"it does not start, since `{by}` was cancelled"
    return Status(State.CANCELLED, reason, seen.metrics if seen else {}, Cause.ON_REQUEST)


def wholly_cancelled(after: Collection[str], is_cancelled: Mapping[str, bool]) -> str | None:
    """The first name in a run's `after` of which nothing is left: a cancelled run, or a sweep with only such points."""
    if not any(is_cancelled.values()):
        return None
    for name in after:
        points = (each for key, each in is_cancelled.items() if key.startswith(f"{name}/"))
        if (own := [is_cancelled[name]] if name in is_cancelled else list(points)) and all(own):
            return name
    return None


def held_back(before: Mapping[str, Status], after: Collection[str]) -> Status | None:
    """The status of a run that comes after these runs, or None if it may start. `after` has the names that it gave."""
    if name := wholly_cancelled(after, {key: each.cause is Cause.ON_REQUEST for key, each in before.items()}):
        return cancelled("", name)
    before = {key: each for key, each in before.items() if each.cause is not Cause.ON_REQUEST}
    for name, status in before.items():
        if status.state.unsuccessful:
            reason = f"it does not start, since `{name}` {status.state.ending}"
            return Status(State.CANCELLED, reason, cause=Cause.UPSTREAM)
    waiting = [name for name, status in before.items() if status.state is not State.COMPLETED]
    more = f" and {len(waiting) - 1} more" if len(waiting) > 1 else ""
    return Status(State.QUEUED, f"waiting for `{waiting[0]}`{more}") if waiting else None


def status_from_records(found: Sequence[records.Record], metrics: Mapping[str, Any]) -> Status:
    """The status of a run that no scheduler knows, going by the records that its nodes left."""
    if records.is_completed(found):
        return Status(State.COMPLETED, metrics=metrics)
    if failure := records.first_failure(found):
        return Status(State.FAILED, repeats.describe_failure(failure, found), metrics, Cause.WORKER_FAILED)
    return Status(State.LOST, "the job is gone, and left no result in its output folder", metrics)


def status_from_folder(output: str, fingerprint: str) -> Status:
    """The same, for an output folder that this machine can read."""
    return status_from_records(
        records.read_records(output, fingerprint), stored_metrics.latest_metrics(output, fingerprint)
    )
