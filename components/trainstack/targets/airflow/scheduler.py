"""Publishes, triggers and follows DAGs."""

import contextlib
import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from trainstack.archives.runtime import runtime_zip
from trainstack.common.errors import TrainstackError, Unreachable, count
from trainstack.common.units import format_duration
from trainstack.runs.model import INTERRUPTED, Handle, State, Status, evidence
from trainstack.targets.airflow.api import Api, path
from trainstack.targets.airflow.dag_run import DagRun
from trainstack.targets.airflow.folder import Folder
from trainstack.targets.remote import JobMetadata, Known, RemoteClient
from trainstack.targets.submission import Submission
from trainstack_trainer.airflow.board import STOP_KEY, secrets_key

_PREFIX = "trainstack-"
_WITHDRAWN = "Stopped by trainstack"
_STOP_SECONDS = 90
_STALE_LOOKS = 12
_STATES = {"queued": State.QUEUED, "running": State.RUNNING, "success": State.COMPLETED, "failed": State.FAILED}


class AirflowScheduler(RemoteClient):
    poll_seconds = 1.0
    access = ("dags_folder", "parse_seconds")

    def __init__(self, site: Mapping[str, Any]) -> None:
        super().__init__(site)
        self.api, self.folder = Api(site["url"]), Folder(site["dags_folder"])

    def prepare(self) -> None:
        self.folder.require()
        self.api.call("GET", "dags", limit=1)

    def jobs(self, name: str) -> list[Known]:
        """A DAG run's `conf` cannot be changed, so later marks are in its note."""
        found = []
        chosen = {"run_id_pattern": _PREFIX, "order_by": "id"} | ({"dag_id_pattern": name} if name else {})
        for each in self.api.items("dags/~/dagRuns", "dag_runs", **chosen):
            note = each["note"] or ""
            marks = JobMetadata.parse(note.partition("\n")[0]) or JobMetadata.parse(json.dumps(each["conf"]))
            if marks and name in ("", marks.name):
                state, run = _STATES[each["state"]], DagRun(self.api, each["dag_id"], each["dag_run_id"])
                status = Status(
                    state, "waiting for Airflow's scheduler; the DAG may be paused" * (state is State.QUEUED)
                )
                if note.endswith(_WITHDRAWN) and state is not State.COMPLETED:
                    status = replace(status, withdrawn=True) if state.live else INTERRUPTED
                found.append(Known(run.route, marks, status, run))
        return found

    def evidence(self, handle: Handle) -> Status:
        with contextlib.suppress(PermissionError):
            return evidence(handle)
        return Status(State.LOST, "its DAG run is gone, and its output folder cannot be read from here")

    def explain(self, handle: Handle, known: Known) -> Status:
        if not known.status.state.live and (found := self.evidence(handle)).state is State.COMPLETED:
            return found
        run: DagRun = known.details
        return replace(run.explain(known.status, handle.nodes), withdrawn=known.status.withdrawn)

    def logs(self, handle: Handle, node: int, follow: bool) -> Iterator[bytes]:
        """Of every DAG run of this version, in order. Those that Airflow has forgotten are in the output folder."""
        own = [known for known in self.jobs(handle.name) if known.marks.is_for(handle)]
        if not own:
            yield from super().logs(handle, node, follow)
        for known in own:
            positions: dict[int, tuple[str | None, int]] = {}
            while True:
                more = follow and known is own[-1] and self.observe(handle).state.live
                yield from (f"{line}\n".encode() for line in known.details.log(node, positions))
                if not more:
                    break
                time.sleep(self.poll_seconds)

    def relayed_log(self, handle: Handle) -> Iterator[bytes]:
        for known in self.jobs(handle.name):
            if known.marks.is_for(handle):
                yield from (f"{line}\n".encode() for line in known.details.log(0, {}, metrics=True))

    def rehearse(self, job: Submission, warn: Callable[[str], None], previewing: bool) -> None:
        request = json.loads(job.request)
        name, slots = (request["settings"]["FIRST_NODE"].get(key) for key in ("pool", "pool_slots"))
        try:
            self.folder.require()
            if name and not request["own_queue"]:
                if not (pool := self.api.call("GET", path("pools", name), allow=[404])):
                    raise TrainstackError(f"Airflow has no pool {name}. Mend the queue's `existing`.")
                if 0 <= pool["slots"] < slots:
                    cause = f"The run needs {count(slots, 'GPU')} and could never start"
                    raise TrainstackError(f"{cause}: pool {name} has {count(pool['slots'], 'slot')}. Ask for fewer.")
        except Unreachable as error:
            if not previewing:
                raise
            warn(f"{error} Skipped: the check of the pools.")

    def stage(self, job: Submission, marks: JobMetadata) -> None:
        handle, request = job.handle, json.loads(job.request)
        manifest = json.dumps(request["manifest"] | {"output": handle.output}, indent=1)
        files = {"marks.json": marks.text().encode(), "manifest.json": manifest.encode(), "runtime.zip": runtime_zip()}
        earlier = self._import_errors(handle.id)
        with self.folder.publishing(handle.id, job.extras["script"], files, request["snapshot"]):
            self._await_parsing(handle.id, request["settings"]["REVISION"], earlier)

    def submit(self, job: Submission, marks: JobMetadata) -> None:
        run = DagRun(self.api, job.handle.id, f"{_PREFIX}{job.handle.fingerprint[:12]}-{marks.turn}")
        self._store_secrets(run, job.secrets)
        body = {"dag_run_id": run.run_id, "logical_date": None, "conf": json.loads(marks.text())}
        self.api.call("POST", path("dags", run.dag_id, "dagRuns"), body, allow=[409])  # 409: a killed `up` sent it.

    def _import_errors(self, dag_id: str) -> list[Any]:
        found = self.api.items("importErrors", "import_errors", filename_pattern=dag_id)
        return [each for each in found if each["filename"].endswith(f"{dag_id}.py")]

    def _await_parsing(self, dag_id: str, revision: str, earlier: list[Any]) -> None:
        deadline = time.monotonic() + self.site["parse_seconds"]
        while True:
            dag = self.api.call("GET", path("dags", dag_id), allow=[404])
            if dag and dag["description"] == revision and not (dag["is_stale"] or dag["has_import_errors"]):
                return
            if errors := [each for each in self._import_errors(dag_id) if each not in earlier]:
                cause = errors[0]["stack_trace"].strip()[-1500:]
                raise TrainstackError(f"Airflow cannot import the run's DAG. See `trainstack render`.\n{cause}")
            if self.api.call("GET", "monitor/health").get("dag_processor", {}).get("status") == "unhealthy":
                raise TrainstackError("Airflow's DAG processor is not running, so no DAG is read. Have it started.")
            if time.monotonic() > deadline:
                waited = format_duration(self.site["parse_seconds"])
                fix = "Check that `target.dags_folder` is the one that it reads, or raise `target.parse_timeout`."
                raise TrainstackError(f"Airflow has not parsed {self.folder.dag(dag_id)} after {waited}. {fix}")
            time.sleep(self.poll_seconds)

    def _store_secrets(self, run: DagRun, secrets: Mapping[str, str]) -> None:
        if secrets:
            variable = {"key": secrets_key(run.dag_id, run.run_id), "value": json.dumps(dict(secrets))}
            if self.api.call("POST", "variables", variable, allow=[409]) is None:
                self.api.call("PATCH", path("variables", variable["key"]), variable)

    def apply(self, job: Submission, previous: Submission | None) -> None:
        super().apply(job, previous)
        if previous and previous.secrets != job.secrets:
            for known in self.jobs(job.handle.name):
                if known.status.state.live:
                    self._store_secrets(known.details, job.secrets)

    def restarts(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
        unlabelled = [{**each, "airflow": each["airflow"] | {"tags": None, "owner": None}} for each in (before, after)]
        return super().restarts(*unlabelled)

    def change(self, known: Known, job: Submission, marks: JobMetadata) -> bool:
        if marks.revision != known.marks.revision:
            self.stage(job, marks)
        self._note(known, marks.text())
        return True

    def _note(self, known: Known, text: str) -> None:
        self.api.call("PATCH", known.id, {"note": text}, allow=[404], update_mask="note")

    def cancel(self, known: Known) -> None:
        """The nodes are asked first, since Airflow gives a task 5 s to end, and does not tell when it has."""
        run: DagRun = known.details
        self._note(known, f"{known.marks.text()}\n{_WITHDRAWN}")
        flag = f"{run.route}/taskInstances/prepare/xcomEntries/{STOP_KEY}"
        self.api.call("PATCH", flag, {"value": STOP_KEY}, allow=[404])
        deadline = time.monotonic() + _STOP_SECONDS
        while time.monotonic() < deadline and any(
            name.startswith("node") and task["state"] == "running" for name, task in run.tasks().items()
        ):
            time.sleep(self.poll_seconds / 2)
        self.api.call("PATCH", run.route, {"state": "failed"}, allow=[404], update_mask="state")
        self.api.call("DELETE", path("variables", secrets_key(run.dag_id, run.run_id)), allow=[403, 404])

    def forget(self, known: Known) -> None:
        self.api.call("DELETE", known.id, allow=[404])
        self._remove_if_unused(known.details.dag_id)

    def _remove_if_unused(self, dag_id: str) -> None:
        runs = self.api.call("GET", path("dags", dag_id, "dagRuns"), allow=[404], run_id_pattern=_PREFIX, limit=1)
        if not (runs and runs["dag_runs"]):
            self.folder.remove(dag_id)
            self._delete_once_stale(dag_id)
            with contextlib.suppress(TrainstackError):  # A role that may not list them cannot have made any.
                for each in list(self.api.items("variables", "variables", variable_key_pattern=f"{dag_id}.")):
                    if each["key"].startswith(f"{dag_id}.{_PREFIX}"):
                        self.api.call("DELETE", path("variables", each["key"]), allow=[404])

    def _delete_once_stale(self, dag_id: str) -> None:
        """The DAG processor crashes if a row goes while it marks it as stale. One that is left is hidden soon after."""
        for _ in range(_STALE_LOOKS):
            if not (dag := self.api.call("GET", path("dags", dag_id), allow=[404])):
                return
            if dag["is_stale"]:
                self.api.call("DELETE", path("dags", dag_id), allow=[404, 409])
                return
            time.sleep(self.poll_seconds / 2)

    def clear_stack(self, stack_id: str, ledger: str, keep: Collection[str]) -> None:
        super().clear_stack(stack_id, ledger, keep)
        for dag_id, text in self.folder.marks().items():
            if (marks := JobMetadata.parse(text)) and marks.ledger == ledger and marks.name not in keep:
                self._remove_if_unused(dag_id)


CLIENT = AirflowScheduler
