"""Answers the loops that wait for runs, so that Airflow is asked rarely however often they look.

One question covers all the runs of a stack, and is repeated after growing pauses. In between, a run's progress and its
completion come from its output folder, if this machine can read that. No decision rests on these answers:
`Scheduler.look` always asks.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.common.poll import Backoff
from trainstack.runs.model import Handle, JobMetadata
from trainstack.runs.status import State, Status
from trainstack.targets.airflow.api import Api
from trainstack.targets.airflow.dag_run import DagRun, Job, jobs_of_dags
from trainstack.targets.airflow.folder import Folder
from trainstack_trainer.airflow.board import Entry, task_id
from trainstack_trainer.node import records, stored_metrics

_FRESH_SECONDS = 1.0


class _Answer:
    """What Airflow has said of some DAGs in one round. Each detail is asked for when it is first needed."""

    def __init__(self, api: Api, dag_ids: Collection[str], now: float) -> None:
        self.at, self._api = now, api
        self._details: dict[tuple[object, ...], Any] = {}
        self._listed = jobs_of_dags(api, dag_ids)
        self.jobs: dict[str, list[Job]] = {dag_id: [] for dag_id in dag_ids}
        for job in self._listed:
            self.jobs[job.native.dag_id].append(replace(job, native=_RememberedRun(api, job.native, self)))

    def once(self, key: tuple[object, ...], ask: Callable[[], Any]) -> Any:
        if key not in self._details:
            self._details[key] = ask()
        return self._details[key]

    def leaders(self) -> dict[tuple[str, str], Any]:
        """The task of node 0 of every live DAG run, by the ids of the DAG and the run."""
        live = [job.native for job in self._listed if job.status.state.live]
        tasks = self._api.batch(
            "dags/~/dagRuns/~/taskInstances/list",
            "task_instances",
            dag_ids=[run.dag_id for run in live],
            dag_run_ids=[run.run_id for run in live],
            task_ids=[task_id(0)],
        )
        return {(task["dag_id"], task["dag_run_id"]): task for task in tasks}


class _RememberedRun(DagRun):
    """A DAG run that reads through an answer, and so shares its questions with the others."""

    def __init__(self, api: Api, run: DagRun, answer: _Answer) -> None:
        super().__init__(api, run.dag_id, run.run_id, run.triggered, run.ended)
        self._answer = answer

    def leader(self) -> Any:
        return self._answer.once(("leaders",), self._answer.leaders).get((self.dag_id, self.run_id), {})

    def pool(self, name: str) -> Any:
        ask = super().pool
        return self._answer.once(("pool", name), lambda: ask(name))

    def entry(self, node: int) -> Entry:
        ask = super().entry
        return dict(self._answer.once(("entry", self.route, node), lambda: ask(node)))


@dataclass
class _Watched:
    """What is remembered of one DAG."""

    answer: _Answer | None = None
    version: tuple[str, str] | None = None
    """The output folder and the revision with which it was last looked at."""
    setback: records.Record | None = None
    """The latest record of a try that did not complete."""
    end: tuple[tuple[object, ...], Status] | None = None
    """Which DAG run has ended and when, and its status in full."""


class Watch:
    """All the threads of a process share one watch for each installation of Airflow."""

    def __init__(self, api: Api, folder: Folder, clock: Callable[[], float] = time.monotonic) -> None:
        self._api, self._folder, self._clock = api, folder, clock
        self._lock = threading.RLock()
        self._dags: dict[str, _Watched] = {}
        self._error: TrainstackError | None = None
        self._rounds = self._new_backoff()
        # In a sweep of which many points fail, not each of them may bring the next question forward.
        self._hurries = Backoff(first=30, growth=2, longest=600, clock=clock)

    def _new_backoff(self) -> Backoff:
        return Backoff(first=1, growth=1.7, longest=30, clock=self._clock)

    def _start_over(self) -> None:
        self._rounds = self._new_backoff()
        self._rounds.asked()

    def changed(self, dag_id: str) -> None:
        """We have changed a run of this DAG, so it is asked about anew, and often again at first."""
        with self._lock:
            self._dags[dag_id], self._error = _Watched(), None
            self._start_over()

    def status(self, handle: Handle, conclude: Callable[[list[Job]], Status]) -> Status:
        """What `conclude` makes of the jobs of a run's DAG. An error is repeated until the next question is due."""
        with self._lock:
            if self._error and not self._rounds.due:
                raise self._error.with_traceback(None)
            try:
                self._error = None
                return conclude(self._jobs(handle))
            except Unreachable as error:
                self._error = error
                self._rounds.asked()
                raise

    def _jobs(self, handle: Handle) -> list[Job]:
        if handle.id not in self._dags:
            self._dags |= {dag_id: _Watched() for dag_id in self._stack_of(handle.id) if dag_id not in self._dags}
        watched = self._dags[handle.id]
        if self._rounds.due:
            self._rounds.asked()
            self._ask({handle.id, *self._unfinished()})
        elif watched.answer is None:
            self._ask([dag_id for dag_id, each in self._dags.items() if each.answer is None])
        elif self._may_predate(watched, handle):
            self._ask({handle.id, *self._unfinished()})
        watched.version = handle.output, handle.revision
        assert watched.answer is not None
        return watched.answer.jobs[handle.id]

    def _may_predate(self, watched: _Watched, handle: Handle) -> bool:
        """Whether another process may have submitted the run since, so that an earlier job would pass for its own."""
        if watched.answer is None or self._clock() - watched.answer.at <= _FRESH_SECONDS:
            return False
        if watched.version is None:
            return not any(job.status.state.live for job in watched.answer.jobs[handle.id])
        return watched.version != (handle.output, handle.revision)

    def _stack_of(self, dag_id: str) -> list[str]:
        """The DAGs that belong to the same stack as this one, as far as the DAGs folder can be read from here."""
        ledgers = {}
        with contextlib.suppress(Unreachable, OSError):
            found = {each: JobMetadata.parse(text) for each, text in self._folder.job_metadata().items()}
            ledgers = {each: metadata.ledger for each, metadata in found.items() if metadata}
        return [dag_id, *(each for each, ledger in ledgers.items() if ledger == ledgers.get(dag_id))]

    def _unfinished(self) -> list[str]:
        dags = self._dags.items()
        return [dag_id for dag_id, each in dags if not (each.end and each.end[1].state is State.COMPLETED)]

    def _ask(self, dag_ids: Collection[str]) -> None:
        answer = _Answer(self._api, dag_ids, self._clock())
        for dag_id in dag_ids:
            self._dags[dag_id].answer = answer

    def describe(self, handle: Handle, job: Job, ask: Callable[[Handle, Job], Status]) -> Status:
        """A job's status in full. `ask` gives it from the API, and is called only if the folder does not tell."""
        watched = self._dags[handle.id]
        if not job.status.state.live:
            which = job.id, job.native.ended, job.status.state, job.status.cause
            if watched.end is None or watched.end[0] != which:
                watched.end = which, ask(handle, job)
            return watched.end[1]
        with contextlib.suppress(OSError):
            if status := self._read_folder(handle, job):
                return status
        return ask(handle, job)

    def _read_folder(self, handle: Handle, job: Job) -> Status | None:
        """The status of a live job, if its records show that it is at work or has completed."""
        found = records.read_records(handle.output, handle.fingerprint)
        if records.is_completed(found):
            return Status(State.COMPLETED, metrics=stored_metrics.latest_metrics(handle.output, handle.fingerprint))
        first = found[0] if found and found[0].node == 0 else None
        if first is None or first.started < _seconds(job.native.triggered):
            return None
        if first.state in ("failed", "stopped"):
            self._hurry(self._dags[handle.id], first)
        elif not _has_lost_its_worker(first, job):
            metrics = stored_metrics.latest_metrics(handle.output, handle.fingerprint)
            return Status(State.RUNNING, metrics=metrics, cause=job.status.cause)
        return None

    def _hurry(self, watched: _Watched, setback: records.Record) -> None:
        """Brings the next question forward, since only Airflow knows whether another try follows."""
        if setback != watched.setback and self._hurries.due:
            self._hurries.asked()
            self._start_over()
        watched.setback = setback


def _has_lost_its_worker(record: records.Record, job: Job) -> bool:
    """A worker that is lost leaves a record that says `running`, which stays there while the next try waits."""
    leader = job.native.leader() if job.metadata.retries else {}
    moved_on_at = max(_seconds(leader.get(key)) for key in ("scheduled_when", "end_date"))
    return record.state == "running" and record.started < moved_on_at


def _seconds(moment: str | None) -> float:
    return datetime.fromisoformat(moment).timestamp() if moment else 0.0
