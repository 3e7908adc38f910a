"""Submits and follows ML Platform jobs."""

import contextlib
import io
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from trainstack.archives import bucket
from trainstack.common.errors import TrainstackError, Unreachable, count, suggest
from trainstack.common.files import home
from trainstack.common.poll import poll_until
from trainstack.common.records import Document
from trainstack.common.units import format_duration
from trainstack.planning.connection import Connection, JournalLocation
from trainstack.runs.journal import FolderStore, JournalStore
from trainstack.runs.model import Handle, JobDefinition, JobMetadata, Scheduling, Submission
from trainstack.runs.scheduler import Abilities, Scheduler, SchedulerJob, Warn
from trainstack.runs.status import INTERRUPTED, Cause, State, Status, status_from_folder, timed_out
from trainstack.targets.volcengine.api import Api, Refused, Unanswered, request_model
from trainstack.targets.volcengine.payload import create_job_body, store_keys
from trainstack.targets.volcengine.stored import VolcengineConnection, VolcengineRequest

Job = SchedulerJob[list[str]]
"""A retry is a new job, so one of ours is a chain. `native` has its ids, first to latest."""

_STOPPED_BY_US = "Stopped by trainstack"
"""The reason that we give when we stop a job. It is stored, so it must not be reworded."""
_LISTED_SECONDS = 15  # How long a job that was accepted may take to show in a list.
_RETRY_SECONDS = 120  # How long after its interval a retry may take to appear.
_STATES = {"Running": State.RUNNING, "Stopping": State.RUNNING, "Completed": State.COMPLETED}
_STOPPED_BY_PEER = 143


def _needs_restart(before: Scheduling, after: Scheduling) -> bool:
    """An update can set a priority, but not go back to the queue's default."""
    loses_priority = before.priority is not None and after.priority is None
    return loses_priority or bool(before.differences(after) - {"priority", "time_limit", "retries"})


