"""Submits and follows Slurm jobs."""

import base64
import json
import math
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainstack.archives.runtime import runtime_zip
from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.common.units import parse_duration
from trainstack.runs.model import INTERRUPTED, Handle, State, Status, held_back, judge_records
from trainstack.targets.remote import JobMetadata, Known, RemoteClient, latest
from trainstack.targets.slurm import dependencies
from trainstack.targets.slurm.limits import check_limits
from trainstack.targets.slurm.resource_request import script_directives
from trainstack.targets.slurm.shell import Shell
from trainstack.targets.submission import Submission, time_limit
from trainstack_trainer.node.records import Record

_FRESH_SECONDS = 1.0
_UNSAVED_SECONDS = 6.0
"""The controller saves its state up to five seconds after a change, and a crash before that undoes the change."""
_LAUNCH_FAILED = "launch failed requeued held"
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SUSPENDED")
_FAILED = {
    "FAILED": "",
    "OUT_OF_MEMORY": "it ran out of memory",
    "NODE_FAIL": "a node failed",
    "BOOT_FAIL": "",
    "DEADLINE": "",
}
_HOPELESS = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|Invalid(QOS|Account)|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?"
)
_WORDS = {"GRES": "its GPU limit is in use", "Resources": "no nodes are free", "Priority": "other jobs come first"}

_surveys: dict[str, tuple[float, float, dict[str, Any]]] = {}
_cancelled_at: dict[str, float] = {}
_own = threading.local()
_rehearsed: set[tuple[str, str]] = set()
_REHEARSING = threading.Lock()
_SURVEYING = threading.Lock()


