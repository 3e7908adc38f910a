"""Submits to, and looks into, the local scheduler."""

import contextlib
import json
import shutil
import socket
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from trainstack.archives.runtime import runtime_zip
from trainstack.common.errors import TrainstackError
from trainstack.common.files import link_or_copy, mark_output, replacing
from trainstack.planning.connection import Connection, JournalLocation
from trainstack.runs.journal import JournalStore
from trainstack.runs.model import Handle, JobDefinition, JobMetadata, Scheduling, Submission
from trainstack.runs.scheduler import Abilities, Scheduler, SchedulerJob
from trainstack.runs.status import INTERRUPTED, State, Status, status_from_folder
from trainstack.targets.local import processes
from trainstack.targets.local.spool import JobFolder, LocalConnection, LocalRequest, Phase, Progress, Spool, SpooledJob
from trainstack_trainer.node import records

Job = SchedulerJob[JobFolder]
_OWN_ARCHIVE = "code.tar.gz"
"""Each job has its own link to its archive, since the stack may replace the snapshot while the job waits."""


def _needs_restart(before: Scheduling, after: Scheduling) -> bool:
    changes_devices = ("emulate_gpus" in before.terms) != ("emulate_gpus" in after.terms)
    return changes_devices or bool(before.differences(after) - {"priority", "time_limit", "retries", "emulate_gpus"})


