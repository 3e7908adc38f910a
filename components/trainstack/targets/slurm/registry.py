"""What the agent on the login node reports of a user's jobs, and the status that follows from it.

The agent keeps an entry for each submission in the user's home, and matches it with what `squeue` and `sacct` list.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trainstack.common.records import Record, stored_as
from trainstack.common.units import parse_duration
from trainstack.runs.model import Handle, JobMetadata
from trainstack.runs.status import INTERRUPTED, Cause, State, Status, status_from_records, timed_out
from trainstack_trainer.node import records

_LAUNCH_FAILED = "launch failed requeued held"
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SUSPENDED")
_FAILED = {
    "FAILED": "",
    "OUT_OF_MEMORY": "it ran out of memory",
    "NODE_FAIL": "a node failed",
    "BOOT_FAIL": "",
    "DEADLINE": "",
}
_NEVER_STARTS = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|Invalid(QOS|Account)|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?"
)
_IN_WORDS = {"GRES": "its GPU limit is in use", "Resources": "no nodes are free", "Priority": "other jobs come first"}


@dataclass(frozen=True)
class ListedJob(Record):
    """A line of `squeue` or `sacct`."""

    id: str
    state: str
    reason: str | None = None
    comment: str = ""


@dataclass(frozen=True)
class FolderContent(Record):
    """What a run's nodes have left in its output folder."""

    node_records: tuple[Mapping[str, Any], ...] = field(default=(), metadata=stored_as("records"))
    metrics: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    """Why the folder cannot be read."""

    def status(self) -> Status:
        if self.error:
            return Status(State.LOST, f"the job is gone, and its output folder cannot be read: {self.error}")
        return status_from_records([records.Record.load(record) for record in self.node_records], self.metrics)


@dataclass(frozen=True)
class Dependency(Record):
    """A run that must complete first."""

    handle: Handle
    id: str
    """That of the job which it had when this one was submitted. It is empty if the run had completed by then."""


@dataclass(frozen=True)
class Entry(Record):
    """One submission. For a job of ours that has no entry in this home, only `metadata`, `id` and `job` are known."""

    metadata: str = field(metadata=stored_as("marks"))
    id: str | None = None
    job: ListedJob | None = None
    """None if Slurm has forgotten it, or never had it."""
    files: str | None = None
    """The folder with its script, its manifest and its code."""
    output: str | None = None
    fingerprint: str | None = None
    queue: str | None = None
    after: tuple[Dependency, ...] = ()
    cancelled_by_us: bool = field(default=False, metadata=stored_as("withdrawn"))
    folder: FolderContent = field(default=FolderContent(), metadata=stored_as("found"))
    stopped_after: int | None = None
    """The seconds after which its script got SIGTERM, by the script's own note."""
    last_lines: tuple[str, ...] = ()
    """Of the batch script's own log."""


@dataclass(frozen=True)
class Survey(Record):
    """All of a user's jobs."""

    entries: tuple[Entry, ...]
    strays: tuple[ListedJob, ...]
    """Jobs with our metadata in their comment and no entry."""
    newer: Mapping[str, int]
    """The formats of the entries that a later release wrote, by their keys."""


def job_status(entry: Entry, metadata: JobMetadata) -> Status:
    """A controller that crashes may bring back a job that we cancelled, or hold one for good. `up` replaces both."""
    status = _as_reported(entry, metadata)
    if status.state.live and entry.cancelled_by_us:
        return replace(status, cause=Cause.STOPPED_BY_UPDATE)
    if status.state is State.QUEUED and entry.job and _LAUNCH_FAILED in (entry.job.reason or "").replace("_", " "):
        reason = f"{status.reason}; `pulumi up` submits it anew"
        return replace(status, reason=reason, cause=Cause.LAUNCH_FAILED, stuck=True)
    return status


def _as_reported(entry: Entry, metadata: JobMetadata) -> Status:
    job = entry.job
    state, number = (job.state.split()[0], job.id) if job else ("", entry.id)
    if job and state in _WAITING:
        reason = job.reason or state
        words = next((f" ({text})" for sign, text in _IN_WORDS.items() if reason.endswith(sign)), "")
        stuck = bool(_NEVER_STARTS.fullmatch(reason))
        return Status(State.QUEUED, f"job {number} is {state.lower()}: {reason}{words}", stuck=stuck)
    if state == "COMPLETED":
        return Status(State.COMPLETED)
    if state and state not in (*_FAILED, "TIMEOUT", "CANCELLED", "PREEMPTED", "REVOKED"):
        return Status(State.RUNNING)
    if entry.cancelled_by_us or not number:
        return INTERRUPTED
    # Without accounting, only the script's own note tells a time limit from other ends.
    limit = parse_duration(metadata.time_limit) if metadata.time_limit else None
    ran_out = limit is not None and entry.stopped_after is not None and entry.stopped_after >= limit - 5
    if state == "TIMEOUT" or (ran_out and job is None):
        return timed_out(metadata.time_limit or "the partition")
    if state in _FAILED:
        cause = _FAILED[state] or next(reversed(entry.last_lines), f"see its log on the cluster, in {entry.files}")
        return Status(State.FAILED, "\n    ".join([f"job {number} ended as {state}: {cause}", *entry.last_lines]))
    return Status(State.CANCELLED, f"job {number} was {job.state.lower()}") if job else Status(State.LOST)
