"""Submits and follows ML Platform jobs."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any

from trainstack.common.errors import TrainstackError, Unreachable, count, suggest
from trainstack.common.files import home
from trainstack.common.units import format_duration
from trainstack.runs.model import INTERRUPTED, Handle, State, Status, evidence
from trainstack.targets.remote import JobMetadata, Known, RemoteClient
from trainstack.targets.submission import Submission, time_limit
from trainstack.targets.volcengine.api import Api, Document, Refused, Unanswered, request_model
from trainstack.targets.volcengine.payload import create_job_body
from trainstack.targets.volcengine.resource_request import gpus_of

_OUR_REASON = "Stopped by trainstack"
_LISTED_SECONDS = 15  # How long a job that was accepted may take to show in a list.
_RETRY_SECONDS = 120  # How long after its interval a retry may take to appear.
_STATES = {"Running": State.RUNNING, "Stopping": State.RUNNING, "Completed": State.COMPLETED}


class VolcengineScheduler(RemoteClient):
    poll_seconds = 1.0
    access = ("endpoint", "paths")
    in_place = ("priority", "time_limit", "retries")

    def __init__(self, site: Mapping[str, Any]) -> None:
        super().__init__(site)
        self.api = Api(site)

    def prepare(self) -> None:
        self.api.call("ListJobs", {"PageNumber": 1, "PageSize": 10})

    def jobs(self, name: str) -> list[Known]:
        """A retry is a new job, so each chain is followed to its latest. Only a list can show that a job is gone."""
        listed = {each["Id"]: each for each in self.api.pages("ListJobs", {"NameContains": name} if name else {})}
        chains: dict[str, list[Document]] = {}
        for each in listed.values():
            chains.setdefault(each.get("InitialId") or each["Id"], []).append(each)
        found = []
        for chain in chains.values():
            chain.sort(key=lambda each: each["Status"].get("RetriedTimes", 0))
            marks = next(filter(None, (JobMetadata.parse(each.get("Description")) for each in reversed(chain))), None)
            if marks and name in ("", marks.name):
                ids = [each["Id"] for each in chain]
                while (later := chain[-1].get("LatestRetriedId")) and later not in ids:
                    chain.append(self.api.call("GetJob", {"Id": later}))
                    ids.append(later)
                found.append(Known(ids[-1], marks, self._status(chain[-1], marks), ids))
        return found

    def _status(self, job: Document, marks: JobMetadata) -> Status:
        status, limit = job["Status"], job.get("ResourceConfig", {}).get("MaxRuntimeSeconds")
        state, message = status["State"], status.get("Message", "")
        if state not in ("Failed", "Stopped"):
            ours = _STATES.get(state, State.QUEUED)
            reason = f"{state.lower()} as {job['Id']}: {message}".rstrip(": ") if ours is State.QUEUED else ""
            return Status(ours, reason, withdrawn=state == "Stopping" and job.get("StopReason") == _OUR_REASON)
        if job.get("StopReason") == _OUR_REASON:
            return INTERRUPTED
        if state == "Stopped" and limit and _age(status, "StartTime") - _age(status, "EndTime") >= limit - 1:
            return Status(State.FAILED, f"it reached its time limit of {format_duration(limit)}")
        retriable = state == "Failed" or status.get("RetryTrigger") or job["ResourceConfig"].get("Preemptible")
        if retriable and status.get("RetriedTimes", 0) < marks.retries:
            retry = self.api.call("GetJob", {"Id": job["Id"]}).get("RetryConfig", {})
            if (
                retry.get("MaxRetryTimes")
                and _age(status, "EndTime") < retry.get("IntervalSeconds", 0) + _RETRY_SECONDS
            ):
                return Status(State.QUEUED, f"waiting for the retry of {job['Id']}")
        return Status(State.FAILED if state == "Failed" else State.CANCELLED, message or job.get("StopReason", ""))

    def explain(self, handle: Handle, known: Known) -> Status:
        status = super().explain(handle, known)
        if status.state is not State.FAILED or status.reason != known.status.reason or "time limit" in status.reason:
            return status
        ended = [
            each for each in self.api.pages("ListJobInstances", {"JobId": known.id}) if each["Status"].get("ExitCode")
        ]
        # 143 is a node that was stopped because of another.
        first = min(
            ended, key=lambda each: (each["Status"]["ExitCode"] == 143, each["Status"].get("EndTime", "")), default=None
        )
        if first is None:
            return status
        cause = f"node {first['Index']} of {known.id} exited with code {first['Status']['ExitCode']}"
        return replace(status, reason=f"{cause}; its last lines are on a mount that this machine does not have")

    def _here(self, handle: Handle) -> Handle:
        """With the output folder as this machine sees it."""
        folder = PurePosixPath(handle.output)
        mount = max((each for each in self.site["paths"] if folder.is_relative_to(each)), key=len, default=None)
        seen = (
            os.path.join(os.path.expanduser(self.site["paths"][mount]), folder.relative_to(mount)) if mount else folder
        )
        return replace(handle, output=str(seen))

    def evidence(self, handle: Handle) -> Status:
        return evidence(self._here(handle))

    def read_log(self, handle: Handle, path: Path, start: int) -> bytes | None:
        return super().read_log(handle, self._here(handle).output / path.relative_to(handle.output), start)

    def no_log(self, handle: Handle, path: Path) -> str:
        fix = "If this machine has that mount elsewhere, say where in `target.local_paths`."
        return f"The API has no logs, and this one is not here. It is {path} on the job's mount. {fix}"

    def queue(self, wanted: str) -> Document:
        """By id or by name. Empty if there is none."""
        by_id = list(self.api.pages("ListResourceQueues", {"Ids": [wanted]})) if wanted.startswith("q-") else []
        alike = by_id or [
            each for each in self.api.pages("ListResourceQueues", {"NameContains": wanted}) if each["Name"] == wanted
        ]
        if len(alike) > 1:
            raise TrainstackError(
                f"Several queues are called {wanted}. Give one's id: {', '.join(each['Id'] for each in alike)}."
            )
        return alike[0] if alike else {}

    def _body(self, job: Submission, marks: JobMetadata) -> tuple[Document, Document]:
        """The whole request, and its queue."""
        body: Document = create_job_body(job) | {"Description": marks.text()}
        wanted = json.loads(job.request)["queue"]
        if not (queue := self.queue(wanted)):
            names = [each["Name"] for each in self.api.pages("ListResourceQueues", {})]
            raise TrainstackError(
                f"There is no queue {wanted} in {self.site['region']}. {suggest(wanted, names, 'queues')}"
            )
        body["ResourceConfig"].setdefault("ResourceQueueId", queue["Id"])
        for role in body["ResourceConfig"]["Roles"]:
            role["Resource"].setdefault("ZoneId", next(iter(queue.get("ZoneIds", [])), None))
        return body, queue

    def rehearse(self, job: Submission, warn: Callable[[str], None], previewing: bool) -> None:
        request = json.loads(job.request)
        request_model("CreateJob", create_job_body(job))
        if previewing and request["own_queue"]:
            # The same update may create or enlarge it, and planning has compared the run with its size.
            warn("Skipped for runs in the stack's own queues: Volcengine's dry run, which `up` does before it submits.")
            return
        try:
            body, queue = self._body(job, JobMetadata.of(job, 0))
            needed, quota = gpus_of(request)[0], queue.get("QuotaCapability", {}).get("GpuCount")
            if quota is not None and needed > quota and not body["ResourceConfig"].get("Preemptible"):
                held = f"queue {queue['Name']} holds {quota:g}"
                cause = f"The run needs {count(needed, 'GPU')} and could never start: {held}."
                raise TrainstackError(f"{cause} Ask for fewer, or for more quota.")
            self.api.dry_run("CreateJob", body)
        except Unreachable as error:
            if not previewing:
                raise
            warn(f"{error} Skipped: Volcengine's dry run, and the check of the queue's quota.")

    def apply(self, job: Submission, previous: Submission | None) -> None:
        self._await_unsettled(job.ledger, job.handle.name)
        super().apply(job, previous)

    def withdraw(self, name: str, ledger: str) -> None:
        self._await_unsettled(ledger, name)
        super().withdraw(name, ledger)

    def submit(self, job: Submission, marks: JobMetadata) -> None:
        """There is no client token. So after a doubtful reply the job is looked for before it is sent again."""
        body, note = self._body(job, marks)[0], _notes() / f"{marks.ledger}-{marks.name}"
        note.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(3):
            note.write_text(marks.text())
            try:
                taken = self.api.call("CreateJob", body, once=True).get("Id")
            except Unanswered:
                taken = None
            if found := self._await_listed(marks, taken, _LISTED_SECONDS * (8 if taken else 1)):
                first, *twins = sorted(found, key=lambda known: known.details[0] == taken)
                for twin in twins:
                    self.cancel(twin)
                if first.marks != marks:
                    self.change(first, job, marks)
                note.unlink(missing_ok=True)
                return
            if taken:
                break
        raise Unanswered(
            "Volcengine may have taken the job, but does not list it. The next `pulumi up` adopts it if so."
        )

    def _await_listed(self, marks: JobMetadata, job_id: str | None, seconds: float) -> list[Known]:
        """The jobs of one submission, whichever `up` sent them, once the one with that id (or any) is among them."""
        deadline = time.monotonic() + seconds
        while True:
            found = [known for known in self.jobs(marks.name) if replace(known.marks, claim=marks.claim) == marks]
            if any(job_id in (None, known.details[0]) for known in found):
                return found
            if time.monotonic() > deadline:
                return []
            time.sleep(self.poll_seconds)

    def _await_unsettled(self, ledger: str, name: str = "*") -> None:
        """An `up` that was just killed on this machine may have sent a job that no list shows yet."""
        for note in _notes().glob(f"{ledger}-{name}"):
            with contextlib.suppress(FileNotFoundError):
                if marks := JobMetadata.parse(note.read_text()):
                    self._await_listed(marks, None, note.stat().st_mtime + _LISTED_SECONDS - time.time())
                note.unlink()

    def restarts(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
        """An update can set a priority, but not go back to the queue's default."""
        return super().restarts(before, after) or ("priority" in before and "priority" not in after)

    def change(self, known: Known, job: Submission, marks: JobMetadata) -> bool:
        wanted, seconds = json.loads(job.request)["body"], time_limit(job.scheduling)
        update: Document = {"Id": known.id, "Description": marks.text()}
        if marks.revision != known.marks.revision:
            priority = {key: value for key, value in wanted["ResourceConfig"].items() if key == "Priority"}
            update["ResourceConfig"] = priority | {"MaxRuntimeSeconds": int(seconds) if marks.time_limit else 0}
            update["RetryConfig"] = wanted.get("RetryConfig", {"MaxRetryTimes": 0})
        try:
            self.api.call("UpdateJob", update)
        except Refused:
            return False
        return True

    def cancel(self, known: Known) -> None:
        """A job that has just ended refuses. If a retry follows it, that is stopped in its turn."""
        try:
            self.api.call("StopJob", {"Id": known.id, "Reason": _OUR_REASON})
        except Refused:
            if self.api.call("GetJob", {"Id": known.id})["Status"]["State"] not in (
                "Stopping",
                "Stopped",
                "Failed",
                "Completed",
            ):
                raise

    def forget(self, known: Known) -> None:
        for job_id in known.details:
            with contextlib.suppress(Refused):  # A finished job that stays in the list does no harm.
                self.api.call("DeleteJob", {"Id": job_id})

    def clear_stack(self, stack_id: str, ledger: str, keep: Collection[str]) -> None:
        self._await_unsettled(ledger)
        super().clear_stack(stack_id, ledger, keep)
        for queue in list(self.api.pages("ListResourceQueues", {})):
            if queue.get("Description") == queue_mark(ledger) and queue["Name"] not in keep:
                self.api.call("DeleteResourceQueue", {"Id": queue["Id"]})

    def empty_queue(self, queue_id: str, ledger: str) -> None:
        """Of the stack's jobs that a killed `up` never recorded, since the ledger comes too late for those."""
        self._await_unsettled(ledger)
        inside = {each["Id"] for each in self.api.pages("ListJobs", {"ResourceQueueId": queue_id})}
        self._clear(
            [
                known
                for known in self.jobs("")
                if known.id in inside and known.marks.ledger == ledger and known.status.state.live
            ]
        )


def _notes() -> Path:
    return home() / "volcengine"


def queue_mark(ledger: str) -> str:
    return f"trainstack {ledger}"


def _age(status: Document, key: str) -> float:
    with contextlib.suppress(KeyError, ValueError, TypeError):
        return (datetime.now(UTC) - datetime.fromisoformat(status[key])).total_seconds()
    return 0


CLIENT = VolcengineScheduler
