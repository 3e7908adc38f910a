"""Publishes, triggers and follows DAGs."""

import base64
import contextlib
import gzip
import json
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any

from trainstack.archives.runtime import runtime_zip
from trainstack.common.errors import TrainstackError, Unreachable, count
from trainstack.common.names import digest
from trainstack.common.poll import poll_until
from trainstack.common.units import format_duration
from trainstack.planning.connection import Connection, JournalLocation
from trainstack.runs.journal import JournalStore
from trainstack.runs.model import Handle, JobDefinition, JobMetadata, Scheduling, Submission
from trainstack.runs.scheduler import Abilities, Scheduler, SchedulerJob, Warn
from trainstack.runs.status import INTERRUPTED, Cause, State, Status, status_from_folder
from trainstack.targets.airflow.api import Api, Forbidden, path
from trainstack.targets.airflow.dag_run import DagRun
from trainstack.targets.airflow.folder import Folder
from trainstack.targets.airflow.stored import AirflowConnection, AirflowRequest
from trainstack_trainer.airflow.board import STOP_KEY, secrets_key

Job = SchedulerJob[DagRun]
_RUN_ID_PREFIX = "trainstack-"
_STOPPED_BY_US = "Stopped by trainstack"
"""The last line of the note on a DAG run that we stopped. It is stored, so it must not be reworded."""
_NODES_STOP_SECONDS = 90
_STALE_SECONDS = 6
_STATES = {
    "queued": Status(State.QUEUED, "waiting for Airflow's scheduler; the DAG may be paused"),
    "running": Status(State.RUNNING),
    "success": Status(State.COMPLETED),
    "failed": Status(State.FAILED),
}


def _needs_restart(before: Scheduling, after: Scheduling) -> bool:
    """Only a DAG's tags and owner can change under a DAG run that is live."""
    first, second = ({**each.options("airflow"), "tags": None, "owner": None} for each in (before, after))
    return first != second or bool(before.differences(after) - {"airflow"})


