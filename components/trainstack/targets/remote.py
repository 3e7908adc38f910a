"""The promises on a scheduler that makes up its own job ids, and lets us write a little on each job.

A run's jobs are found by its name. What we wrote on them tells which version each is, and whose.
"""

import json
import math
import time
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from typing import Any, Self

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.common.names import digest
from trainstack.runs.model import Handle, Occupant, State, Status
from trainstack.targets.submission import Submission, SubmittingClient, continuations, should_resume

_STOP_SECONDS = 600


@dataclass(frozen=True)
class JobMetadata:
    name: str
    fingerprint: str
    folder: str
    """A digest of the output folder."""
    ledger: str
    claim: str
    turn: int
    """Counts the run's submissions, since a scheduler's clock is too coarse to order them."""
    revision: str
    retries: int
    time_limit: str
    continuations: int
    nodes: int
    gpus: int
    output: str
    """Empty if it is too long to be written on a job."""
    format: int = 1

    @classmethod
    def of(cls, job: Submission, turn: int) -> Self:
        handle, scheduling = job.handle, job.scheduling
        identity = handle.name, handle.fingerprint, digest(handle.output)[:8], job.ledger, job.claim
        limits = (
            digest(scheduling)[:8],
            scheduling["retries"],
            scheduling.get("time_limit", ""),
            continuations(scheduling),
        )
        output = handle.output if len(json.dumps(handle.output)) < 200 else ""
        return cls(*identity, turn, *limits, handle.nodes, handle.gpus, output)

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        """None for a job that is not ours."""
        try:
            return cls(*json.loads(text or "")["trainstack"][: len(fields(cls))])
        except (ValueError, KeyError, TypeError):
            return None

    def text(self) -> str:
        """The values alone, since there is room for only 500 characters. A later release may add to the end."""
        return json.dumps({"trainstack": astuple(self)}, separators=(",", ":"))

    def is_for(self, handle: Handle) -> bool:
        return (self.fingerprint, self.folder) == (handle.fingerprint, digest(handle.output)[:8])


@dataclass(frozen=True)
class Known:
    """A job that the scheduler has. One that we stopped is `withdrawn`."""

    id: str
    marks: JobMetadata
    status: Status
    details: Any = None


