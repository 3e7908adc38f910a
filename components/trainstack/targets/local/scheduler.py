"""Submits to, and looks into, the local scheduler."""

import contextlib
import functools
import hashlib
import json
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING

from trainstack.archives.runtime import compiled_runtime_zip, runtime_zip
from trainstack.common.errors import TrainstackError
from trainstack.common.files import link_or_copy, mark_output, replacing
from trainstack.planning.connection import Connection, JournalLocation
from trainstack.planning.manifest_format import updated_in_place
from trainstack.runs.journal import JournalStore
from trainstack.runs.model import Handle, JobDefinition, JobMetadata, Scheduling, Submission
from trainstack.runs.scheduler import Abilities, Scheduler, SchedulerJob
from trainstack.runs.status import INTERRUPTED, Cause, State, Status, status_from_folder
from trainstack.targets.local import channel, processes
from trainstack.targets.local.admission import Grant
from trainstack.targets.local.environment import Environment
from trainstack.targets.local.line import admit_alone
from trainstack.targets.local.spool import (
    JobFolder,
    LocalConnection,
    LocalRequest,
    Phase,
    Progress,
    RealGpu,
    Spool,
    SpooledJob,
)
from trainstack_trainer.node import devices, stored_metrics

if TYPE_CHECKING:
    from trainstack.runs.occupancy import Occupancy
    from trainstack.runs.usage import Evidence

Job = SchedulerJob[JobFolder]
_OWN_ARCHIVE = "code.tar.gz"
"""Each job has its own link to its archive, since the stack may replace the snapshot while the job waits."""
_CHANGED_IN_PLACE = {"priority", "time_limit", "retries", "emulate_gpus", "max_parallel"}
_IN_LINE = Status(State.QUEUED)
"""The status that a job's files give while it waits for the dispatcher. Only the dispatcher knows the reason."""
_STRANDED = (
    "it cannot start until `pulumi up` queues it again, since the local scheduler's processes were killed or the "
    "machine restarted"
)


def _needs_restart(before: Scheduling, after: Scheduling) -> bool:
    changes_devices = ("emulate_gpus" in before.terms) != ("emulate_gpus" in after.terms)
    return changes_devices or bool(before.differences(after) - _CHANGED_IN_PLACE)


