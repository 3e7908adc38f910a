"""The settings of `kind: kubeflow`, and what it cannot run."""

from collections.abc import Iterable, Iterator
from typing import Literal

from trainstack.demand.model import Capacity
from trainstack.errors import Problem
from trainstack.kubernetes import pod
from trainstack.kubernetes.names import CONTAINER, Object
from trainstack.kubernetes.objects import Generation
from trainstack.kubernetes.options import QueueOptions, RunOptions, options
from trainstack.kubernetes.target import KubernetesTarget
from trainstack.planning.plan import QueuePlan, RunPlan
from trainstack.targets.kubeflow import kueue, trainjob


class KubeflowTarget(KubernetesTarget):
    kind: Literal["kubeflow"] = "kubeflow"

    def queue_objects(self, queue: QueuePlan) -> list[Object]:
        return kueue.queue_objects(self, queue)

    def capacity(self, queue: QueuePlan) -> Capacity:
        own, chosen = super().capacity(queue), options(QueueOptions, queue.spec.kubernetes)
        if chosen.cohort and chosen.borrow is None:
            return Capacity(own.gpus, f"it may borrow from cohort {chosen.cohort} without limit")
        return Capacity({gpu_type: gpus + (chosen.borrow or 0) for gpu_type, gpus in own.gpus.items()})

    def borrowable_gpus(self, queue: QueuePlan, others: Iterable[QueuePlan]) -> float:
        return kueue.borrowable(self, queue, others)

    def priority_objects(self, run: RunPlan) -> list[Object]:
        numbered = run.queue and isinstance(run.priority, int)
        return [kueue.numbered_priority(self, run.stack_id, int(run.priority or 0))] if numbered else []

    def job_request(self, run: RunPlan) -> Object:
        chosen, request = options(RunOptions, run.spec.kubernetes), pod.request(self, run)
        labels = {"kueue.x-k8s.io/queue-name": run.queue.name} if run.queue else {}
        if run.queue and run.priority is not None:
            made = self.priority_objects(run)
            labels["kueue.x-k8s.io/priority-class"] = made[0]["metadata"]["name"] if made else str(run.priority)
        for rule, level in (("required", chosen.required_topology), ("preferred", chosen.preferred_topology)):
            if level:
                request["pod_annotations"][f"kueue.x-k8s.io/podset-{rule}-topology"] = level
        return request | {
            "job_labels": labels,
            "runtime": chosen.runtime and {"name": chosen.runtime, "kind": chosen.runtime_kind},
            "existing_queue": run.queue.spec.existing if run.queue else None,
            "existing_priority": run.priority if run.queue and isinstance(run.priority, str) else None,
        }

    def job_objects(self, generation: Generation) -> list[Object]:
        return trainjob.job_objects(generation)

    def check_queue(self, queue: QueuePlan) -> Iterator[Problem]:
        yield from super().check_queue(queue)
        yield from kueue.check_queue(self, queue)

    def check_run(self, run: RunPlan) -> Iterator[Problem]:
        yield from super().check_run(run)
        chosen = options(RunOptions, run.spec.kubernetes)
        if chosen.runtime:
            yield from _check_named_runtime(run, chosen)
        if run.priority is not None and not run.queue:
            yield Problem(("priority",), "it has no effect without a `queue`.", run.spec.priority, warning=True)
        if run.queue and not run.queue.spec.existing:
            offered = options(QueueOptions, run.queue.spec.kubernetes)
            for name in sorted(chosen.resources.keys() - offered.resources.keys() - {"ephemeral-storage"}):
                fix = "Add it to the queue's `kubernetes.resources`."
                yield Problem(
                    ("kubernetes", "resources", name),
                    f"queue `{run.queue.key}` has none, so it could never start. {fix}",
                )
            level = chosen.required_topology or chosen.preferred_topology
            if level and level not in offered.topology:
                yield Problem(
                    ("kubernetes",), f"{level} is no level of the queue's `kubernetes.topology`. Add it there."
                )


def _check_named_runtime(run: RunPlan, chosen: RunOptions) -> Iterator[Problem]:
    effect = "`retries` is not used" if run.spec.retries else "it may restart one node while the others hang"
    message = f"that runtime's own restart policy applies, so {effect}."
    yield Problem(("kubernetes", "runtime"), message, chosen.runtime, warning=True)
    fixed = chosen.pod_patch.keys() - {*trainjob.PATCHABLE["pod"], "containers"}
    containers = chosen.pod_patch.get("containers")
    for each in containers if isinstance(containers, list) else ():
        allowed = {*trainjob.PATCHABLE["container"], *trainjob.PATCHABLE["trainer"]}
        fixed |= each.keys() - allowed if isinstance(each, dict) and each.get("name") == CONTAINER else {"containers"}
    if fixed := fixed | ({"imagePullPolicy"} if chosen.image_pull_policy else set()):
        message = f"a job cannot set {', '.join(sorted(fixed))} in a runtime that is not its own. Remove `runtime`."
        yield Problem(("kubernetes", "runtime"), message, chosen.runtime)


TARGET = KubeflowTarget
