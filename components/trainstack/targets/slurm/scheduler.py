"""Submits and follows Slurm jobs."""

import base64
import json
import math
import os
import re
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from trainstack.archives.runtime import runtime_zip
from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.common.records import refuse_newer
from trainstack.planning.connection import Connection, JournalLocation
from trainstack.runs.journal import JournalStore
from trainstack.runs.model import Budget, Handle, JobDefinition, JobMetadata, Submission
from trainstack.runs.scheduler import Abilities, Scheduler, SchedulerJob, Warn
from trainstack.runs.status import Cause, State, Status, held_back
from trainstack.targets.slurm.agent import REGISTRY_FORMAT
from trainstack.targets.slurm.limits import check_limits
from trainstack.targets.slurm.registry import Dependency, Entry, FolderContent, Survey, job_status
from trainstack.targets.slurm.resource_request import SlurmRequest, script_directives
from trainstack.targets.slurm.shell import Shell

Job = SchedulerJob[Entry]


@dataclass
class _Cluster:
    """What all threads of this process share about one cluster."""

    survey: Survey | None = None
    jobs: dict[str, list[Job]] = field(default_factory=dict)
    """Those of the survey, by the names of their runs."""
    survey_began: float = -math.inf
    survey_ended: float = -math.inf
    surveying: threading.Lock = field(default_factory=threading.Lock)
    last_cancelled: float | None = None
    tested_scripts: set[str] = field(default_factory=set)
    testing: threading.Lock = field(default_factory=threading.Lock)
    per_thread: threading.local = field(default_factory=threading.local)


_clusters: dict[str, _Cluster] = {}