class LocalScheduler(Scheduler[JobFolder]):
    """A run has one folder in the spool, which holds the job of its latest version."""

    abilities = Abilities(_needs_restart, updates_ended_jobs=True, limits_sweeps=True, sees_folders=True)
    poll_seconds = 0.05
    threads = 1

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

    def list_queues(self) -> "Occupancy":
        from trainstack.targets.local.occupancy import occupancy

        return occupancy(self.spool, self.list_jobs(None) if self.spool.path.is_dir() else ())

    def read_usage(self, since: float, now: float) -> "Evidence":
        from trainstack.targets.local.usage import evidence

        return evidence(self.spool, self.list_jobs(None) if self.spool.path.is_dir() else (), now)

    def read_folder(self, handle: Handle) -> Status:
        return status_from_folder(handle.output, handle.fingerprint)

    def describe(self, handle: Handle, job: Job) -> Status:
        """The supervisor's word counts, unless it ended without saying how the job did."""
        status = self._status_in_line(handle, job.native) if job.status is _IN_LINE else job.status
        if status.state is State.LOST or status.needs_new_job:
            folder = self.read_folder(handle)
            return folder if folder.state is State.COMPLETED else replace(status, metrics=folder.metrics)
        return replace(status, metrics=stored_metrics.latest_metrics(handle.output, handle.fingerprint))

    def describe_absent(self, handle: Handle, others: Sequence[Job]) -> Status:
        status = self.read_folder(handle)
        if status.state is not State.COMPLETED and self.is_elsewhere(handle):
            return Status(State.LOST)  # A failure in a shared folder may be one that the other machine is retrying.
        # An `up` that was killed may have put another version of the run in its place, or emptied its folder for one.
        is_displaced = bool(others) or self.spool.folder(handle.name).path.is_dir()
        return INTERRUPTED if status.state is State.LOST and is_displaced else status

    def lock(self, name: str, ledger: str) -> contextlib.AbstractContextManager[object]:
        return self.spool.lock(f"job-{name}")

    def stage(self, submission: Submission, metadata: JobMetadata) -> None:
        address = self.archive_of(submission.definition)
        if address and self.has_lost_archive(address) and not self._own_archive(submission.handle):
            raise TrainstackError(f"The run's code is no longer in {self.spool.path / address}. Unfreeze or change it.")

    def submit(self, submission: Submission, metadata: JobMetadata) -> None:
        handle, folder = submission.handle, self.spool.folder(submission.handle.name)
        if self._holds(folder, handle):
            folder.set_progress(Progress(Phase.WITHDRAWN, tries=folder.progress().tries))
        else:
            self._empty(folder)
        folder.path.mkdir(parents=True, exist_ok=True)
        job = self._spooled(folder, submission, None)
        folder.set_job(job)
        mark_output(Path(handle.output))
        self._enter_line(folder, job, Environment.of_submitter(submission.definition.secrets or {}))

    def update(self, job: Job, submission: Submission, metadata: JobMetadata) -> bool:
        folder = job.native
        with self.spool.changing([folder.name]):
            if submission.definition.scheduling.max_parallel and _admits_itself(folder):
                return False
            folder.set_job(self._spooled(folder, submission, folder.job()))
        channel.wake(self.spool)
        return True

    def cancel(self, job: Job) -> None:
        self._stop([job.native])

    def stop(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """Cancelling waits by itself.

        A job that has ended is cancelled too, for what may have outlived its supervisor.
        """
        self._stop([job.native for job in jobs])
        return jobs

    def stop_waiting(self, jobs: Sequence[Job]) -> None:
        """The runs' own locks are not held, so a job that has taken the place of a listed one is left alone."""
        listed = {job.native: (job.id, job.metadata.ledger, job.metadata.claim) for job in jobs}

        def is_still_there(folder: JobFolder) -> bool:
            job = folder.job()
            return job is not None and (job.handle.id, job.ledger, job.claim) == listed[folder]

        self._stop(list(listed), only_if=is_still_there)

    def forget(self, job: Job) -> None:
        self._discard(job.native)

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
        with self.spool.lock("admission"):
            for path in self.spool.path.glob("runtimes/*"):
                if path.stat().st_nlink == 1:
                    path.unlink()

    def journal_stores(self, stack_id: str, location: JournalLocation | None) -> Sequence[JournalStore]:
        """There is no store but the one on this machine, which the journal has on every target."""
        return ()

    def archive_of(self, definition: JobDefinition) -> str | None:
        code = LocalRequest.load(json.loads(definition.request)).manifest["code"]
        return code["archive"] if code else None

    def store_archive(self, address: str, stream: IO[bytes], private: bool = False) -> str:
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

    def _spooled(self, folder: JobFolder, submission: Submission, updated: SpooledJob | None) -> SpooledJob:
        """The job to be written. `updated` is the one that is changed in place, if it is not submitted anew."""
        definition, earlier, now = submission.definition, updated or folder.job(), time.time()
        request = LocalRequest.load(json.loads(definition.request))
        manifest = {**request.manifest, **submission.folder_keys()}
        if updated:
            manifest = updated_in_place(updated.manifest, manifest)
        if manifest["code"]:
            own = folder.path / _OWN_ARCHIVE
            if not own.exists():
                link_or_copy(self.spool.path / manifest["code"]["archive"], own)
            manifest["code"] = manifest["code"] | {"archive": str(own)}
        queue = self.spool.queue(request.queue) if request.queue else None
        keeps_limit = updated and updated.scheduling.max_parallel == definition.scheduling.max_parallel
        return SpooledJob(
            **vars(replace(request, manifest=manifest, queue=queue.name if queue else request.queue)),
            handle=submission.handle,
            ledger=definition.ledger,
            claim=submission.claim,
            host=self.origin(),
            scheduling=definition.scheduling,
            submitted=earlier.submitted if earlier else now,  # A run that resumes keeps its place in line.
            sweep=definition.sweep,
            limited_since=updated.limited_since if updated and keeps_limit else now,
            real_gpus=updated.real_gpus if updated else _real_gpus(request, definition.scheduling),
        )

    def _enter_line(self, folder: JobFolder, job: SpooledJob, environment: Environment) -> None:
        """Starts the job if nothing waits and there is room, and otherwise leaves it to the dispatcher."""
        wants_nothing = not (job.queue or job.gpus or (job.sweep and job.scheduling.max_parallel))
        with self.spool.changing([folder.name]):
            self._link_runtime(folder)
            (folder.path / "stop").unlink(missing_ok=True)
            token = Progress.new_token(environment.key)
            folder.set_progress(Progress(Phase.QUEUED, tries=folder.progress().tries, token=token))
            grant = Grant() if wants_nothing else admit_alone(self.spool, folder.name)
            if grant:
                with contextlib.closing(grant):
                    supervisor = processes.start(self.spool, folder, grant, environment, subprocess.PIPE)
        if grant is None:
            channel.offer(self.spool, environment)
            return
        if supervisor:
            supervisor.communicate()
        if folder.progress().starting:
            raise TrainstackError(f"The job's supervisor did not start. See {folder.log}.")

    def _link_runtime(self, folder: JobFolder) -> None:
        shared = self.spool.path / "runtimes" / _runtime_name()
        if not shared.exists():
            with replacing(shared) as stream:
                stream.write(compiled_runtime_zip())
        (folder.path / "runtime.zip").unlink(missing_ok=True)
        link_or_copy(shared, folder.path / "runtime.zip")

    def _status_in_line(self, handle: Handle, folder: JobFolder) -> Status:
        """The status of a job that was waiting for the dispatcher when it was listed."""
        progress = folder.progress()
        if self.is_elsewhere(handle) and channel.has_dispatcher(self.spool):
            return Status(State.QUEUED, f"waiting on {handle.origin}")
        reason = channel.why_waiting(self.spool, folder.name, progress.environment or "")
        # The dispatcher also knows nothing of a job that it has just started.
        if reason is None and (status := _status(folder)) is not _IN_LINE:
            return status
        if reason is None:
            return Status(State.QUEUED, folder.progress().reason or _STRANDED, cause=Cause.LAUNCH_FAILED, stuck=True)
        return Status(State.QUEUED, reason)

    def _stop(self, folders: Sequence[JobFolder], only_if: Callable[[JobFolder], bool] = lambda _: True) -> None:
        """Returns when nothing of these jobs runs. One that was live ends as withdrawn, unless it completes first."""
        if any(map(_needs_telling, folders)):
            with self.spool.changing(folder.name for folder in folders):
                folders = list(filter(only_if, folders))
                for folder in filter(_needs_telling, folders):
                    (folder.path / "stop").touch()
            channel.wake(self.spool)
        for folder in folders:
            processes.await_stop(folder)

    def _discard(self, folder: JobFolder) -> None:
        self._empty(folder)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder.path)

    def _empty(self, folder: JobFolder) -> None:
        """Stops the folder's job and removes its files. The folder stays, as a sign that the job did not vanish."""
        if folder.path.exists():
            self._stop([folder])
            (folder.path / "request.json").unlink(missing_ok=True)
            for path in folder.path.iterdir():
                path.unlink(missing_ok=True)
            self.spool.unmark("supervised", folder.name)


