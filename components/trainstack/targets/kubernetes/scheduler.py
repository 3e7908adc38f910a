"""Looks into a cluster, and clears away what Pulumi does not know of. Creating is left to pulumi-kubernetes."""

import contextlib
import json
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from trainstack.common.errors import TrainstackError, Unreachable, count
from trainstack.runs.model import INTERRUPTED, Client, Handle, Occupant, State, Status
from trainstack.targets.kubernetes import pods
from trainstack.targets.kubernetes.api import Api, Forbidden, Refused, path_of
from trainstack.targets.kubernetes.names import (
    CONTAINER,
    FINGERPRINT,
    JOB,
    LEDGER,
    QUEUE,
    RUN,
    STACK,
    USES,
    WITHDRAWN,
    Object,
    cluster_wide,
)
from trainstack_trainer.node import records
from trainstack_trainer.node.relay import MARK, relayed

Kind = tuple[str, str]
"""An API version and a plural."""

CONFIG_MAPS, SECRETS, PODS = ("v1", "configmaps"), ("v1", "secrets"), ("v1", "pods")
_STOP_SECONDS = 300


class KubernetesScheduler(Client):
    poll_seconds = 0.4
    access = ("context", "kubeconfig")
    job_kinds: ClassVar[Sequence[Kind]]
    """The job's own kind first, then those of the other objects that each generation has."""
    queue_kinds: ClassVar[Sequence[tuple[Kind, bool]]]
    """In the order of deletion, each with whether it is namespaced."""

    def __init__(self, site: Mapping[str, Any]) -> None:
        super().__init__(site)
        self.api, self.namespace = Api(site), site["namespace"]

    @abstractmethod
    def judge(self, handle: Handle, job: Object, job_pods: Sequence[Object]) -> Status:
        """The state of a job that is there, without metrics."""

    @abstractmethod
    def is_live(self, job: Object) -> bool: ...

    def path(self, kind: Kind, name: str | None = None) -> str:
        return path_of(*kind, self.namespace, name)

    def prepare(self) -> None:
        self.api.get("/apis")

    def origin(self) -> str:
        with contextlib.suppress(Unreachable):
            return str(self.api.client.configuration.host)
        return ""

    def restarts(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
        return before != after

    def find(self, name: str) -> Handle | None:
        """A run's own resource is recorded before its job is sent, so the state knows every one."""
        return None

    def observe(self, handle: Handle) -> Status:
        job = self.api.get(self.path(self.job_kinds[0], handle.id))
        if not job or "deletionTimestamp" in job["metadata"]:
            return self._absent(handle)
        found = self.api.items(self.path(PODS), {JOB: handle.id})
        status, first = self.judge(handle, job, found), pods.newest_by_rank(found).get(0)
        return replace(status, metrics=self._metrics(first)) if first else status

    def starting(self, handle: Handle, job: Object, job_pods: Sequence[Object]) -> Status:
        """The state of a job that has been let in and has not ended."""
        current = pods.newest_by_rank([pod for pod in job_pods if "deletionTimestamp" not in pod["metadata"]])
        waiting = [pod for _, pod in sorted(current.items()) if not pods.has_started(pod)]
        if len(current) >= handle.nodes and not waiting:
            failure = pods.first_failure(list(current.values()))
            return Status(State.RUNNING, failure or "")
        for pod in waiting:
            reason, stuck = pods.obstacle(pod) or self._mount_trouble(pod) or ("", False)
            if reason:
                return Status(State.QUEUED, f"node {pods.rank(pod)}: {reason}", stuck=stuck)
        trouble = self.creation_trouble(job) if len(current) < handle.nodes else ""
        return Status(State.QUEUED, trouble or f"starting {count(handle.nodes, 'pod')}")

    def creation_trouble(self, job: Object) -> str:
        return self.warning(job["metadata"]["name"])

    def warning(self, name: str) -> str:
        return self.latest_event(name, ",type=Warning")

    def latest_event(self, name: str, condition: str) -> str:
        """Of the objects of that name."""
        with contextlib.suppress(Forbidden):
            path = self.path(("v1", "events"))
            if events := self.api.items(path, fieldSelector=f"involvedObject.name={name}{condition}"):
                return str(
                    max(events, key=lambda each: each.get("lastTimestamp") or each.get("eventTime") or "")["message"]
                )
        return ""

    def _mount_trouble(self, pod: Object) -> tuple[str, bool] | None:
        message = self.warning(pod["metadata"]["name"])
        return (message, "MountVolume" in message) if "Volume" in message or "sandbox" in message else None

    def _absent(self, handle: Handle) -> Status:
        if handle.suspended:
            return Status(State.SUSPENDED)
        config = self.api.get(self.path(CONFIG_MAPS, handle.id))
        if WITHDRAWN in config.get("metadata", {}).get("annotations", {}):
            return INTERRUPTED
        if not config and handle.origin not in ("", self.origin()):
            fix = "Choose that cluster's context. If it has only moved, forget the run with `pulumi state delete`."
            raise Unreachable(f"Run `{handle.run}` went to {handle.origin}, and this is {self.origin()}. {fix}")
        return Status(State.LOST, f"its job {handle.id} is no longer in namespace {self.namespace}")

    def _metrics(self, pod: Object) -> Mapping[str, Any]:
        """From the pod, since the output folder is on a volume that only pods can read."""
        if record := pods.final_record(pod):
            return dict(record.get("metrics", {}))
        if pods.has_started(pod):
            with contextlib.suppress(Refused, Unreachable):  # The node's kubelet answers this, and may be away.
                log = self.api.read("GET", self._log_path(pod), container=CONTAINER, tailLines=500)
                return relayed((log or b"").decode(errors="replace"))
        return {}

    def _log_path(self, pod: Object) -> str:
        return f"{self.path(PODS, pod['metadata']['name'])}/log"

    def logs(self, handle: Handle, node: int, follow: bool) -> Iterator[bytes]:
        """Following goes on with the next pod after a retry or a preemption."""
        shown = None
        while True:
            status = self.observe(handle)
            pod = pods.newest_by_rank(self.api.items(self.path(PODS), {JOB: handle.id})).get(node)
            if pod and pods.has_started(pod) and pod["metadata"]["uid"] != shown:
                shown = pod["metadata"]["uid"]
                lines = self.pod_log(handle, pod, follow)
                yield from (line for line in lines if not line.startswith(MARK.encode()))
            if not (follow and status.state.live):
                break
            time.sleep(1)
        if shown is None:
            kept = f"Whatever it has logged is on its volume, in {records.log_path(handle.output, node)}."
            raise TrainstackError(
                f"Node {node} has no pod with a log. The run is {status.summary().rstrip('.')}. {kept}"
            )

    def relayed_log(self, handle: Handle) -> Iterator[bytes]:
        """Of each pod that node 0 still has, oldest first."""
        first = [pod for pod in self.api.items(self.path(PODS), {JOB: handle.id}) if pods.rank(pod) == 0]
        for pod in sorted(filter(pods.has_started, first), key=lambda pod: pod["metadata"]["creationTimestamp"]):
            yield self.api.read("GET", self._log_path(pod), container=CONTAINER) or b""

    def pod_log(self, handle: Handle, pod: Object, follow: bool) -> Iterator[bytes]:
        yield from self.api.send(
            "GET", self._log_path(pod), patient=True, container=CONTAINER, follow=str(follow).lower()
        )

    def occupant(self, name: str) -> Occupant | None:
        live = filter(self.is_live, self.api.items(self.path(self.job_kinds[0]), {RUN: name}))
        return next((Occupant(_labels(job)[FINGERPRINT], _labels(job).get(LEDGER, "")) for job in live), None)

    def remove(self, handle: Handle, claim: str) -> None:
        if not self.api.items(self.path(CONFIG_MAPS), {RUN: handle.name}):
            self.observe(handle)  # Raises if the job is on another cluster.
        self._clear({RUN: handle.name}, claim)

    def withdraw(self, name: str, ledger: str) -> None:
        """A job that has ended is left, so that its result is still there if the stack wants the run back."""
        self.stop_jobs(name, lambda job: _labels(job).get(LEDGER) == ledger and self.is_live(job))

    def stop_jobs(self, name: str, chosen: Callable[[Object], bool]) -> None:
        """Deletes jobs of a run, and waits until it has no pods but those of the others."""
        stay = set()
        for job in self.api.items(self.path(self.job_kinds[0]), {RUN: name}):
            job_name = job["metadata"]["name"]
            if chosen(job):
                self.api.read(
                    "PATCH", self.path(CONFIG_MAPS, job_name), {"metadata": {"annotations": {WITHDRAWN: "true"}}}
                )
                self.api.delete(self.path(self.job_kinds[0], job_name))
            else:
                stay.add(job_name)
        self._await_none(PODS, {RUN: name}, lambda pod: _labels(pod)[JOB] not in stay)

    def _clear(self, labels: Mapping[str, str], ledger: str, keep: Collection[str] = ()) -> set[str]:
        """Deletes the ledger's jobs with their objects, except the runs in `keep`. Returns the jobs that are left."""
        left = set()
        for kind in (*self.job_kinds, CONFIG_MAPS):
            for own in map(_labels, self.api.items(self.path(kind), labels)):
                if own.get(LEDGER) == ledger and own[RUN] not in keep:
                    self.api.delete(self.path(kind, own[JOB]))
                elif JOB in own:
                    left.add(own[JOB])
        # An object that its controller still holds could not be made again under the same name.
        for kind in (PODS, *self.job_kinds):
            self._await_none(kind, labels, lambda each: _labels(each).get(JOB) not in left)
        return left

    def release_claims(self, handle: Handle) -> None:
        """Deletes a job's pods that have ended. Even those keep a claim from being deleted."""
        for pod in filter(pods.has_ended, self.api.items(self.path(PODS), {JOB: handle.id})):
            self.api.delete(self.path(PODS, pod["metadata"]["name"]))

    def files_in_use(self, stack_id: str) -> set[str]:
        """The shared ConfigMaps and the keys in the bucket that the stack's jobs name."""
        found = self.api.items(self.path(CONFIG_MAPS), {STACK: cluster_wide(stack_id, self.namespace)})
        return {name for each in found for name in json.loads(each["metadata"].get("annotations", {}).get(USES, "[]"))}

    def clear_stack(self, stack_id: str, ledger: str, keep: Collection[str]) -> None:
        labels = {STACK: cluster_wide(stack_id, self.namespace)}
        if self._clear(labels, ledger, keep) and not keep:
            return  # Another stack of the same name is at work, and the rest may be its own.
        # With anything kept, what may be shared with it stays too.
        for kind, namespaced in [(CONFIG_MAPS, True), (SECRETS, True), *self.queue_kinds]:
            path = self.path(kind) if namespaced else path_of(*kind)
            with contextlib.suppress(Forbidden):  # Whoever may not list these has not made any.
                for described in (each["metadata"] for each in self.api.items(path, labels)):
                    owner = described["labels"].get(RUN) or described["labels"].get(QUEUE)
                    if owner not in keep if owner else not keep:
                        self.api.delete(f"{path}/{described['name']}")

    def _await_none(self, kind: Kind, labels: Mapping[str, str], matches: Callable[[Object], bool]) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        while left := [each["metadata"]["name"] for each in self.api.items(self.path(kind), labels) if matches(each)]:
            if time.monotonic() > deadline:
                fix = "Its node or its controller may be down. Mend that, or delete it by force, and try again."
                raise TrainstackError(f"{kind[1]}/{left[0]} is still there after {_STOP_SECONDS} s. {fix}")
            time.sleep(0.2)


def _labels(document: Object) -> dict[str, str]:
    return dict(document["metadata"].get("labels", {}))
