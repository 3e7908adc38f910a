"""Knows a user's jobs while asking Slurm's controller seldom, and for all runs at once.

The controller's listing serves for a pause that grows. In between, the runs' own files show when a job has started, how
far it has got and when it has ended. Only what happens to a job from outside, such as `scancel`, is seen late.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from trainstack.common.errors import Unreachable
from trainstack.common.poll import Backoff
from trainstack.runs.model import JobMetadata
from trainstack.runs.scheduler import SchedulerJob
from trainstack.targets.slurm.registry import Entry, ListedJob, Survey, job_status
from trainstack.targets.slurm.shell import Shell

Job = SchedulerJob[Entry]
_LONGEST_PAUSE_SECONDS = 30
_LONGEST_PAUSE_FOR_FILES_SECONDS = 10


@dataclass(frozen=True)
class View:
    jobs: Mapping[str, list[Job]]
    """By the names of their runs."""
    newer: Mapping[str, int]
    """The formats of the entries that a later release wrote, by their keys."""


class _Needs(threading.local):
    """What one thread needs of its next view. Other threads are busy with other runs, and may use an older one."""

    listed_after = -math.inf
    read_after = -math.inf
    is_urgent = False


class Surveyor:
    """One serves all the threads of a process that use a login node."""

    fresh_seconds = 1.0
    """For how long files that were read, and in an urgent wait the listing, count as current."""

    def __init__(self, shell: Shell, clock: Callable[[], float] = time.monotonic) -> None:
        self.shell, self._clock, self._started = shell, clock, clock()
        self._backoff = Backoff(5, 3, shell.poll_seconds or _LONGEST_PAUSE_SECONDS, clock)
        self._lock, self._needs = threading.Lock(), _Needs()
        self._listed = self._current = Survey((), (), {})
        self._view = View({}, {})
        self._outage: Unreachable | None = None
        self._listing_began = self._reading_began = self._listing_ended = self._reading_ended = -math.inf

    def view(self) -> View:
        with self._lock:
            needs, now = self._needs, self._clock()
            is_urgent = needs.is_urgent and now - self._listing_ended > self.fresh_seconds
            if self._backoff.due or is_urgent or self._listing_began < needs.listed_after:
                self._list()
            elif self._outage:
                raise Unreachable(str(self._outage))
            elif self._reading_began < needs.read_after or now - self._reading_ended > self._pause_for_files():
                self._read()
            return self._view

    def expire_listing(self) -> None:
        """Makes this thread's next view ask the controller."""
        self._needs.listed_after = self._clock()

    def expire_files(self) -> None:
        """Makes this thread's next view read the files again."""
        self._needs.read_after = self._clock()

    @contextlib.contextmanager
    def urgently(self) -> Iterator[None]:
        """For a short wait on what only the controller knows, such as whether a cancelled job has ended."""
        self._needs.is_urgent = True
        try:
            yield
        finally:
            self._needs.is_urgent = False

    def _pause_for_files(self) -> float:
        """Over ssh each reading starts a login shell, and the longer a wait has gone on, the less it is urgent."""
        patience = min((self._clock() - self._started) / 50, _LONGEST_PAUSE_FOR_FILES_SECONDS)
        return max(self.fresh_seconds, patience) if self.shell.host else self.fresh_seconds

    def _list(self) -> None:
        began = self._listing_began = self._clock()
        try:
            self._listed, self._outage = Survey.load(self.shell.call("survey", ask=True, known={})), None
        except Unreachable as error:
            self._outage = error
            raise
        finally:
            self._backoff.asked()
            self._listing_ended = self._clock()
        self._keep(self._listed, began)

    def _read(self) -> None:
        """Reads the files of the jobs that are live, and of entries that are new or have changed."""
        began, jobs = self._clock(), [job for jobs in self._view.jobs.values() for job in jobs]
        ended = {job.native.key: job.native.stamp for job in jobs if not job.status.state.live}
        read = Survey.load(self.shell.call("survey", ask=False, known=ended))
        listed = {entry.key: entry for entry in self._listed.entries}
        entries = [_with_job(entry, listed.get(entry.key)) for entry in read.entries]
        unchanged = set(read.unchanged)
        entries += [entry for entry in self._current.entries if entry.key in unchanged]
        self._keep(Survey(tuple(entries), self._listed.strays, read.newer), began)

    def _keep(self, survey: Survey, began: float) -> None:
        strays = [Entry(_metadata_in(job.comment), job.id, job, cluster=job.cluster) for job in survey.strays]
        # The controller lists an ended job for minutes after we have removed its entry. It must not count as the run's.
        live_strays = [job for job in _jobs_of(strays) if job.status.state.live]
        jobs: dict[str, list[Job]] = {}
        for job in (*_jobs_of(survey.entries), *live_strays):
            jobs.setdefault(job.metadata.name, []).append(job)
        self._current, self._view = survey, View(jobs, survey.newer)
        self._reading_began, self._reading_ended = began, self._clock()


def _jobs_of(entries: Iterable[Entry]) -> Iterator[Job]:
    for entry in entries:
        if metadata := JobMetadata.parse(entry.metadata):
            job_id = entry.job.id if entry.job else entry.id or ""
            yield SchedulerJob(job_id, metadata, job_status(entry, metadata), entry)


def _with_job(entry: Entry, listed: Entry | None) -> Entry:
    """An entry that was just read, with its job as it was last listed and as its files have moved it on since."""
    is_same = listed is not None and listed.submitted_at == entry.submitted_at and (listed.job or listed.id == entry.id)
    if listed is None or not is_same:
        listed = replace(entry, job=ListedJob(entry.id or "", "PENDING", "just submitted"), presumed=True)
    job = listed.job
    if job and entry.id is None:  # The job was found by its comment, and the notes are named after its id.
        entry = replace(entry, exit_code=listed.exit_code, last_lines=listed.last_lines)
    if job and job.state in ("PENDING", "CONFIGURING") and _has_started(entry, listed):
        job = replace(job, state="RUNNING")
    return replace(
        entry,
        job=job,
        last_lines=entry.last_lines or listed.last_lines,
        presumed=listed.presumed,
        no_controller=listed.no_controller,
        no_accounting=listed.no_accounting,
    )


def _has_started(entry: Entry, listed: Entry) -> bool:
    """Whether a job that was waiting has started. The folder may also hold the records of the run's earlier jobs."""
    if listed.presumed:
        started = any(record["started"] > entry.submitted_at for record in entry.folder.node_records)
        return started or entry.exit_code is not None
    return entry.folder.node_records != listed.folder.node_records or entry.exit_code != listed.exit_code


def _metadata_in(comment: str) -> str:
    """A comment may start with words that the site asks for."""
    return comment[max(0, comment.find('{"trainstack"')) :]