def _status(folder: JobFolder) -> Status:
    # In this order, a supervisor that ends between the two looks is not taken for one that was killed.
    is_alive, progress = folder.is_alive(), folder.progress()
    if progress.needs_dispatcher(is_alive):
        return INTERRUPTED if folder.is_told_to_stop() else _IN_LINE
    if progress.phase in (Phase.SUBMITTING, Phase.WITHDRAWN):
        return Status(State.QUEUED, progress.reason) if is_alive else INTERRUPTED
    if progress.phase in (Phase.QUEUED, Phase.RUNNING) and not (is_alive or folder.is_alive()):
        if folder.progress() != progress:  # It has both started and ended since the first look.
            return _status(folder)
        if folder.is_told_to_stop():
            return INTERRUPTED
        return Status(State.LOST, "its supervisor was killed or found the disk full, or the machine restarted")
    return Status(State(progress.phase.value), progress.reason)


def _needs_telling(folder: JobFolder) -> bool:
    """Whether the job is live and has not been told to stop. In this order, one that is just starting is not missed."""
    return not folder.is_told_to_stop() and (folder.progress().needs_dispatcher(is_alive=False) or folder.is_alive())


def _admits_itself(folder: JobFolder) -> bool:
    """Whether the job waits with a supervisor of an earlier release, which knows nothing of `max_parallel`."""
    progress = folder.progress()
    return progress.environment is None and progress.phase in (Phase.SUBMITTING, Phase.QUEUED) and folder.is_alive()


def _real_gpus(request: LocalRequest, scheduling: Scheduling) -> tuple[RealGpu, ...]:
    found = devices.real_gpus(scheduling.gpu_type) if request.gpus and not request.emulate_gpus else []
    return tuple(RealGpu(gpu.selector, str(lock)) for gpu, lock in zip(found, devices.gpu_locks(found), strict=True))


@functools.cache
def _runtime_name() -> str:
    return f"{hashlib.sha256(runtime_zip()).hexdigest()[:16]}.zip"
