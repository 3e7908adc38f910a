"""Where a run's time went, worked out from its tries and the times at which its jobs were submitted.

Every second for which the run was wanted belongs to exactly one part. What the records do not explain is `unknown`.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from enum import StrEnum

from trainstack.runs.status import State
from trainstack.runs.tries import COMPLETED, RUNNING, Job, Try
from trainstack_trainer.node import records

_LEAST_STALL_SECONDS = 60
_USUAL_GAPS_IN_A_STALL = 10
_CLOCK_ERROR_SECONDS = 300
"""How far the clock of the user's machine may be ahead of a node's."""


class Doubt(StrEnum):
    """Why the figures are incomplete, as a sentence for the user."""

    NO_STEPS = (
        "No step has been reported in a known format, so the workers' time is unknown. "
        "If the run prints its steps, describe the line in `metrics.patterns`."
    )
    NO_TIMELINE = (
        "Some time is unknown, since no node's record covers it. "
        "That is so while a try ends or starts, if the records cannot be read, and under earlier releases."
    )
    NO_SUBMISSION = "The wait before some jobs is left out, since the time of their submission is not known."
    NO_END = "Some time may be missing, since a try was killed before it could note its end."
    STEPS_REPEAT = "The steps begin again in each epoch, so it is not known how much work was repeated."
    NOT_RESUMED = "The last steps count as training until another try shows from which step it resumes."


@dataclass(frozen=True)
class Split:
    """Seconds, by what they were spent on."""

    queued: float = 0
    starting: float = 0
    training: float = 0
    repeated: float = 0
    stalled: float = 0
    unknown: float = 0

    @property
    def total(self) -> float:
        return sum(astuple(self))

    def __add__(self, other: "Split") -> "Split":
        return Split(*(own + more for own, more in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class TryTime:
    split: Split
    """It includes the wait before the try."""
    resumed_from: float | None = None
    """The step after which its work began, if it has reported any."""


@dataclass(frozen=True)
class Account:
    whole: Split = Split()
    tries: tuple[TryTime, ...] = ()
    doubts: tuple[Doubt, ...] = ()

    @property
    def goodput(self) -> float | None:
        """The share of the whole that is known to be training. It is None if all training may be in `unknown`."""
        return self._share_of(self.whole.total)

    @property
    def goodput_without_queue(self) -> float | None:
        return self._share_of(self.whole.total - self.whole.queued)

    @property
    def goodput_at_most(self) -> float | None:
        """The goodput if all the unknown time was training."""
        return (self.whole.training + self.whole.unknown) / self.whole.total if self.whole.total else None

    def _share_of(self, seconds: float) -> float | None:
        is_known = self.whole.training or not self.whole.unknown
        return min(1, self.whole.training / seconds) if seconds > 0 and is_known else None


@dataclass(frozen=True)
class _Steps:
    """The steps of one try, taken to be evenly spaced in time."""

    first: float
    first_at: float
    last: float
    interval: float
    """The steps from one report to the next."""
    seconds_each: float

    @property
    def resumed_from(self) -> float:
        """A try that reports every 50 steps, and whose first report is of step 1,050, resumed from step 1,000."""
        return max(0, self.first - self.interval)

    def time_of(self, step: float) -> float:
        return self.first_at + (step - self.first) * self.seconds_each


def account(tries: Sequence[Try], jobs: Sequence[Job], state: State, now: float) -> Account:
    """`tries` and `jobs` are oldest first. `state` is the run's at the time `now`."""
    doubts: set[Doubt] = set()
    steps, ends = _steps_of(tries), _ends(tries, state, now)
    *waits, last_wait = _waits(tries, ends, jobs, state, now, doubts)
    steps_repeat = any(_steps_repeat(each) for each in tries)
    times = []
    for index, (each, own, end, wait) in enumerate(zip(tries, steps, ends, waits, strict=True)):
        kept = min((later.resumed_from for later in steps[index + 1 :] if later), default=None)
        is_live = each.state == RUNNING and state is State.RUNNING
        if _has_no_end(each) and not is_live:
            doubts.add(Doubt.NO_END)
        if not each.timeline:
            split = Split(unknown=end - each.started)
            doubts.update([Doubt.NO_TIMELINE] if split.unknown else [])
        elif own is None:
            split = _without_steps(each, end, others_have_steps=any(steps))
            doubts.update([Doubt.NO_STEPS] if split.unknown else [])
        elif steps_repeat and kept is not None:
            split = _with_steps(each, own, end, None)
            split = replace(split, training=0, unknown=split.training)
            doubts.add(Doubt.STEPS_REPEAT)
        else:
            split = _with_steps(each, own, end, kept)
            if kept is None and not is_live and tries[-1].state != COMPLETED:
                doubts.add(Doubt.NOT_RESUMED)
        times.append(TryTime(wait + split, own.resumed_from if own and not steps_repeat else None))
    whole = sum((each.split for each in times), last_wait)
    return Account(whole, tuple(times), tuple(each for each in Doubt if each in doubts))