class AirflowScheduler(Scheduler[DagRun]):
    abilities = Abilities(_needs_restart, access_keys=("dags_folder", "parse_seconds"), updates_secrets=True)

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._settings = AirflowConnection.load(connection.values)
        self.api, self.folder = Api(self._settings.url), Folder(self._settings.dags_folder)

    def prepare(self) -> None:
        self.folder.require()
        self.api.call("GET", "dags", limit=1)

    def list_jobs(self, name: str | None) -> list[Job]:
        """A DAG run's `conf` cannot be changed, so metadata that we write later is in its note."""
        found = []
        query = {"run_id_pattern": _RUN_ID_PREFIX, "order_by": "id"} | ({"dag_id_pattern": name} if name else {})
        for each in self.api.items("dags/~/dagRuns", "dag_runs", **query):
            note = each["note"] or ""
            metadata = JobMetadata.parse(note.partition("\n")[0]) or JobMetadata.parse(json.dumps(each["conf"]))
            if metadata and name in (None, metadata.name):
                status, run = _STATES[each["state"]], DagRun(self.api, each["dag_id"], each["dag_run_id"])
                if note.endswith(_STOPPED_BY_US) and status.state is not State.COMPLETED:
                    status = replace(status, cause=Cause.STOPPED_BY_UPDATE) if status.state.live else INTERRUPTED
                found.append(SchedulerJob(run.route, metadata, status, run))
        return found

    def read_folder(self, handle: Handle) -> Status:
        with contextlib.suppress(PermissionError):
            return status_from_folder(handle.output, handle.fingerprint)
        return Status(State.LOST, "its DAG run is gone, and its output folder cannot be read from here")

    def describe(self, handle: Handle, job: Job) -> Status:
        if not job.status.state.live and (folder := self.read_folder(handle)).state is State.COMPLETED:
            return folder
        return replace(job.native.describe(job.status, handle.nodes), cause=job.status.cause)

    def logs(self, handle: Handle, node: int, follow: bool) -> Iterator[bytes]:
        """The logs of every DAG run of this version, in order. Those that Airflow has forgotten are in the folder."""
        own = [job for job in self.jobs(handle.name) if job.metadata.is_for(handle)]
        if not own:
            yield from super().logs(handle, node, follow)
        for job in own:
            positions: dict[int, tuple[str | None, int]] = {}
            while True:
                more = follow and job is own[-1] and self.observe(handle).state.live
                yield from (f"{line}\n".encode() for line in job.native.log(node, positions))
                if not more:
                    break
                time.sleep(self.poll_seconds)

    def relayed_log(self, handle: Handle) -> Iterator[bytes]:
        for job in self.jobs(handle.name):
            if job.metadata.is_for(handle):
                yield from (f"{line}\n".encode() for line in job.native.log(0, {}, metrics=True))

    def dry_run(self, submission: Submission, warn: Warn, previewing: bool) -> None:
        request = AirflowRequest.of(submission.definition)
        name, slots = (request.settings["FIRST_NODE"].get(key) for key in ("pool", "pool_slots"))
        try:
            self.folder.require()
            if name and not request.own_queue:
                if not (pool := self.api.call("GET", path("pools", name), allow=[404])):
                    raise TrainstackError(f"Airflow has no pool {name}. Mend the queue's `existing`.")
                if 0 <= pool["slots"] < slots:
                    cause = f"The run needs {count(slots, 'GPU')} and could never start"
                    raise TrainstackError(f"{cause}: pool {name} has {count(pool['slots'], 'slot')}. Ask for fewer.")
        except Unreachable as error:
            if not previewing:
                raise
            warn(f"{error} Skipped: the check of the pools.")

    def stage(self, submission: Submission, metadata: JobMetadata) -> None:
        """Writes the DAG, and waits until Airflow has parsed it."""
        handle, request = submission.handle, AirflowRequest.of(submission.definition)
        files = {
            "marks.json": metadata.text().encode(),
            "manifest.json": json.dumps({**request.manifest, "output": handle.output}, indent=1).encode(),
            "runtime.zip": runtime_zip(),
        }
        earlier_errors = self._import_errors(handle.id)
        with self.folder.publishing(handle.id, submission.definition.script or "", files, request.snapshot):
            if not poll_until(
                lambda: self._is_parsed(handle.id, request.settings["REVISION"], earlier_errors),
                seconds=self._settings.parse_seconds,
                pause=self.poll_seconds,
            ):
                waited = format_duration(self._settings.parse_seconds)
                fix = "Check that `target.dags_folder` is the one that it reads, or raise `target.parse_timeout`."
                raise TrainstackError(f"Airflow has not parsed {self.folder.dag(handle.id)} after {waited}. {fix}")

    def _import_errors(self, dag_id: str) -> list[Any]:
        found = self.api.items("importErrors", "import_errors", filename_pattern=dag_id)
        return [each for each in found if each["filename"].endswith(f"{dag_id}.py")]

    def _is_parsed(self, dag_id: str, revision: str, earlier_errors: list[Any]) -> bool:
        """Raises if it never will be."""
        dag = self.api.call("GET", path("dags", dag_id), allow=[404])
        if dag and dag["description"] == revision and not (dag["is_stale"] or dag["has_import_errors"]):
            return True
        if errors := [each for each in self._import_errors(dag_id) if each not in earlier_errors]:
            cause = errors[0]["stack_trace"].strip()[-1500:]
            raise TrainstackError(f"Airflow cannot import the run's DAG. See `trainstack render`.\n{cause}")
        if self.api.call("GET", "monitor/health").get("dag_processor", {}).get("status") == "unhealthy":
            raise TrainstackError("Airflow's DAG processor is not running, so no DAG is read. Have it started.")
        return False

    def submit(self, submission: Submission, metadata: JobMetadata) -> None:
        handle = submission.handle
        run = DagRun(self.api, handle.id, f"{_RUN_ID_PREFIX}{handle.fingerprint[:12]}-{metadata.submission}")
        self._store_secrets(run, submission.definition.secrets)
        body = {"dag_run_id": run.run_id, "logical_date": None, "conf": json.loads(metadata.text())}
        self.api.call("POST", path("dags", run.dag_id, "dagRuns"), body, allow=[409])  # 409: a killed `up` sent it.

    def _store_secrets(self, run: DagRun, secrets: Mapping[str, str] | None) -> None:
        if secrets:
            self.api.set_variable(secrets_key(run.dag_id, run.run_id), json.dumps(dict(secrets)))

    def update(self, job: Job, submission: Submission, metadata: JobMetadata) -> bool:
        if metadata.revision != job.metadata.revision:
            self.stage(submission, metadata)
        self._store_secrets(job.native, submission.definition.secrets)
        self._set_note(job, metadata.text())
        return True

    def _set_note(self, job: Job, text: str) -> None:
        self.api.call("PATCH", job.id, {"note": text}, allow=[404], update_mask="note")

    def cancel(self, job: Job) -> None:
        """The nodes are asked to stop first, since Airflow gives a task 5 s to end, and does not tell when it has."""
        run = job.native
        self._set_note(job, f"{job.metadata.text()}\n{_STOPPED_BY_US}")
        flag = f"{run.route}/taskInstances/prepare/xcomEntries/{STOP_KEY}"
        self.api.call("PATCH", flag, {"value": STOP_KEY}, allow=[404])
        poll_until(lambda: not run.has_running_nodes(), seconds=_NODES_STOP_SECONDS, pause=self.poll_seconds / 2)
        self.api.call("PATCH", run.route, {"state": "failed"}, allow=[404], update_mask="state")
        self.api.call("DELETE", path("variables", secrets_key(run.dag_id, run.run_id)), allow=[403, 404])

    def forget(self, job: Job) -> None:
        self.api.call("DELETE", job.id, allow=[404])
        self._remove_dag_if_unused(job.native.dag_id)

    def _remove_dag_if_unused(self, dag_id: str) -> None:
        runs = self.api.call(
            "GET", path("dags", dag_id, "dagRuns"), allow=[404], run_id_pattern=_RUN_ID_PREFIX, limit=1
        )
        if runs and runs["dag_runs"]:
            return
        self.folder.remove(dag_id)
        poll_until(lambda: self._delete_if_stale(dag_id), seconds=_STALE_SECONDS, pause=self.poll_seconds / 2)
        with contextlib.suppress(TrainstackError):  # A role that may not list Variables cannot have made any.
            for each in list(self.api.items("variables", "variables", variable_key_pattern=f"{dag_id}.")):
                if each["key"].startswith(f"{dag_id}.{_RUN_ID_PREFIX}"):
                    self.api.call("DELETE", path("variables", each["key"]), allow=[404])

    def _delete_if_stale(self, dag_id: str) -> bool:
        """Whether the DAG is gone from Airflow's database. One that we leave there is hidden soon after.

        The DAG processor crashes if a DAG's row is deleted while it is marking that DAG as stale.
        """
        dag = self.api.call("GET", path("dags", dag_id), allow=[404])
        if dag and dag["is_stale"]:
            self.api.call("DELETE", path("dags", dag_id), allow=[404, 409])
        return not dag or dag["is_stale"]

    def clear_stack(
        self, stack_id: str, ledger: str, keep: Collection[str], keep_archives: Collection[str] = ()
    ) -> None:
        super().clear_stack(stack_id, ledger, keep)
        for dag_id, text in self.folder.job_metadata().items():
            if (metadata := JobMetadata.parse(text)) and metadata.ledger == ledger and metadata.name not in keep:
                self._remove_dag_if_unused(dag_id)

    def journal_stores(self, stack_id: str, location: JournalLocation | None) -> Sequence[JournalStore]:
        return [_VariableStore(self.api, stack_id)]

    def archive_of(self, definition: JobDefinition) -> str | None:
        return AirflowRequest.of(definition).snapshot or None

    def store_archive(self, address: str, stream: IO[bytes]) -> str:
        with self.folder.writing(self.folder.snapshot(address)) as stored:
            shutil.copyfileobj(stream, stored)
        return ""

    def restore_archive(self, definition: JobDefinition) -> None:
        if address := self.archive_of(definition):
            self.folder.restore_snapshot(definition.handle().id, address)

    def discard_archive(self, address: str) -> None:
        self.folder.snapshot(address).unlink(missing_ok=True)