class SlurmScheduler(RemoteClient):
    poll_seconds = 1.0
    access = ("host", "ssh_config", "python")
    in_place = ("priority", "time_limit", "retries")
    cancel_again_seconds = _UNSAVED_SECONDS

    def __init__(self, site: Mapping[str, Any]) -> None:
        super().__init__(site)
        self.shell = Shell(site)

    def prepare(self) -> None:
        self._survey()

    def origin(self) -> str:
        return str(self.site["host"])

    def _survey(self) -> dict[str, Any]:
        """One look serves every run, so that a large stack does not flood the controller."""
        with _SURVEYING:
            began, ended, found = _surveys.get(self.site["host"], (-math.inf, -math.inf, {}))
            if began < getattr(_own, "changed_at", -math.inf) or time.monotonic() - ended > _FRESH_SECONDS:
                began, found = time.monotonic(), self.shell.call("survey")
                _surveys[self.site["host"]] = began, time.monotonic(), found
            return found

    def _changed(self) -> None:
        """A look that began before this moment will not do for this thread. Others are busy with other runs."""
        _own.changed_at = time.monotonic()

    def jobs(self, name: str) -> list[Known]:
        survey = self._survey()
        strays = [{"marks": job["comment"], "job": job, "id": job["id"]} for job in survey["strays"]]
        marked = (
            (JobMetadata.parse(entry["marks"]), entry)
            for entry in [*survey["entries"], *strays]
            if name in entry["marks"]
        )
        return [
            Known((entry["job"] or entry).get("id") or "", marks, _status(entry, marks), entry)
            for marks, entry in marked
            if marks and name in ("", marks.name)
        ]

    def evidence(self, handle: Handle) -> Status:
        wanted = handle.output, handle.fingerprint
        seen = (
            entry["found"] for entry in self._survey()["entries"] if (entry["output"], entry["fingerprint"]) == wanted
        )
        found = next(seen, None) or self.shell.call("evidence", output=handle.output, fingerprint=handle.fingerprint)
        return replace(judge_records([Record(**record) for record in found["records"]]), metrics=found["metrics"])

    def explain(self, handle: Handle, known: Known) -> Status:
        status = super().explain(handle, known)
        entry = known.details
        unstarted = status.state in (State.QUEUED, State.CANCELLED, State.LOST) and not status.withdrawn
        if unstarted and entry.get("after") and not entry["found"]["records"]:
            status = dependencies.explain(status, entry["after"], self._look)
        return self.evidence(handle) if status.state is State.LOST and not status.withdrawn else status

    def _look(self, handle: Handle) -> tuple[Status, str]:
        known = latest(self.jobs(handle.name), handle)
        return self.observe(handle), known.id if known else ""

    def _links(self, job: Submission) -> list[dependencies.Link]:
        if job.extras.get("after"):
            self._changed()  # Other threads have submitted those.
        handles = [Handle.load(each) for each in job.extras.get("after", [])]
        seen = [(handle, *self._look(handle)) for handle in handles]
        held = held_back({handle.run: status for handle, status, _ in seen})
        if held and held.state is State.CANCELLED:
            raise TrainstackError(f"Run `{job.handle.run}` is not submitted: {held.reason}. Mend that run first.")
        return [{"handle": asdict(handle), "id": number * status.state.live} for handle, status, number in seen]

    def read_log(self, handle: Handle, path: Path, start: int) -> bytes | None:
        chunk = self.shell.call("read", path=str(path), start=start)
        return None if chunk is None else base64.b64decode(chunk)

    def rehearse(self, job: Submission, warn: Callable[[str], None], previewing: bool) -> None:
        request, script = json.loads(job.request), job.extras["script"]
        if previewing and (own := request["own_queue"]):
            # The same update may create or enlarge it, and planning has compared the run with its size.
            script = "".join(
                line for line in script.splitlines(keepends=True) if not line.startswith(f"#SBATCH --{own}=")
            )
        try:
            with _REHEARSING:  # The points of a sweep have the same script.
                if (self.site["host"], script) not in _rehearsed:
                    code, _, errors = self.shell.run("sbatch", "--test-only", script=script)
                    if code:
                        raise _refusal(errors)
                    check_limits(self.shell, script_directives(script), request["own_queue"])
                    _rehearsed.add((self.site["host"], script))
            if previewing and any(_would_extend(known, job) for known in self.jobs(job.handle.name)):
                warn("Only Slurm's operators may give a running job more time. For others it stops, and queues again.")
        except Unreachable as error:
            if not previewing:
                raise
            warn(f"{error} Skipped: `sbatch --test-only`, and the check of the limits.")

    def submit(self, job: Submission, marks: JobMetadata) -> None:
        handle, request = job.handle, json.loads(job.request)
        folder, manifest = f"{handle.output}/slurm/{handle.id}", request["manifest"] | {"output": handle.output}
        archive = manifest["code"] and manifest["code"]["archive"]
        manifest["code"] = manifest["code"] and manifest["code"] | {"archive": f"{folder}/code.tar.gz"}
        texts = {
            "job.sbatch": job.extras["script"],
            "manifest.json": json.dumps(manifest, indent=1),
            "retries": str(marks.retries),
        }
        files = {"runtime.zip": runtime_zip(), **{name: text.encode() for name, text in texts.items()}}
        entry = {"format": 1, "run": handle.name, "name": handle.id, "marks": marks.text(), "files": folder}
        entry |= {"output": handle.output, "fingerprint": handle.fingerprint, "queue": job.scheduling.get("queue")}
        entry |= {"after": (links := self._links(job)), "flags": dependencies.flags(links)}
        packed = {name: base64.b64encode(content).decode() for name, content in files.items()}
        try:
            code, _, errors = self.shell.call(
                "submit", key=_key(marks), entry=entry, files=packed, archive=archive or "", secrets=dict(job.secrets)
            )
        except Unreachable:
            # `sbatch` can time out after the job was accepted.
            self._changed()
            if any(known.marks == marks and known.id for known in self.jobs(marks.name)):
                return
            raise
        self._changed()
        if code and "dependency" in errors and self._links(job) != links:
            self.submit(job, marks)  # One of those has ended in the meantime, and Slurm has forgotten it.
        elif code:
            raise _refusal(errors)

    def change(self, known: Known, job: Submission, marks: JobMetadata) -> bool:
        """Slurm lets a user lower a time limit or a priority, but only an administrator raise it."""
        if "files" not in known.details:
            return False
        if marks.revision != known.marks.revision:
            asked, folder = script_directives(job.extras["script"]), known.details["files"]
            limit = [f"TimeLimit={asked.get('time', 'UNLIMITED')}"] * (marks.time_limit != known.marks.time_limit)
            nice = [f"Nice={asked.get('nice', 0)}"] * (known.status.state is State.QUEUED)
            if limit + nice and self.shell.run("scontrol", "update", f"JobId={known.id}", *limit, *nice)[0]:
                return False
            self.shell.call("write", path=f"{folder}/retries", text=str(marks.retries))
            self.shell.call("write", path=f"{folder}/job.sbatch", text=job.extras["script"])
        self.shell.call("note", key=_key(marks), changes={"marks": marks.text(), "id": known.id})
        self._changed()
        return True

    def cancel(self, known: Known) -> None:
        if "files" in known.details:
            self.shell.call("note", key=_key(known.marks), changes={"withdrawn": True, "id": known.id})
        self.shell.run("scancel", known.id)
        _cancelled_at[self.site["host"]] = time.monotonic()
        self._changed()

    def clear_stack(self, stack_id: str, ledger: str, keep: Collection[str]) -> None:
        """Nobody looks after this, so it looks once more when the controller can no longer forget a cancellation."""
        self._changed()
        super().clear_stack(stack_id, ledger, keep)
        if (cancelled_at := _cancelled_at.pop(self.site["host"], None)) is not None:
            time.sleep(max(0, cancelled_at + _UNSAVED_SECONDS - time.monotonic()))
            self.clear_stack(stack_id, ledger, keep)

    def forget(self, known: Known) -> None:
        self.shell.call("note", key=_key(known.marks), changes=None)
        self._changed()

    def empty_queue(self, name: str, ledger: str) -> None:
        """Of the stack's jobs that a killed `up` never recorded, since the ledger comes too late for those."""
        inside = [
            known for known in self.jobs("") if known.details.get("queue") == name and known.marks.ledger == ledger
        ]
        self._clear([known for known in inside if known.status.state.live])


