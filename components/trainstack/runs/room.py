"""Whether `up` may submit one more job now, where the scheduler itself would not hold that job back.

There are two such limits: a sweep's `max_parallel` on a scheduler that cannot enforce it, and a site's limit on
submitted jobs. A run for which there is no room is *deferred*: it is recorded without a job, for a later `up`.
"""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainstack.common.errors import Unreachable
from trainstack.runs.model import JobDefinition, JobMetadata
from trainstack.runs.scheduler import Scheduler

CountsJob = Callable[[JobMetadata], bool]
"""Whether a job counts toward one sweep's limit. One that this update is about to stop does not."""


@dataclass
class _Group:
    """The points of one sweep, or a run alone."""

    live: set[str] | None = None
    """The runs that had a live job at the last look, or None if it is time for another look."""
    granted: dict[str, str | None] = field(default_factory=dict)
    """The runs that were given room and have not been listed since. A submitted one has its job's id."""
    refusal: str | None = None
    looked_at: float = -math.inf


class Room:
    """One serves a whole preview or update. What it has seen holds until `look_again`."""

    def __init__(self, counts: Callable[[JobDefinition], CountsJob] = lambda _: lambda _: False) -> None:
        self._counts, self._lock = counts, threading.Lock()
        self._groups: dict[str, _Group] = {}

    def take(self, scheduler: Scheduler[Any], wanted: JobDefinition) -> str | None:
        """Reserves room for the run's next job, or says why there is none. It may be repeated."""
        with self._lock:
            group = self._group(wanted)
            if group.refusal or not _is_ours_to_limit(scheduler, wanted) or wanted.name in group.granted:
                return group.refusal
            if len(self._holders(scheduler, wanted) - {wanted.name}) >= (wanted.max_parallel or 0):
                return f"the sweep's `max_parallel` is {wanted.max_parallel}"
            group.granted[wanted.name] = None
            return None

    def free(self, scheduler: Scheduler[Any], wanted: JobDefinition) -> float:
        """For how many more points of the run's sweep there is room."""
        with self._lock:
            if self._group(wanted).refusal:
                return 0
            if not _is_ours_to_limit(scheduler, wanted):
                return math.inf
            return max(0, (wanted.max_parallel or 0) - len(self._holders(scheduler, wanted)))

    def settle(self, wanted: JobDefinition, job_id: str | None) -> None:
        """Notes which job the run has been given, or with None that it needed no room after all."""
        with self._lock:
            granted = self._group(wanted).granted
            if job_id is None:
                granted.pop(wanted.name, None)
            elif wanted.name in granted:
                granted[wanted.name] = job_id

    def note_refusal(self, wanted: JobDefinition, reason: str) -> None:
        """The scheduler has said that it takes no more jobs, so it is not asked for each of the other points."""
        with self._lock:
            group = self._group(wanted)
            group.refusal, group.looked_at = reason, time.monotonic()

    def look_again(self, wanted: JobDefinition, older_than: float = 0) -> None:
        """Forgets what was seen more than so many seconds ago. Many points may be waiting, and share one look."""
        with self._lock:
            if time.monotonic() - (group := self._group(wanted)).looked_at >= older_than:
                group.live = group.refusal = None

    def _group(self, wanted: JobDefinition) -> _Group:
        return self._groups.setdefault(wanted.sweep or wanted.name, _Group())

    def _holders(self, scheduler: Scheduler[Any], wanted: JobDefinition) -> set[str]:
        group = self._group(wanted)
        if group.live is None:
            counts = self._counts(wanted)
            try:
                jobs = [job for job in scheduler.list_jobs(None) if counts(job.metadata)]
            except Unreachable:
                if group.looked_at > -math.inf:
                    raise
                return set(group.granted)  # A preview works offline, and `up` fails when it looks at the run itself.
            group.live = {job.metadata.name for job in jobs if job.status.state.live}
            group.looked_at, listed = time.monotonic(), {job.id for job in jobs}
            # On a declarative scheduler the job appears only some time after we have made way for it.
            is_declarative = scheduler.abilities.declarative
            group.granted = {
                name: job
                for name, job in group.granted.items()
                if job is None or (is_declarative and job not in listed)
            }
        return group.live | group.granted.keys()


def _is_ours_to_limit(scheduler: Scheduler[Any], wanted: JobDefinition) -> bool:
    return bool(wanted.max_parallel) and wanted.connection.is_known and not scheduler.abilities.limits_sweeps