class RemoteClient(SubmittingClient):
    in_place: Collection[str] = ()
    """The keys of a run's scheduling that `change` can carry out."""
    cancel_again_seconds = math.inf
    """For a scheduler that can forget that it was asked."""

    @abstractmethod
    def jobs(self, name: str) -> list[Known]:
        """Those of the run, or of every run if the name is empty."""

    def stage(self, job: Submission, marks: JobMetadata) -> None:
        """The slow part of submitting, which may fail. The run's old job goes on until it is done."""

    @abstractmethod
    def submit(self, job: Submission, marks: JobMetadata) -> None:
        """Returns when `jobs` has exactly one job with these marks."""

    @abstractmethod
    def change(self, known: Known, job: Submission, marks: JobMetadata) -> bool:
        """Gives a live job the scheduling and the marks. False if the scheduler will not."""

    @abstractmethod
    def cancel(self, known: Known) -> None: ...

    @abstractmethod
    def forget(self, known: Known) -> None:
        """Removes a job that has ended, as far as the scheduler allows."""

    @abstractmethod
    def evidence(self, handle: Handle) -> Status:
        """What the output folder says, or `lost` if it cannot be read from here."""

    def explain(self, handle: Handle, known: Known) -> Status:
        """The job's status, with what the output folder adds to it."""
        found = self.evidence(handle)
        if found.state is State.COMPLETED and not known.status.state.live:
            return found
        worker_failed = found.state is State.FAILED and known.status.state is State.FAILED
        told = worker_failed and "time limit" not in known.status.reason
        return replace(known.status, reason=found.reason if told else known.status.reason, metrics=found.metrics)

    def restarts(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
        return any(before.get(key) != after.get(key) for key in {*before, *after} - set(self.in_place))

    def find(self, name: str) -> Handle | None:
        known = max(self.jobs(name), key=lambda each: each.marks.turn, default=None)
        if known is None or not known.marks.output:
            return None
        marks = known.marks
        return Handle(dict(self.site), name, name, marks.fingerprint, marks.output, marks.nodes, marks.gpus)

    def occupant(self, name: str) -> Occupant | None:
        live = [known.marks for known in self.jobs(name) if known.status.state.live]
        return Occupant(live[0].fingerprint, live[0].ledger) if live else None

    def observe(self, handle: Handle) -> Status:
        known = latest(self.jobs(handle.name), handle)
        status = self.explain(handle, known) if known else self.evidence(handle)
        if handle.suspended and not status.state.live and status.state is not State.COMPLETED:
            return Status(State.SUSPENDED, metrics=status.metrics)
        if status.state is State.LOST and handle.origin not in ("", self.origin()):
            fix = "Use that one, or if it has only moved, forget the job with `pulumi state delete`."
            raise Unreachable(f"Run `{handle.run}` went to {handle.origin}, and this is {self.origin()}. {fix}")
        return status

    def apply(self, job: Submission, previous: Submission | None) -> None:
        handle, found = job.handle, self.jobs(job.handle.name)
        known = latest(found, handle)
        status = self.explain(handle, known) if known else self.evidence(handle)
        if handle.suspended or status.state is State.COMPLETED:
            self._stop(handle.name, found)
        elif known and status.state.live and not status.withdrawn and self._keeps(known, job, previous):
            self._stop(handle.name, [other for other in found if other is not known])
        elif status.state.live or _starts(status, known, job, previous):
            marks = JobMetadata.of(job, 1 + max((other.marks.turn for other in found), default=0))
            self.stage(job, marks)
            self._stop(handle.name, found)
            if not found or self.evidence(handle).state is not State.COMPLETED:
                self.submit(job, marks)

    def _keeps(self, known: Known, job: Submission, previous: Submission | None) -> bool:
        marks = JobMetadata.of(job, known.marks.turn)
        if marks.revision == known.marks.revision:
            if marks != known.marks:  # Adopted. Should the scheduler refuse the new claim, the ledger still stops it.
                self.change(known, job, marks)
            return True
        fits = previous is not None and not self.restarts(previous.scheduling, job.scheduling)
        return fits and self.change(known, job, marks)

    def remove(self, handle: Handle, claim: str) -> None:
        if not (found := self.jobs(handle.name)):
            self.observe(handle)  # Raises if the job is on another scheduler.
        self._clear([known for known in found if known.marks.claim == claim])

    def withdraw(self, name: str, ledger: str) -> None:
        self._stop(name, [known for known in self.jobs(name) if known.marks.ledger == ledger])

    def clear_stack(self, stack_id: str, ledger: str, keep: Collection[str]) -> None:
        self._clear([known for known in self.jobs("") if known.marks.ledger == ledger and known.marks.name not in keep])

    def _clear(self, found: Sequence[Known]) -> None:
        for name in {known.marks.name for known in found}:
            for known in self._stop(name, [each for each in found if each.marks.name == name]):
                self.forget(known)

    def _stop(self, name: str, chosen: Sequence[Known]) -> Sequence[Known]:
        """Returns the jobs as they are once all have ended. One may be succeeded by a retry in the meantime."""
        turns = {(known.marks.ledger, known.marks.turn) for known in chosen}
        ask_at: dict[str, float] = {}
        deadline = time.monotonic() + _STOP_SECONDS
        while live := [known for known in chosen if known.status.state.live]:
            if time.monotonic() > deadline:
                raise TrainstackError(f"Job {live[0].id} has not stopped after {_STOP_SECONDS} s. Try again later.")
            for known in live:
                if time.monotonic() >= ask_at.get(known.id, -math.inf):
                    self.cancel(known)
                    ask_at[known.id] = time.monotonic() + self.cancel_again_seconds
            time.sleep(self.poll_seconds)
            chosen = [known for known in self.jobs(name) if (known.marks.ledger, known.marks.turn) in turns]
        return chosen


def latest(found: Sequence[Known], handle: Handle) -> Known | None:
    """Of twins, the one that was not stopped."""
    own = (known for known in found if known.marks.is_for(handle))
    return max(own, key=lambda each: (each.marks.turn, not each.status.withdrawn, each.status.state.live), default=None)


def _starts(status: Status, known: Known | None, job: Submission, previous: Submission | None) -> bool:
    if status.withdrawn or (previous and previous.scheduling["suspend"]):
        return True
    if known is None:
        return previous is None or should_resume(status, previous.scheduling, job.scheduling)
    # Its own marks count too, or an `up` that was killed after resuming it would resume it twice.
    had: dict[str, Any] = {"suspend": False, "retries": known.marks.retries}
    had["slurm"] = {"continuations": known.marks.continuations}
    had |= {"time_limit": known.marks.time_limit} if known.marks.time_limit else {}
    return should_resume(status, had, job.scheduling)