def _key(marks: JobMetadata) -> str:
    return f"{marks.name}-{marks.fingerprint[:8]}-{marks.turn}"


def _would_extend(known: Known, job: Submission) -> bool:
    running = known.status.state is State.RUNNING and known.marks.is_for(job.handle)
    return running and bool(had := known.marks.time_limit) and time_limit(job.scheduling) > parse_duration(had)


def _refusal(errors: str) -> TrainstackError:
    said = "; ".join(line.removeprefix("sbatch: ").removeprefix("error: ") for line in errors.splitlines())
    lister = "sacctmgr show associations" if re.search("qos|account", said, re.IGNORECASE) else "sinfo"
    return TrainstackError(f"Slurm refuses the job: {said}. Compare `trainstack render` with what `{lister}` shows.")


def _status(entry: Mapping[str, Any], marks: JobMetadata) -> Status:
    """A controller that crashes may bring back a job that we cancelled, or hold one for good. `up` replaces both."""
    status = _reported(entry, marks)
    if status.state.live and entry.get("withdrawn"):
        return replace(status, withdrawn=True)
    if status.state is State.QUEUED and _LAUNCH_FAILED in status.reason.replace("_", " "):
        return replace(status, reason=f"{status.reason}; `pulumi up` submits it anew", withdrawn=True, stuck=True)
    return status


def _reported(entry: Mapping[str, Any], marks: JobMetadata) -> Status:
    job = entry["job"]
    state, number = (job["state"].split()[0], job["id"]) if job else ("", entry.get("id"))
    if state in _WAITING:
        reason = job.get("reason", state)
        words = next((f" ({text})" for sign, text in _WORDS.items() if reason.endswith(sign)), "")
        return Status(
            State.QUEUED, f"job {number} is {state.lower()}: {reason}{words}", stuck=bool(_HOPELESS.fullmatch(reason))
        )
    if state == "COMPLETED":
        return Status(State.COMPLETED)
    if state and state not in (*_FAILED, "TIMEOUT", "CANCELLED", "PREEMPTED", "REVOKED"):
        return Status(State.RUNNING)
    if entry.get("withdrawn") or not number:
        return INTERRUPTED
    # Without accounting, the script's own note tells a time limit from other ends.
    overdue = marks.time_limit and entry.get("stopped_after", -1) >= parse_duration(marks.time_limit) - 5
    if state == "TIMEOUT" or (overdue and not state):
        return Status(State.FAILED, f"it reached its time limit of {marks.time_limit or 'the partition'}")
    if state in _FAILED:
        last_lines = entry.get("last_lines", [])
        cause = _FAILED[state] or next(reversed(last_lines), f"see its log on the cluster, in {entry.get('files')}")
        return Status(State.FAILED, "\n    ".join([f"job {number} ended as {state}: {cause}", *last_lines]))
    return Status(State.CANCELLED, f"job {number} was {job['state'].lower()}") if state else Status(State.LOST)


CLIENT = SlurmScheduler
