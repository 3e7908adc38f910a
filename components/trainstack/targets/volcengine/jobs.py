"""Reads our jobs from the ML Platform. A retry is a new job there, so each of ours is a chain of them."""

import contextlib
import functools
import time
from dataclasses import dataclass
from datetime import datetime

from trainstack.common.records import Document
from trainstack.common.units import format_duration
from trainstack.runs.model import JobMetadata
from trainstack.runs.status import INTERRUPTED, Cause, State, Status, timed_out
from trainstack.targets.volcengine.api import Api, Forbidden, Refused

STOPPED_BY_US = "Stopped by trainstack"
"""The reason that we give when we stop a job. It is stored, so it must not be reworded."""
ENDED_STATES = ("Completed", "Failed", "Stopped")
_RETRY_SECONDS = 120  # How long after its interval a retry may take to appear.
_ASSUMED_INTERVAL_SECONDS = 180  # For keys that may not read a job's own interval.
_STATES = {"Running": State.RUNNING, "Stopping": State.RUNNING, "Completed": State.COMPLETED}
_STOPPED_BY_PEER = 143


@dataclass(frozen=True)
class Chain:
    metadata: JobMetadata
    jobs: list[Document]
    """The first job and its retries, in order."""

    @property
    def ids(self) -> list[str]:
        return [job["Id"] for job in self.jobs]

    @property
    def tries_begin(self) -> float:
        """When the latest job was made or, if it has ended, when it did so. A try that started before that is over."""
        job = self.jobs[-1]
        if job["Status"]["State"] in ENDED_STATES:
            return _moment(job["Status"], "EndTime") + 1  # The service's times are cut to whole seconds.
        return _moment(job, "CreateTime")

    def status(self, api: Api) -> Status:
        job = self.jobs[-1]
        status, limit = job["Status"], job.get("ResourceConfig", {}).get("MaxRuntimeSeconds")
        state, message = status["State"], status.get("Message", "")
        is_stopped_by_us = job.get("StopReason") == STOPPED_BY_US
        if state not in ("Failed", "Stopped"):
            ours = _STATES.get(state, State.QUEUED)
            reason = f"{state.lower()} as {job['Id']}: {message}".rstrip(": ") if ours is State.QUEUED else ""
            return Status(
                ours, reason, cause=Cause.STOPPED_BY_UPDATE if state == "Stopping" and is_stopped_by_us else None
            )
        if is_stopped_by_us:
            return INTERRUPTED
        if state == "Stopped" and limit and _moment(status, "EndTime") - _moment(status, "StartTime") >= limit - 1:
            return timed_out(format_duration(limit))
        if self._awaits_retry(api):
            return Status(State.QUEUED, f"waiting for the retry of {job['Id']}")
        return Status(State.FAILED if state == "Failed" else State.CANCELLED, message or job.get("StopReason", ""))

    def _awaits_retry(self, api: Api) -> bool:
        job = self.jobs[-1]
        status = job["Status"]
        retriable = status["State"] == "Failed" or status.get("RetryTrigger")
        if not (retriable or job["ResourceConfig"].get("Preemptible")):
            return False
        free = sum(each["Status"].get("ConsumeRetriedTimes") is False for each in self.jobs)
        if max(0, status.get("RetriedTimes", 0) - free) >= self.metadata.retries:
            return False
        interval = _retry_interval(api, job["Id"])
        return interval is not None and time.time() - _moment(status, "EndTime") < interval + _RETRY_SECONDS


Chains = dict[str, list[Chain]]
"""By the names of their runs."""


def list_chains(api: Api, name_part: str | None) -> Chains:
    """Our jobs whose names contain this text. Only a list can show that a job is gone."""
    grouped: dict[str, dict[str, Document]] = {}
    for job in api.pages("ListJobs", {"NameContains": name_part} if name_part else {}):
        grouped.setdefault(job.get("InitialId") or job["Id"], {})[job["Id"]] = job
    found: Chains = {}
    for group in grouped.values():
        jobs = sorted(group.values(), key=_order)
        if metadata := next(filter(None, (JobMetadata.parse(job.get("Description")) for job in reversed(jobs))), None):
            # A retry may not be listed yet. If it cannot be read either, the chain waits for it.
            with contextlib.suppress(Refused):
                while (later := jobs[-1].get("LatestRetriedId")) and all(job["Id"] != later for job in jobs):
                    jobs.append(api.call("GetJob", {"Id": later}))
            found.setdefault(metadata.name, []).append(Chain(metadata, jobs))
    return found


def _order(job: Document) -> tuple[float, int, bool]:
    """Not every retry may count in `RetriedTimes`, so that only parts jobs of the same second."""
    return _moment(job, "CreateTime"), job["Status"].get("RetriedTimes", 0), not job.get("LatestRetriedId")


@functools.lru_cache(4096)
def _retry_interval(api: Api, ended_job: str) -> int | None:
    """The seconds after which the platform retries this job, or None if it does not."""
    try:
        retry = api.call("GetJob", {"Id": ended_job}).get("RetryConfig", {})
    except Forbidden:
        return _ASSUMED_INTERVAL_SECONDS
    return int(retry.get("IntervalSeconds", 0)) if retry.get("MaxRetryTimes") else None


@functools.lru_cache(4096)
def first_exit(api: Api, ended_job: str) -> str | None:
    """A sentence on the instance that made the job fail, if the service tells."""
    try:
        instances = api.pages("ListJobInstances", {"JobId": ended_job})
    except Forbidden:
        return None
    first = min(
        (each for each in instances if each["Status"].get("ExitCode")),
        key=lambda each: (each["Status"]["ExitCode"] == _STOPPED_BY_PEER, each["Status"].get("EndTime", "")),
        default=None,
    )
    return f"node {first['Index']} of {ended_job} exited with code {first['Status']['ExitCode']}" if first else None


def _moment(document: Document, key: str) -> float:
    """One of a job's times in epoch seconds, or the present if it has none."""
    with contextlib.suppress(KeyError, ValueError, TypeError):
        if (moment := datetime.fromisoformat(document[key])).tzinfo:
            return moment.timestamp()
    return time.time()