def _ends(tries: Sequence[Try], state: State, now: float) -> list[float]:
    """When each try ended, or was last known to run. No try overlaps the next, whatever the nodes' clocks say."""
    ends = []
    for each, limit in zip(tries, [*(each.started for each in tries[1:]), math.inf], strict=False):
        last_seen = (each.timeline or {}).get("seen_at", each.started)
        end = each.ended or last_seen
        if each.state == RUNNING and state is State.RUNNING:
            # A launcher that has long stopped noting its timeline may be frozen, or its node may have failed.
            end = _within(now, last_seen, last_seen + _CLOCK_ERROR_SECONDS if each.timeline else math.inf)
        ends.append(_within(end, each.started, limit))
    return ends


# Between tries


def _waits(
    tries: Sequence[Try], ends: Sequence[float], jobs: Sequence[Job], state: State, now: float, doubts: set[Doubt]
) -> list[Split]:
    """The time before each try, and then that since the last one.

    The time between a job's end and the next submission is in neither, since the run was not wanted then.
    """
    waits, previous, free_since, current = list[Split](), None, -math.inf, -1
    for each, end, job in zip(tries, ends, _jobs_of(tries, jobs), strict=True):
        if job > current:
            expected, since = 0, max(free_since, jobs[job].submitted)
        elif previous and (each.restart or job >= 0):
            expected, since = (previous.restart or 0) + 1, free_since
        else:
            expected, since = 0, each.started
            doubts.add(Doubt.NO_SUBMISSION)
        # The gap may hold tries of which no record is left, or the rest of a try whose end is not known.
        is_unclear = (each.restart or 0) > expected or bool(previous and since == free_since and _has_no_end(previous))
        gap = max(0, each.started - since)
        given_up = _given_up(jobs[max(current, 0) : max(job, 0)], free_since, min(since, each.started))
        waits.append(given_up + (Split(unknown=gap) if is_unclear else Split(queued=gap)))
        previous, free_since, current = each, end, job
    since = max(free_since, jobs[-1].submitted) if jobs else free_since
    if state.live and since > -math.inf:
        gap = max(0, now - since)
        is_unclear = state is State.RUNNING or bool(previous and since == free_since and _has_no_end(previous))
        given_up = _given_up(jobs[max(current, 0) : -1], free_since, since)
        waits.append(given_up + (Split(unknown=gap) if is_unclear else Split(queued=gap)))
    else:
        waits.append(_given_up(jobs[max(current, 0) :], free_since, now))
    if any(wait.unknown for wait in waits):
        doubts.add(Doubt.NO_TIMELINE)
    return waits


def _jobs_of(tries: Sequence[Try], jobs: Sequence[Job]) -> list[int]:
    """The index of each try's job, which is the last one submitted before it. It is -1 if that job is not known."""
    found, current = [], -1
    for index, each in enumerate(tries):
        job = max(current, sum(job.submitted <= each.started for job in jobs) - 1)
        following = jobs[current + 1 :]
        if job == current and following and not each.restart:
            # A job's first try seems to precede its submission if the submitting machine's clock is ahead.
            is_needed_later = len(following) < sum(not later.restart for later in tries[index:])
            if not is_needed_later and following[0].submitted < each.started + _CLOCK_ERROR_SECONDS:
                job += 1
        found.append(current := job)
    return found


def _has_no_end(each: Try) -> bool:
    return not (each.ended or each.timeline)


