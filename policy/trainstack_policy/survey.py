"""What the pack has seen of a stack so far.

The ledger comes before every run and lists them all, so the whole stack is judged before anything is launched. Each
job is then judged again by what is really sent, and counts with whichever is more.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from trainstack import targets
from trainstack.common.names import resource_name
from trainstack.common.records import UNKNOWN, Document
from trainstack.planning.resource_request import ANY_TYPE, Capacity, ResourceRequest
from trainstack.runs.ledger import LedgerInputs
from trainstack.runs.model import JobDefinition
from trainstack.runs.points import PointsInputs
from trainstack.targets.base import QueueInputs
from trainstack_policy.workloads import NOT_KNOWN, RUNTIMES, UNREADABLE, queue_gpus, workload_resources
from trainstack_trainer.node.gpu_types import same_gpu_type


@dataclass(frozen=True)
class Job:
    title: str
    resources: ResourceRequest
    queue_key: str | None = None
    is_run: bool = True
    """False for an object that the program declares without our components."""

    def may_use(self, gpu_type: str) -> bool:
        """Whether the job may get GPUs of this type. One that names no type may get any."""
        named = self.resources.gpu_type
        return not named or same_gpu_type(gpu_type, named) or same_gpu_type(named, gpu_type)


@dataclass(frozen=True)
class Queue:
    title: str
    name: str
    capacity: Capacity

    def most(self, gpu_type: str | None) -> float:
        if self.capacity.unlimited or gpu_type is None:
            return self.capacity.total
        alike = [name for name in self.capacity.gpus if same_gpu_type(gpu_type, name) or same_gpu_type(name, gpu_type)]
        # A run of that type in a queue that names another shows that the queue's name binds nothing.
        return sum(self.capacity.gpus[name] for name in alike) if alike else self.capacity.total


@dataclass
class Added:
    """What one resource has added to the survey."""

    jobs: list[Job] = field(default_factory=list)
    queues: list[Queue] = field(default_factory=list)
    grew: bool = False
    """Whether the stack may now hold more than before."""


class Survey:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.queues: dict[str, Queue] = {}
        self._runtimes: list[Document] = []
        self._train_jobs: dict[str, tuple[str, Document]] = {}
        self._matched: dict[str, str] = {}

    def most_at_once(self, counts: Callable[[Job], bool], gpu_type: str | None = None) -> float:
        """The most GPUs that the counted jobs can hold at once.

        Those in a queue of the stack's own are capped by it.
        """
        asked: dict[str | None, int] = {}
        for job in filter(counts, self.jobs.values()):
            key = f"queue {resource_name(job.queue_key or '')}"
            behind = key if key in self.queues and self.queues[key].name == job.resources.queue else None
            asked[behind] = asked.get(behind, 0) + job.resources.gpus
        return sum(min(gpus, self.queues[key].most(gpu_type) if key else math.inf) for key, gpus in asked.items())

    def see(self, urn: str, token: str, name: str, inputs: Document) -> Added:
        package, module, kind = token.split(":")
        added = Added()
        if token == "trainstack:index:Ledger":
            self._see_ledger(LedgerInputs.load(inputs), added)
        elif package == "trainstack" and kind == "Queue":
            self._add_queue(urn, name, QueueInputs.load(inputs).capacity(), added)
        elif package == "trainstack" and kind == "Points":
            for key, job in PointsInputs.load(inputs).definitions.items():
                self._see_job(f"{urn}#{key}", module, kind, resource_name(key), key, job, added)
        elif package == "trainstack":
            try:
                definition = JobDefinition.load(inputs)
            except UNREADABLE:
                definition = None
            self._see_job(urn, module, kind, name, inputs["run"], definition, added)
        else:
            for index, document in enumerate(_documents(kind, module, inputs)):
                self._see_object(f"{urn}#{index}", name, document, added)
        return added

    def _see_ledger(self, ledger: LedgerInputs, added: Added) -> None:
        for entry in ledger.queues.values():
            queue = Queue(f"Queue `{entry.queue}`", entry.name, entry.capacity)
            self.queues[f"queue {resource_name(entry.queue)}"] = queue
            added.queues.append(queue)
        for run in ledger.runs.values():
            if not run.suspended:
                job = Job(f"Run `{run.run}`", run.resources, run.queue)
                self.jobs[f"run {resource_name(run.run)}"] = job
                added.jobs.append(job)
        added.grew = True

    def _see_job(
        self, urn: str, module: str, kind: str, name: str, run: str, job: JobDefinition | None, added: Added
    ) -> None:
        if job and job.scheduling.suspend:
            return
        resources = ResourceRequest(uncountable=NOT_KNOWN)
        with contextlib.suppress(*UNREADABLE):
            resources = targets.plugin(module).resource_request(job) if job else resources
        # A `Run` launches nothing itself, and so stands for its run beside the object that does.
        key = self._key(urn, "run", name) if kind != "Run" else f"run {name}"
        self._add_job(key, Job(f"Run `{run}`", resources), added)

    def _see_object(self, urn: str, name: str, document: Document, added: Added) -> None:
        title = f"{document['kind']} `{name}`"
        if document["kind"] in RUNTIMES:
            self._runtimes.append(document)
            for other, (other_name, job) in self._train_jobs.items():
                self._see_object(other, other_name, job, added)
        elif (gpus := queue_gpus(document)) is not None:
            unlimited = "it has no cap on GPUs, or may borrow without limit" if gpus == math.inf else ""
            self._add_queue(urn, name, Capacity({ANY_TYPE: 0 if unlimited else int(gpus)}, unlimited), added, title)
        elif resources := workload_resources(document, self._runtimes):
            key = self._key(urn, "run", name)
            if key != urn:
                resources = _as_listed(resources, self.jobs[key].resources, document)
            elif document["kind"] == "TrainJob":
                self._train_jobs[urn] = name, document
            self._add_job(key, Job(title, resources, is_run=False), added)

    def _key(self, urn: str, section: str, name: str) -> str:
        """The key under which a resource counts.

        The first resource under a component is the run or the queue that the ledger lists. Any other is counted on top.
        """
        key, parents = f"{section} {name}", ("TrainingRun", "Sweep") if section == "run" else ("Queue",)
        under = any(f"trainstack:index:{parent}$" in urn for parent in parents)
        listed = under and key in (self.jobs if section == "run" else self.queues)
        return key if listed and self._matched.setdefault(key, urn) == urn else urn

    def _add_job(self, key: str, job: Job, added: Added) -> None:
        known = self.jobs.get(key)
        if known and key.startswith("run "):
            if job.resources.uncountable == NOT_KNOWN:
                return  # Its arguments come later. Its counts are plain values, and the ledger has them.
            job = replace(known, resources=replace(job.resources, gpus=max(job.resources.gpus, known.resources.gpus)))
        if job != known:
            added.jobs.append(job)
            added.grew |= known is None or _weight(job) != _weight(known)
            self.jobs[key] = job

    def _add_queue(self, urn: str, name: str, capacity: Capacity, added: Added, title: str = "") -> None:
        key = self._key(urn, "queue", name)
        known = self.queues.get(key)
        if known is None or capacity.total > known.capacity.total:
            queue = replace(known, capacity=capacity) if known else Queue(title or f"Queue `{name}`", "", capacity)
            self.queues[key], added.grew = queue, True
            added.queues.append(queue)


def _weight(job: Job) -> tuple[object, ...]:
    return job.resources.gpus, job.resources.gpu_type, job.resources.queue, job.resources.gpu_hours


def _as_listed(sent: ResourceRequest, listed: ResourceRequest, document: Document) -> ResourceRequest:
    """A run's own object shows its GPUs, images and queue. The rest is in its request, which has been read already."""
    queue = listed.queue if document.get("metadata") == UNKNOWN or not listed.queue else sent.queue
    return replace(listed, gpus=sent.gpus, uncountable=sent.uncountable, images=sent.images, queue=queue)


def _documents(kind: str, module: str, inputs: Document) -> Iterator[Document]:
    """The Kubernetes objects in a resource's inputs. Their kind is taken from its type, whatever its inputs say."""
    if kind.endswith("List") and isinstance(inputs.get("items"), list):
        for item in inputs["items"]:
            yield from _documents(kind.removesuffix("List"), module, item if isinstance(item, dict) else {"spec": item})
    else:
        yield inputs | {"kind": kind.removesuffix("Patch"), "apiVersion": module}