class SlurmScheduler(Scheduler[Entry]):
    abilities = Abilities(
        needs_restart=lambda before, after: bool(before.differences(after) - {"priority", "time_limit", "retries"}),
        access_keys=("host", "ssh_config", "python"),
        continuations=lambda scheduling: int(scheduling.options("slurm").get("continuations", 0)),
    )
    survey_seconds = 1.0
    """How long one survey serves."""
    cancel_again_seconds = 6.0
    """The controller saves its state up to five seconds after a change, and a crash before that undoes the change."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.shell = Shell(connection)
        self._cluster = _clusters.setdefault(self.shell.host, _Cluster())

    def prepare(self) -> None:
        self._survey()

    def origin(self) -> str:
        return self.shell.host

    def _survey(self) -> Survey:
        """One survey serves every run, so that a large stack does not flood the controller."""
        cluster = self._cluster
        with cluster.surveying:
            is_outdated = cluster.survey_began < getattr(cluster.per_thread, "changed_at", -math.inf)
            if cluster.survey is None or is_outdated or time.monotonic() - cluster.survey_ended > self.survey_seconds:
                began, survey = time.monotonic(), Survey.load(self.shell.call("survey"))
                cluster.survey, cluster.jobs = survey, _jobs_by_name(survey)
                cluster.survey_began, cluster.survey_ended = began, time.monotonic()
            return cluster.survey

    def _invalidate_survey(self) -> None:
        """Makes this thread's next look a new one. Other threads are busy with other runs, and may use the old."""
        self._cluster.per_thread.changed_at = time.monotonic()

    def list_jobs(self, name: str | None) -> list[Job]:
        survey = self._survey()
        if name is None:
            return [job for jobs in self._cluster.jobs.values() for job in jobs]
        for key, version in survey.newer.items():
            if key.startswith(f"{name}-"):
                refuse_newer(version, REGISTRY_FORMAT, f"The note {key}.json on the login node")
        return list(self._cluster.jobs.get(name, ()))

    def read_folder(self, handle: Handle) -> Status:
        for entry in (job.native for job in self.list_jobs(handle.name)):
            if (entry.output, entry.fingerprint) == (handle.output, handle.fingerprint):
                return entry.folder.status()
        content = self.shell.call("read_folder", output=handle.output, fingerprint=handle.fingerprint)
        return FolderContent.load(content).status()

    def describe(self, handle: Handle, job: Job) -> Status:
        status, entry = super().describe(handle, job), job.native
        may_not_have_started = status.state in (State.QUEUED, State.CANCELLED, State.LOST) and not status.needs_new_job
        if may_not_have_started and entry.after and not entry.folder.node_records:
            status = self._with_dependencies(status, entry.after)
        return self.read_folder(handle) if status.state is State.LOST and not status.needs_new_job else status

    def _with_dependencies(self, status: Status, dependencies: Iterable[Dependency]) -> Status:
        """Slurm's dependencies are on jobs, so a run must be submitted again whenever one before it is."""
        seen = [(each, self.look(each.handle)) for each in dependencies if each.id]
        held = held_back({each.handle.run: sighting.status for each, sighting in seen})
        if held and held.state is State.CANCELLED:
            return held
        for each, sighting in seen:
            job_id = sighting.job.id if sighting.job else ""
            if job_id != each.id and (job_id or sighting.status.state.live):
                reason = "a run that it comes after was submitted anew"
                return replace(status, reason=reason, cause=Cause.STALE_DEPENDENCY)
        return held if held and status.state is State.QUEUED else status

    def _dependencies(self, definition: JobDefinition) -> list[Dependency]:
        if not definition.after:
            return []
        self._invalidate_survey()  # Other threads have submitted those runs.
        seen = [(handle, self.look(handle)) for handle in definition.after]
        held = held_back({handle.run: sighting.status for handle, sighting in seen})
        if held and held.state is State.CANCELLED:
            raise TrainstackError(f"Run `{definition.run}` is not submitted: {held.reason}. Mend that run first.")
        return [Dependency(handle, each.job.id if each.job and each.status.state.live else "") for handle, each in seen]

    def dry_run(self, submission: Submission, warn: Warn, previewing: bool) -> None:
        definition = submission.definition
        script, own_queue = definition.script or "", SlurmRequest.of(definition).own_queue
        if previewing and own_queue:
            # The same update may create or enlarge the queue, and planning has compared the run with its size.
            script = re.sub(rf"^#SBATCH --{own_queue}=.*\n", "", script, flags=re.MULTILINE)
        try:
            with self._cluster.testing:  # The points of a sweep have the same script.
                if script not in self._cluster.tested_scripts:
                    code, _, errors = self.shell.run("sbatch", "--test-only", script=script)
                    if code:
                        raise _refusal(errors)
                    check_limits(self.shell, script_directives(script), own_queue)
                    self._cluster.tested_scripts.add(script)
            if previewing and any(_would_extend(job, submission) for job in self.jobs(definition.name)):
                warn("Only Slurm's operators may give a running job more time. For others it stops, and queues again.")
        except Unreachable as error:
            if not previewing:
                raise
            warn(f"{error} Skipped: `sbatch --test-only`, and the check of the limits.")

    def stage(self, submission: Submission, metadata: JobMetadata) -> None:
        """`submit` would take the job its own link to the archive too, but only after the old job has stopped."""
        if any(job.status.state.live for job in self.jobs(metadata.name)):
            self._link_archive(submission.definition)

    def _link_archive(self, definition: JobDefinition) -> None:
        if archive := self.archive_of(definition):
            self.shell.call("link_archive", archive=archive, folder=_job_folder(definition.handle()))

    def submit(self, submission: Submission, metadata: JobMetadata) -> None:
        definition, handle = submission.definition, submission.handle
        folder, archive = _job_folder(handle), self.archive_of(definition)
        manifest = {**SlurmRequest.of(definition).manifest, "output": handle.output}
        if archive:
            manifest["code"] = manifest["code"] | {"archive": f"{folder}/code.tar.gz"}
        files = {
            "runtime.zip": runtime_zip(),
            "job.sbatch": (definition.script or "").encode(),
            "manifest.json": json.dumps(manifest, indent=1).encode(),
            "retries": str(metadata.retries).encode(),
        }
        dependencies = self._dependencies(definition)
        ids = [each.id for each in dependencies if each.id]
        entry = {
            "format": REGISTRY_FORMAT,
            "run": handle.name,
            "name": handle.id,
            "marks": metadata.text(),
            "files": folder,
            "output": handle.output,
            "fingerprint": handle.fingerprint,
            "queue": definition.scheduling.queue,
            "after": [each.dump() for each in dependencies],
            "flags": [f"--dependency=afterok:{':'.join(ids)}", "--kill-on-invalid-dep=yes"] if ids else [],
        }
        try:
            code, _, errors = self.shell.call(
                "submit",
                key=_entry_key(metadata),
                entry=entry,
                files={name: base64.b64encode(content).decode() for name, content in files.items()},
                archive=archive or "",
                secrets=dict(definition.secrets or {}),
            )
        except Unreachable:
            # `sbatch` can time out after the job was accepted.
            self._invalidate_survey()
            if any(job.metadata == metadata and job.id for job in self.jobs(metadata.name)):
                return
            raise
        self._invalidate_survey()
        if code and ids and self._dependencies(definition) != dependencies:
            self.submit(
                submission, metadata
            )  # One of those jobs has ended in the meantime, and Slurm has forgotten it.
        elif code:
            raise _refusal(errors)

    def update(self, job: Job, submission: Submission, metadata: JobMetadata) -> bool:
        """Slurm lets a user lower a time limit or a priority, but only an administrator raise it."""
        folder, script = job.native.files, submission.definition.script or ""
        if folder is None:
            return False
        if metadata.revision != job.metadata.revision:
            asked, settings = script_directives(script), []
            if metadata.time_limit != job.metadata.time_limit:
                settings.append(f"TimeLimit={asked.get('time', 'UNLIMITED')}")
            if job.status.state is State.QUEUED:
                settings.append(f"Nice={asked.get('nice', 0)}")
            if settings and self.shell.run("scontrol", "update", f"JobId={job.id}", *settings)[0]:
                return False
            self.shell.call("write", path=f"{folder}/retries", text=str(metadata.retries))
            self.shell.call("write", path=f"{folder}/job.sbatch", text=script)
        self.shell.call("note", key=_entry_key(metadata), changes={"marks": metadata.text(), "id": job.id})
        self._invalidate_survey()
        return True

    def cancel(self, job: Job) -> None:
        if job.native.files:
            self.shell.call("note", key=_entry_key(job.metadata), changes={"withdrawn": True, "id": job.id})
        self.shell.run("scancel", job.id)
        self._cluster.last_cancelled = time.monotonic()
        self._invalidate_survey()

    def forget(self, job: Job) -> None:
        self.shell.call("note", key=_entry_key(job.metadata), changes=None)
        self._invalidate_survey()

    def clear_stack(
        self, stack_id: str, ledger: str, keep: Collection[str], keep_archives: Collection[str] = ()
    ) -> None:
        """Nothing comes after this, so it looks once more when the controller can no longer forget a cancellation."""
        self._invalidate_survey()
        super().clear_stack(stack_id, ledger, keep)
        if (cancelled := self._cluster.last_cancelled) is not None:
            self._cluster.last_cancelled = None
            time.sleep(max(0, cancelled + self.cancel_again_seconds - time.monotonic()))
            self.clear_stack(stack_id, ledger, keep, keep_archives)

    def read_file(self, handle: Handle, path: Path, start: int) -> bytes | None:
        chunk = self.shell.call("read", path=str(path), start=start)
        return None if chunk is None else base64.b64decode(chunk)

    def journal_stores(self, stack_id: str, location: JournalLocation | None) -> Sequence[JournalStore]:
        """On the login node itself, this machine's store is the one that ssh would reach."""
        return [_LoginNodeStore(self.shell, stack_id)] if self.shell.host else []

    def archive_of(self, definition: JobDefinition) -> str | None:
        code = SlurmRequest.of(definition).manifest["code"]
        return code["archive"] if code else None

    def store_archive(self, address: str, stream: IO[bytes]) -> str:
        self.shell.call("store", stream, path=address, size=os.fstat(stream.fileno()).st_size)
        return ""

    def discard_archive(self, address: str) -> None:
        self.shell.call("write", path=address, text=None)


