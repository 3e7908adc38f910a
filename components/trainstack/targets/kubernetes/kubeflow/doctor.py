"""Checks the cluster, its Trainer, and what queues the TrainJobs."""

from collections.abc import Iterator

from trainstack.common.checks import Check
from trainstack.planning.stack import StackPlan
from trainstack.targets.kubernetes.doctor import cluster_checks, volcano_serves
from trainstack.targets.kubernetes.kubeflow.preflight import (
    KUEUE_RELEASE,
    TRAINER_FOR_VOLCANO,
    TRAINER_RELEASE,
    Release,
    check_release,
)
from trainstack.targets.kubernetes.kubeflow.scheduler import KubeflowScheduler
from trainstack.targets.kubernetes.kubeflow.target import KubeflowTarget
from trainstack.targets.kubernetes.scheduler import KubernetesScheduler


def checks(target: KubeflowTarget, stack: StackPlan) -> Iterator[Check]:
    client = KubeflowScheduler(target.connection())
    yield from cluster_checks(client, target, stack)
    trainer = TRAINER_FOR_VOLCANO if target.scheduler == "volcano" else TRAINER_RELEASE
    yield Check("Trainer", lambda: _release(client, trainer), needs=("scheduler",))
    if target.scheduler == "volcano":
        yield Check("Volcano", lambda: volcano_serves(client), needs=("scheduler",))
    elif stack.queues:
        yield Check("Kueue", lambda: _release(client, KUEUE_RELEASE), needs=("scheduler",))


def _release(client: KubernetesScheduler, release: Release) -> str:
    check_release(client, release)
    return f"it serves {release.api_version}, and is {release.version} or later"