class VolcengineScheduler(Scheduler[list[str]]):
    abilities = Abilities(_needs_restart, access_keys=("endpoint", "paths"))

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._settings = VolcengineConnection.load(connection.values)
        self.api = Api(self._settings.region, self._settings.endpoint)

    def prepare(self) -> None:
        self.api.call("ListJobs", {"PageNumber": 1, "PageSize": 10})

    def list_jobs(self, name: str | None) -> list[Job]:
        """Each chain of retries is followed to its latest job. Only a list can show that a job is gone."""
        listed = {each["Id"]: each for each in self.api.pages("ListJobs", {"NameContains": name} if name else {})}
        chains: dict[str, list[Document]] = {}
        for each in listed.values():
            chains.setdefault(each.get("InitialId") or each["Id"], []).append(each)
        found = []
        for chain in chains.values():
            chain.sort(key=lambda each: each["Status"].get("RetriedTimes", 0))
            metadata = next(
                filter(None, (JobMetadata.parse(each.get("Description")) for each in reversed(chain))), None
            )
            if metadata and name in (None, metadata.name):
                ids = [each["Id"] for each in chain]
                while (later := chain[-1].get("LatestRetriedId")) and later not in ids:
                    chain.append(self.api.call("GetJob", {"Id": later}))
                    ids.append(later)
                found.append(SchedulerJob(ids[-1], metadata, self._status(chain[-1], metadata), ids))
        return found

    def _status(self, job: Document, metadata: JobMetadata) -> Status:
        status, limit = job["Status"], job.get("ResourceConfig", {}).get("MaxRuntimeSeconds")
        state, message = status["State"], status.get("Message", "")
        is_stopped_by_us = job.get("StopReason") == _STOPPED_BY_US
        if state not in ("Failed", "Stopped"):
            ours = _STATES.get(state, State.QUEUED)
            reason = f"{state.lower()} as {job['Id']}: {message}".rstrip(": ") if ours is State.QUEUED else ""
            return Status(
                ours, reason, cause=Cause.STOPPED_BY_UPDATE if state == "Stopping" and is_stopped_by_us else None
            )
        if is_stopped_by_us:
            return INTERRUPTED
        if state == "Stopped" and limit and _age(status, "StartTime") - _age(status, "EndTime") >= limit - 1:
            return timed_out(format_duration(limit))
        retriable = state == "Failed" or status.get("RetryTrigger") or job["ResourceConfig"].get("Preemptible")
        if retriable and status.get("RetriedTimes", 0) < metadata.retries:
            retry = self.api.call("GetJob", {"Id": job["Id"]}).get("RetryConfig", {})
            if (
                retry.get("MaxRetryTimes")
                and _age(status, "EndTime") < retry.get("IntervalSeconds", 0) + _RETRY_SECONDS
            ):
                return Status(State.QUEUED, f"waiting for the retry of {job['Id']}")
        return Status(State.FAILED if state == "Failed" else State.CANCELLED, message or job.get("StopReason", ""))

    def describe(self, handle: Handle, job: Job) -> Status:
        """Where the output folder does not explain a failure, the instances' exit codes do."""
        status = super().describe(handle, job)
        if status.state is not State.FAILED or status.cause is not None:
            return status
        ended = [
            each for each in self.api.pages("ListJobInstances", {"JobId": job.id}) if each["Status"].get("ExitCode")
        ]
        if not ended:
            return status
        first = min(
            ended, key=lambda each: (each["Status"]["ExitCode"] == _STOPPED_BY_PEER, each["Status"].get("EndTime", ""))
        )
        cause = f"node {first['Index']} of {job.id} exited with code {first['Status']['ExitCode']}"
        return replace(status, reason=f"{cause}; its last lines are on a mount that this machine does not have")

    def _on_this_machine(self, path_on_nodes: str | Path) -> Path:
        path, mounts = PurePosixPath(path_on_nodes), self._settings.paths
        mount = max((each for each in mounts if path.is_relative_to(each)), key=len, default=None)
        return Path(os.path.expanduser(mounts[mount]), path.relative_to(mount)) if mount else Path(path)

    def read_folder(self, handle: Handle) -> Status:
        return status_from_folder(str(self._on_this_machine(handle.output)), handle.fingerprint)

    def read_file(self, handle: Handle, path: Path, start: int) -> bytes | None:
        return super().read_file(handle, self._on_this_machine(path), start)

    def explain_missing_log(self, handle: Handle, path: Path) -> str:
        fix = "If this machine has that mount elsewhere, say where in `target.local_paths`."
        return f"The API has no logs, and this one is not here. It is {path} on the job's mount. {fix}"

    def queue(self, wanted: str) -> Document:
        """The queue with this id or name. It is empty if there is none."""
        by_id = list(self.api.pages("ListResourceQueues", {"Ids": [wanted]})) if wanted.startswith("q-") else []
        alike = by_id or [
            each for each in self.api.pages("ListResourceQueues", {"NameContains": wanted}) if each["Name"] == wanted
        ]
        if len(alike) > 1:
            ids = ", ".join(each["Id"] for each in alike)
            raise TrainstackError(f"Several queues are called {wanted}. Give one's id: {ids}.")
        return alike[0] if alike else {}

    def _create_job_request(self, submission: Submission, metadata: JobMetadata) -> tuple[Document, Document]:
        """The whole request, and its queue."""
        body: Document = create_job_body(submission) | {"Description": metadata.text()}
        wanted = VolcengineRequest.of(submission.definition).queue or ""
        if not (queue := self.queue(wanted)):
            hint = suggest(wanted, [each["Name"] for each in self.api.pages("ListResourceQueues", {})], "queues")
            raise TrainstackError(f"There is no queue {wanted} in {self._settings.region}. {hint}")
        body["ResourceConfig"].setdefault("ResourceQueueId", queue["Id"])
        for role in body["ResourceConfig"]["Roles"]:
            role["Resource"].setdefault("ZoneId", next(iter(queue.get("ZoneIds", [])), None))
        return body, queue

    def dry_run(self, submission: Submission, warn: Warn, previewing: bool) -> None:
        definition, request = submission.definition, VolcengineRequest.of(submission.definition)
        request_model("CreateJob", create_job_body(submission))
        if previewing and not self._has_store(definition.journal):
            fix = "To share it with other machines, set `target.code_store`, or mount the run's storage here."
            warn(f"The stack's journal is kept on this machine, in {home() / 'journal'}. {fix}")
        if previewing and request.own_queue:
            # The same update may create or enlarge the queue, and planning has compared the run with its size.
            warn("Skipped for runs in the stack's own queues: Volcengine's dry run, which `up` does before it submits.")
            return
        try:
            budget = self.abilities.budget(definition.scheduling)
            metadata = JobMetadata.of(submission.handle, definition.ledger, submission.claim, budget, 0)
            body, queue = self._create_job_request(submission, metadata)
            needed, quota = request.gpus().total, queue.get("QuotaCapability", {}).get("GpuCount")
            if quota is not None and needed > quota and not body["ResourceConfig"].get("Preemptible"):
                held = f"queue {queue['Name']} holds {quota:g}"
                cause = f"The run needs {count(needed, 'GPU')} and could never start: {held}."
                raise TrainstackError(f"{cause} Ask for fewer, or for more quota.")
            self.api.dry_run("CreateJob", body)
        except Unreachable as error:
            if not previewing:
                raise
            warn(f"{error} Skipped: Volcengine's dry run, and the check of the queue's quota.")

    @contextlib.contextmanager
    def lock(self, name: str, ledger: str) -> Iterator[None]:
        self._await_pending(ledger, name)
        yield

    def _await_pending(self, ledger: str, name: str = "*") -> None:
        """An `up` that was just killed on this machine may have sent a job that no list shows yet. It left a note."""
        for note in _pending_notes().glob(f"{ledger}-{name}"):
            with contextlib.suppress(FileNotFoundError):
                if metadata := JobMetadata.parse(note.read_text()):
                    self._await_listed(metadata, None, note.stat().st_mtime + _LISTED_SECONDS - time.time())
                note.unlink()

    def submit(self, submission: Submission, metadata: JobMetadata) -> None:
        """The API has no idempotency token. So after a doubtful reply the job is looked for before it is sent again."""
        body = self._create_job_request(submission, metadata)[0]
        note = _pending_notes() / f"{metadata.ledger}-{metadata.name}"
        note.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(3):
            note.write_text(metadata.text())
            try:
                taken = self.api.call("CreateJob", body, once=True).get("Id")
            except Unanswered:
                taken = None
            if found := self._await_listed(metadata, taken, _LISTED_SECONDS * (8 if taken else 1)):
                first, *duplicates = sorted(found, key=lambda job: job.native[0] == taken)
                for duplicate in duplicates:
                    self.cancel(duplicate)
                if first.metadata != metadata:
                    self.update(first, submission, metadata)
                note.unlink(missing_ok=True)
                return
            if taken:
                break
        raise Unanswered(
            "Volcengine may have taken the job, but does not list it. The next `pulumi up` adopts it if so."
        )

    def _await_listed(self, metadata: JobMetadata, job_id: str | None, seconds: float) -> list[Job]:
        """The jobs of one submission, whichever `up` sent them, once the one with that id (or any) is among them."""

        def listed() -> list[Job]:
            found = [job for job in self.jobs(metadata.name) if replace(job.metadata, claim=metadata.claim) == metadata]
            return found if any(job_id in (None, job.native[0]) for job in found) else []

        return poll_until(listed, seconds=seconds, pause=self.poll_seconds) or []

    def update(self, job: Job, submission: Submission, metadata: JobMetadata) -> bool:
        update: Document = {"Id": job.id, "Description": metadata.text()}
        if metadata.revision != job.metadata.revision:
            wanted, scheduling = VolcengineRequest.of(submission.definition).body, submission.definition.scheduling
            priority = {key: value for key, value in wanted["ResourceConfig"].items() if key == "Priority"}
            update["ResourceConfig"] = priority | {"MaxRuntimeSeconds": scheduling.limit_seconds or 0}
            update["RetryConfig"] = wanted.get("RetryConfig", {"MaxRetryTimes": 0})
        try:
            self.api.call("UpdateJob", update)
        except Refused:
            return False
        return True

    def cancel(self, job: Job) -> None:
        """Volcengine refuses to stop a job that has just ended."""
        try:
            self.api.call("StopJob", {"Id": job.id, "Reason": _STOPPED_BY_US})
        except Refused:
            state = self.api.call("GetJob", {"Id": job.id})["Status"]["State"]
            if state not in ("Stopping", "Stopped", "Failed", "Completed"):
                raise

    def forget(self, job: Job) -> None:
        for job_id in job.native:
            with contextlib.suppress(Refused):  # A finished job that stays in the list does no harm.
                self.api.call("DeleteJob", {"Id": job_id})

    def clear_stack(
        self, stack_id: str, ledger: str, keep: Collection[str], keep_archives: Collection[str] = ()
    ) -> None:
        self._await_pending(ledger)
        super().clear_stack(stack_id, ledger, keep)
        for queue in list(self.api.pages("ListResourceQueues", {})):
            if queue.get("Description") == queue_description(ledger) and queue["Name"] not in keep:
                self.api.call("DeleteResourceQueue", {"Id": queue["Id"]})

    def empty_queue(self, queue_id: str, ledger: str, keep: Collection[str]) -> None:
        """Stops the stack's jobs that a killed `up` never recorded. The ledger's own clean-up comes too late."""
        self._await_pending(ledger)
        inside = {each["Id"] for each in self.api.pages("ListJobs", {"ResourceQueueId": queue_id})}
        self.remove_all(
            ledger, lambda job: job.id in inside and job.status.state.live and job.metadata.name not in keep
        )

    def journal_stores(self, stack_id: str, location: JournalLocation | None) -> Sequence[JournalStore]:
        """The bucket comes first, since every machine sees the same one."""
        stores: list[JournalStore] = []
        if location and location.bucket:
            stores.append(_BucketStore(location))
        if location and location.folder and location.mount and self._on_this_machine(location.mount).is_dir():
            stores.append(FolderStore(self._on_this_machine(location.folder), mode=0o644))
        return stores

    def _has_store(self, location: JournalLocation | None) -> bool:
        return bool(self.journal_stores("", location))

    def archive_of(self, definition: JobDefinition) -> str | None:
        """For an archive in a bucket, its URL, which ends in its key. Else a name that follows from its content."""
        code = VolcengineRequest.of(definition).manifest["code"]
        if not code:
            return None
        return unquote(code["url"]) if "url" in code else f"inline-{code['digest']}"

    def bucket_keys(self, given: Mapping[str, str] | None) -> Mapping[str, str]:
        return store_keys(given)

    def archives_in_use(self, stack_id: str, ledger: str) -> Collection[str] | None:
        """A job does not say which archive it has, so all stay while the stack has a job that is live."""
        return (
            None if any(job.status.state.live and job.metadata.ledger == ledger for job in self.list_jobs(None)) else ()
        )


class _BucketStore(JournalStore):
    def __init__(self, location: JournalLocation) -> None:
        self._bucket, self._prefix, self._keys = location.bucket or {}, location.prefix, dict(location.keys or {})

    def read(self, name: str | None) -> Iterable[str]:
        prefix = f"{self._prefix}/{name}/" if name else f"{self._prefix}/"
        return [content.decode() for content in bucket.read_all(self._bucket, store_keys(self._keys), prefix)]

    def write(self, name: str, key: str, text: str) -> None:
        bucket.upload(
            self._bucket, store_keys(self._keys), f"{self._prefix}/{name}/{key}.json", io.BytesIO(text.encode())
        )


def _pending_notes() -> Path:
    return home() / "volcengine"


def queue_description(ledger: str) -> str:
    """It tells which stack a queue belongs to."""
    return f"trainstack {ledger}"


def _age(status: Document, key: str) -> float:
    """The seconds since one of the times in a job's status, or 0 if it has none."""
    with contextlib.suppress(KeyError, ValueError, TypeError):
        return (datetime.now(UTC) - datetime.fromisoformat(status[key])).total_seconds()
    return 0