class _LoginNodeStore(JournalStore):
    def __init__(self, shell: Shell, stack_id: str) -> None:
        self._shell, self._stack_id = shell, stack_id

    def read(self, name: str | None) -> Iterable[str]:
        return list(self._shell.call("read_journal", stack=self._stack_id, name=name))

    def write(self, name: str, key: str, text: str) -> None:
        self._shell.call("write_journal", stack=self._stack_id, name=name, key=key, text=text)


def _jobs_by_name(survey: Survey) -> dict[str, list[Job]]:
    jobs: dict[str, list[Job]] = {}
    for entry in (*survey.entries, *(Entry(job.comment, job.id, job) for job in survey.strays)):
        if metadata := JobMetadata.parse(entry.metadata):
            job_id = entry.job.id if entry.job else entry.id or ""
            jobs.setdefault(metadata.name, []).append(
                SchedulerJob(job_id, metadata, job_status(entry, metadata), entry)
            )
    return jobs


def _job_folder(handle: Handle) -> str:
    return f"{handle.output}/slurm/{handle.id}"


def _entry_key(metadata: JobMetadata) -> str:
    return f"{metadata.name}-{metadata.fingerprint[:8]}-{metadata.submission}"


def _would_extend(job: Job, submission: Submission) -> bool:
    """Whether the submission gives a running job more time."""
    wanted, had = (
        Budget(0, limit, 0) for limit in (submission.definition.scheduling.time_limit, job.metadata.time_limit)
    )
    return job.status.state is State.RUNNING and job.metadata.is_for(submission.handle) and wanted.exceeds(had)


def _refusal(errors: str) -> TrainstackError:
    said = "; ".join(line.removeprefix("sbatch: ").removeprefix("error: ") for line in errors.splitlines())
    lister = "sacctmgr show associations" if re.search("qos|account", said, re.IGNORECASE) else "sinfo"
    return TrainstackError(f"Slurm refuses the job: {said}. Compare `trainstack render` with what `{lister}` shows.")
