"""A run's progress for the live table and the report: steps, metrics, durations and the time left."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from trainstack.cli.state import Run
from trainstack.common.units import format_duration
from trainstack.runs.status import reported_total
from trainstack_trainer.node.metric_lines import number

_WINDOW_SECONDS = 300


def total_steps(run: Run, metrics: Mapping[str, Any]) -> float | None:
    """The run's total steps: from its metrics, or else from its `trainer` or `nanotron` settings."""
    spec = run.spec
    declared = (spec.get("trainer") or spec.get("nanotron") or {}).get("steps")
    return reported_total(metrics) or reported_total({"steps": declared})


def steps_text(run: Run, metrics: Mapping[str, Any]) -> str:
    step, total = number(metrics.get("step")), total_steps(run, metrics)
    return "" if step is None else f"{step:.0f}" + (f"/{total:.0f}" if total else "")


def rough_duration(seconds: float) -> str:
    """A duration rounded to at most two units, such as 1h5m."""
    unit = 3600 if seconds >= 86400 else 60 if seconds >= 3600 else 1
    return format_duration(round(max(0, seconds) / unit) * unit)


class Pace:
    """Estimates how long a run will take from the rate at which its step has recently advanced."""

    def __init__(self) -> None:
        self._changes: deque[tuple[float, float]] = deque()
        self._step: float | None = None

    def see(self, now: float, step: float) -> None:
        """Notes the current step. Only changes are timed: the first one seen may be hours old, or an earlier try's."""
        if self._step is not None and step < self._step:
            self._changes.clear()
        if self._step is not None and step != self._step:
            self._changes.append((now, step))
        while len(self._changes) > 2 and now - self._changes[1][0] > _WINDOW_SECONDS:
            self._changes.popleft()
        self._step = step

    def seconds_to(self, total: float, now: float) -> float | None:
        """The estimated seconds until step `total`, or None until the step has changed twice."""
        if len(self._changes) < 2:
            return None
        (began, first), (changed, last) = self._changes[0], self._changes[-1]
        usual_gap = (changed - began) / (len(self._changes) - 1)
        # Silence beyond the usual gap between reports is a stall, and lowers the rate.
        elapsed = max(changed, now - usual_gap) - began
        return max(0, (total - last) * elapsed / (last - first) - min(now - changed, usual_gap))


def time_left(by_rate: float | None, by_limit: float | None) -> str:
    """The text of the LEFT column, from the estimate by rate and the seconds left of the time limit."""
    if by_limit is None:
        return "" if by_rate is None else rough_duration(by_rate)
    if by_rate is None:
        return f"<= {rough_duration(by_limit)}"
    return rough_duration(by_rate) if by_rate <= by_limit else f"{rough_duration(by_limit)} (limit)"
