"""Submits to, and looks into, the local scheduler."""

import json
import shutil
import socket
import time
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainstack.archives.runtime import runtime_zip
from trainstack.common.errors import Unreachable
from trainstack.common.files import link_or_copy, mark_output
from trainstack.runs.model import INTERRUPTED, Handle, Occupant, State, Status, evidence, with_metrics
from trainstack.targets.local import processes
from trainstack.targets.local.spool import SUBMITTING, WITHDRAWN, Document, JobFolder, Spool
from trainstack.targets.submission import Submission, SubmittingClient, should_resume

_CHANGED_IN_PLACE = {"priority", "time_limit", "retries", "emulate_gpus"}


class LocalScheduler(SubmittingClient):
    def __init__(self, site: Mapping[str, Any]) -> None:
        super().__init__(site)
        self.spool = Spool(Path(site["spool"]))

    def prepare(self) -> None:
        self.spool.create()

    def origin(self) -> str:
        return socket.gethostname()

    def restarts(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
        changed = {key for key in {*before, *after} if before.get(key) != after.get(key)}
        return bool(changed - _CHANGED_IN_PLACE) or ("emulate_gpus" in before) != ("emulate_gpus" in after)

    def find(self, name: str) -> Handle | None:
        self.spool.require()
        request = self.spool.job(name).request()
        return Handle.load(request["handle"]) if request else None

    def observe(self, handle: Handle) -> Status:
        job = self.spool.job(handle.name)
        if not _holds(job.request(), handle):
            status = evidence(handle)
            if status.state is not State.COMPLETED:
                self._require_origin(handle)
            # An `up` that was killed may have put another version of the run in its place.
            return INTERRUPTED if status.state is State.LOST and job.request() else status
        # In this order, a supervisor that ends between the two looks is not taken for one that was killed.
        alive, stored = job.is_alive(), job.status()
        state = stored["state"]
        if state in (SUBMITTING, WITHDRAWN) and not alive:
            return INTERRUPTED
        if state in (State.QUEUED, State.RUNNING) and not (alive or job.is_alive()):
            if (status := evidence(handle)).state is State.COMPLETED:
                return status
            if job.is_told_to_stop():
                return INTERRUPTED
            status = Status(State.LOST, "its supervisor was killed or found the disk full, or the machine restarted")
        else:
            status = Status(State.QUEUED if state in (SUBMITTING, WITHDRAWN) else State(state), stored["reason"])
        return with_metrics(status, handle)

    def apply(self, job: Submission, previous: Submission | None) -> None:
        handle, folder = job.handle, self.spool.job(job.handle.name)
        with self.spool.lock(f"job-{handle.name}"):
            stored, status = folder.request(), self.observe(handle)
            if not _holds(stored, handle):
                self._discard(folder)  # Another version of the run.
                stored = {}
            before = stored.get("scheduling") or (previous and previous.scheduling)
            if status.state.live and self._must_stop(status, stored["scheduling"], job, previous):
                processes.stop(folder)
                status = self.observe(handle)
            finished = status.state is State.COMPLETED
            starts = not finished and not job.scheduling["suspend"]
            starts = starts and (not before or should_resume(status, before, job.scheduling))
            if starts or (job.scheduling["suspend"] and not finished):
                processes.stop(folder)
                folder.set_status(state=WITHDRAWN if starts else State.SUSPENDED, reason="")
            elif not stored:
                folder.set_status(state=status.state, reason=status.reason)
            self._record(folder, job, stored["submitted"] if stored else time.time())
            if starts:
                mark_output(Path(handle.output))
                (folder.path / "runtime.zip").write_bytes(runtime_zip())
                processes.start(self.spool, folder, job.secrets)

    def remove(self, handle: Handle, claim: str) -> None:
        folder = self.spool.job(handle.name)
        with self.spool.lock(f"job-{handle.name}"):
            stored = folder.request()
            if not stored:
                self.observe(handle)  # Raises if the job is on another machine.
            elif stored["claim"] == claim:
                self._discard(folder)

    def occupant(self, name: str) -> Occupant | None:
        self.spool.require()
        job = self.spool.job(name)
        request = job.is_alive() and job.request()
        return Occupant(request["handle"]["fingerprint"], request["ledger"]) if request else None

    def withdraw(self, name: str, ledger: str) -> None:
        with self.spool.lock(f"job-{name}"):
            if self.spool.job(name).request().get("ledger") == ledger:
                processes.stop(self.spool.job(name))

    def clear_stack(self, stack_id: str, ledger: str, keep: Collection[str]) -> None:
        def discard(folder: JobFolder) -> None:
            with self.spool.lock(f"job-{folder.path.name}"):
                self._discard(folder)

        self.spool.require()
        ours = [job for job in self.spool.jobs() if job.request().get("ledger") == ledger]
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(discard, [job for job in ours if job.path.name not in keep]))
        for queue in self.spool.queues():
            if queue["ledger"] == ledger and queue["name"] not in keep:
                self.spool.remove_queue(queue["name"])
        shutil.rmtree(self.spool.path / "snapshots" / stack_id, ignore_errors=True)

    def _require_origin(self, handle: Handle) -> None:
        self.spool.require()
        if handle.origin not in ("", self.origin()):
            raise Unreachable(
                f"Run `{handle.run}` was submitted on {handle.origin}, and this is {self.origin()}. Use that machine, "
                "or if it is gone for good, forget the job with `pulumi state delete`."
            )

    def _must_stop(self, status: Status, before: Document, job: Submission, previous: Submission | None) -> bool:
        """A supervisor holds its secrets in memory. One that still waits loses nothing by being exchanged."""
        stale = status.state is State.QUEUED and previous is not None and previous.secrets != job.secrets
        return stale or self.restarts(before, job.scheduling)

    def _record(self, folder: JobFolder, job: Submission, submitted: float) -> None:
        """The job gets its own link to the snapshot, which the stack may replace while the job waits."""
        request = json.loads(job.request)
        manifest = request["manifest"]
        manifest["output"] = job.handle.output
        if manifest["code"]:
            own = folder.path / "code.tar.gz"
            if not own.exists():
                link_or_copy(self.spool.path / manifest["code"]["archive"], own)
            manifest["code"]["archive"] = str(own)
        queue = request["queue"] and self.spool.queue(request["queue"]).get("name", request["queue"])
        identity = {"handle": asdict(job.handle), "ledger": job.ledger, "claim": job.claim, "host": self.origin()}
        folder.set_request(request | identity | {"queue": queue, "scheduling": job.scheduling, "submitted": submitted})

    def _discard(self, folder: JobFolder) -> None:
        if folder.path.exists():
            processes.stop(folder)
            (folder.path / "request.json").unlink(missing_ok=True)
            shutil.rmtree(folder.path)


def _holds(request: Document, handle: Handle) -> bool:
    return bool(request) and all(request["handle"][key] == getattr(handle, key) for key in ("fingerprint", "output"))


CLIENT = LocalScheduler