_may_not_read_variables: dict[str, Forbidden] = {}
"""By the API's address. A refusal is remembered, since each one makes us log in again."""


class _VariableStore(JournalStore):
    """The journal in Airflow's Variables.

    The API masks a Variable whose key holds a word such as `token`, and the values under such keys in its JSON. So the
    keys are made of digests, and the values are compressed and in base64.
    """

    def __init__(self, api: Api, stack_id: str) -> None:
        self._api, self._prefix = api, f"trainstack.journal.{digest(stack_id)[:12]}."

    def read(self, name: str | None) -> Iterable[str]:
        prefix = self._prefix + (f"{digest(name)[:12]}." if name else "")
        if self._api.url in _may_not_read_variables:
            raise _may_not_read_variables[self._api.url]
        try:
            variables = list(self._api.items("variables", "variables", variable_key_pattern=prefix))
        except Forbidden as error:
            _may_not_read_variables[self._api.url] = error
            raise
        for each in variables:
            with contextlib.suppress(ValueError, OSError, EOFError):  # Someone has edited it.
                yield gzip.decompress(base64.b64decode(each["value"] or "")).decode()

    def write(self, name: str, key: str, text: str) -> None:
        value = base64.b64encode(gzip.compress(text.encode())).decode()
        self._api.set_variable(f"{self._prefix}{digest(name)[:12]}.{key}", value)