class LocalScheduler(Scheduler[JobFolder]):
    """A run has one folder in the spool, which holds the job of its latest version."""

    abilities = Abilities(_needs_restart, updates_ended_jobs=True)
    poll_seconds = 0.05

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.spool = Spool(Path(LocalConnection.load(connection.values).spool))

    def prepare(self) -> None:
        self.spool.create()

    def origin(self) -> str:
        return socket.gethostname()

    def list_jobs(self, name: str | None) -> list[Job]:
        self.spool.require()
        found = []
        for folder in self.spool.folders() if name is None else [self.spool.folder(name)]:
            if job := folder.job():
                handle, budget = replace(job.handle, revision=job.scheduling.revision), self.abilities.budget
                metadata = JobMetadata.of(handle, job.ledger, job.claim, budget(job.scheduling), 0)
                metadata = replace(metadata, output=handle.output)
                found.append(SchedulerJob(handle.id, metadata, _status(folder), folder, job.scheduling))
        return found

    def read_folder(self, handle: Handle) -> Status:
        return status_from_folder(handle.output, handle.fingerprint)

    def describe(self, handle: Handle, job: Job) -> Status:
        """The supervisor's word counts, unless it ended without saying how the job did."""
        if job.status.state is State.LOST or job.status.needs_new_job:
            folder = self.read_folder(handle)
            return folder if folder.state is State.COMPLETED else replace(job.status, metrics=folder.metrics)
        return replace(job.status, metrics=records.latest_metrics(handle.output, handle.fingerprint))

    def describe_absent(self, handle: Handle, others: Sequence[Job]) -> Status:
        status = self.read_folder(handle)
        if status.state is not State.COMPLETED and self.is_elsewhere(handle):
            return Status(State.LOST)  # A failure in a shared folder may be one that the other machine is retrying.
        # An `up` that was killed may have put another version of the run in its place.
        return INTERRUPTED if status.state is State.LOST and others else status

    def lock(self, name: str, ledger: str) -> contextlib.AbstractContextManager[object]:
        return self.spool.lock(f"job-{name}")

    def stage(self, submission: Submission, metadata: JobMetadata) -> None:
        address = self.archive_of(submission.definition)
        if address and self.has_lost_archive(address) and not self._own_archive(submission.handle):
            raise TrainstackError(f"The run's code is no longer in {self.spool.path / address}. Unfreeze or change it.")

    def submit(self, submission: Submission, metadata: JobMetadata) -> None:
        handle, folder = submission.handle, self.spool.folder(submission.handle.name)
        if not self._holds(folder, handle):
            _discard(folder)
        folder.set_progress(Progress(Phase.WITHDRAWN, tries=folder.progress().tries))
        self._write_job(folder, submission)
        mark_output(Path(handle.output))
        (folder.path / "runtime.zip").write_bytes(runtime_zip())
        processes.start(self.spool, folder, submission.definition.secrets or {})

    def update(self, job: Job, submission: Submission, metadata: JobMetadata) -> bool:
        self._write_job(job.native, submission)
        return True

    def cancel(self, job: Job) -> None:
        processes.stop(job.native)

    def stop(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """Cancelling waits by itself.

        A job that has ended is cancelled too, for what may have outlived its supervisor.
        """
        for job in jobs:
            self.cancel(job)
        return jobs

    def forget(self, job: Job) -> None:
        _discard(job.native)

    def clear_stack(
        self, stack_id: str, ledger: str, keep: Collection[str], keep_archives: Collection[str] = ()
    ) -> None:
        super().clear_stack(stack_id, ledger, keep)
        for queue in self.spool.queues():
            if queue.ledger == ledger and queue.name not in keep:
                self.spool.remove_queue(queue.name)
        archives = self.spool.path / "snapshots" / stack_id
        for path in archives.glob("*"):
            if path.relative_to(self.spool.path).as_posix() not in keep_archives:
                path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            archives.rmdir()

    def journal_stores(self, stack_id: str, location: JournalLocation | None) -> Sequence[JournalStore]:
        """None but this machine's, which every journal has."""
        return ()

    def archive_of(self, definition: JobDefinition) -> str | None:
        code = LocalRequest.load(json.loads(definition.request)).manifest["code"]
        return code["archive"] if code else None

    def store_archive(self, address: str, stream: IO[bytes]) -> str:
        self.spool.require()
        with replacing(self.spool.path / address) as stored:
            shutil.copyfileobj(stream, stored)
        return ""

    def has_lost_archive(self, address: str) -> bool:
        return self.spool.path.is_dir() and not (self.spool.path / address).exists()

    def restore_archive(self, definition: JobDefinition) -> None:
        address, own = self.archive_of(definition), self._own_archive(definition.handle())
        if address and own and self.has_lost_archive(address):
            (self.spool.path / address).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(own, self.spool.path / address)

    def discard_archive(self, address: str) -> None:
        self.spool.require()
        (self.spool.path / address).unlink(missing_ok=True)

    def _holds(self, folder: JobFolder, handle: Handle) -> bool:
        """Whether the folder has this version of the run."""
        job = folder.job()
        return job is not None and (job.handle.fingerprint, job.handle.output) == (handle.fingerprint, handle.output)

    def _own_archive(self, handle: Handle) -> Path | None:
        folder = self.spool.folder(handle.name)
        return (
            folder.path / _OWN_ARCHIVE
            if self._holds(folder, handle) and (folder.path / _OWN_ARCHIVE).exists()
            else None
        )

    def _write_job(self, folder: JobFolder, submission: Submission) -> None:
        definition, earlier = submission.definition, folder.job()
        request = LocalRequest.load(json.loads(definition.request))
        manifest = {**request.manifest, "output": submission.handle.output}
        if manifest["code"]:
            own = folder.path / _OWN_ARCHIVE
            if not own.exists():
                link_or_copy(self.spool.path / manifest["code"]["archive"], own)
            manifest["code"] = manifest["code"] | {"archive": str(own)}
        queue = self.spool.queue(request.queue) if request.queue else None
        job = SpooledJob(
            **vars(replace(request, manifest=manifest, queue=queue.name if queue else request.queue)),
            handle=submission.handle,
            ledger=definition.ledger,
            claim=submission.claim,
            host=self.origin(),
            scheduling=definition.scheduling,
            submitted=earlier.submitted if earlier else time.time(),  # A run that resumes keeps its place in line.
        )
        folder.set_job(job)


def _status(folder: JobFolder) -> Status:
    # In this order, a supervisor that ends between the two looks is not taken for one that was killed.
    is_alive, progress = folder.is_alive(), folder.progress()
    if progress.phase in (Phase.SUBMITTING, Phase.WITHDRAWN):
        return Status(State.QUEUED, progress.reason) if is_alive else INTERRUPTED
    if progress.phase in (Phase.QUEUED, Phase.RUNNING) and not (is_alive or folder.is_alive()):
        if folder.is_told_to_stop():
            return INTERRUPTED
        return Status(State.LOST, "its supervisor was killed or found the disk full, or the machine restarted")
    return Status(State(progress.phase.value), progress.reason)


def _discard(folder: JobFolder) -> None:
    if folder.path.exists():
        processes.stop(folder)
        (folder.path / "request.json").unlink(missing_ok=True)
        shutil.rmtree(folder.path)