def _given_up(jobs: Iterable[Job], earliest: float, latest: float) -> Split:
    """The wait of jobs that were stopped while they waited for a try."""
    seconds = 0.0
    for job in jobs:
        if job.stopped and (waited := min(job.stopped, latest) - max(job.submitted, earliest)) > 0:
            seconds, earliest = seconds + waited, job.stopped
    return Split(queued=seconds)


# Within a try


def _steps_of(tries: Sequence[Try]) -> list[_Steps | None]:
    """A try that has reported only one step is taken to go at the pace of the others."""
    timelines = [each.timeline or {} for each in tries]
    intervals = [each["step_interval"] for each in timelines if each.get("step_interval")]
    paces = [_seconds_per_step(each) for each in tries]
    usual_interval = statistics.median(intervals or [1])
    usual_pace = statistics.median([pace for pace in paces if pace] or [0])
    return [
        _Steps(
            timeline["first_step"],
            timeline["first_step_at"],
            timeline.get("last_step", timeline["first_step"]),
            timeline.get("step_interval") or usual_interval,
            pace or usual_pace,
        )
        if "first_step" in timeline and "first_step_at" in timeline
        else None
        for timeline, pace in zip(timelines, paces, strict=True)
    ]


def _advance(each: Try, first: str, last: str) -> float:
    timeline = each.timeline or {}
    return timeline[last] - timeline[first] if first in timeline and last in timeline else 0


def _steps_repeat(each: Try) -> bool:
    return bool((each.timeline or {}).get("steps_repeat")) or _advance(each, "first_step", "last_step") < 0


def _seconds_per_step(each: Try) -> float | None:
    steps, seconds = _advance(each, "first_step", "last_step"), _advance(each, "first_step_at", "last_step_at")
    return seconds / steps if steps > 0 and seconds > 0 and not _steps_repeat(each) else None


def _with_steps(each: Try, steps: _Steps, end: float, kept: float | None) -> Split:
    """`kept` is the lowest step from which a later try resumed. What this try did past it was done again."""
    timeline = each.timeline or {}
    began = _within(max(steps.time_of(steps.resumed_from), timeline.get("workers_at", 0)), each.started, end)
    stopped = _within(_end_of_work(each, end, steps.interval * steps.seconds_each), began, end)
    if kept is None:
        saved = stopped
    elif kept >= steps.last:  # It may have saved between two reports, as when it is told to stop.
        saved = max(steps.time_of(kept), timeline.get("wrote_at", 0))
    else:
        saved = steps.time_of(kept) if kept > steps.resumed_from else began
    saved = _within(saved, began, stopped)
    return Split(starting=began - each.started, training=saved - began, repeated=stopped - saved, stalled=end - stopped)


def _without_steps(each: Try, end: float, others_have_steps: bool) -> Split:
    """In a run that reports steps, a try without any never got going. In another run there is no telling."""
    stopped = _within(_end_of_work(each, end, None), each.started, end)
    began = stopped if others_have_steps else (each.timeline or {}).get("workers_at", stopped)
    began = _within(began, each.started, stopped)
    return Split(starting=began - each.started, unknown=stopped - began, stalled=end - stopped)


def _end_of_work(each: Try, end: float, usual_gap: float | None) -> float:
    """When the try stalled or failed, or else its end.

    Without `stall_timeout`, a hang ends as a collective's timeout, a time limit or a cancellation. So a last silence
    that is far longer than the usual gap between steps counts as a stall too.
    """
    timeline = each.timeline or {}
    if each.state == COMPLETED:
        return end
    progress = max(timeline.get(key, each.started) for key in ("workers_at", "last_step_at", "progress_at"))
    if each.kind == records.STALL:
        return progress
    if each.state == RUNNING:  # Its launcher says when it is unusually quiet, as it does for `status`.
        return progress if timeline.get("quiet_seconds") else end
    failed = end if each.kind == records.TIME_LIMIT else timeline.get("failed_at", end)
    is_stall = usual_gap and failed - progress > max(_LEAST_STALL_SECONDS, _USUAL_GAPS_IN_A_STALL * usual_gap)
    return progress if is_stall else failed


def _within(moment: float, earliest: float, latest: float) -> float:
    return max(earliest, min(moment, latest))
