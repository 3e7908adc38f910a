"""Checks the cluster, its Trainer, and what queues the TrainJobs."""

from collections.abc import Iterator

from trainstack.common.checks import Check
from trainstack.planning.stack import StackPlan
from trainstack.targets.kubernetes.doctor import cluster_checks, volcano_serves
from trainstack.targets.kubernetes.kubeflow.preflight import check_release
from trainstack.targets.kubernetes.kubeflow.scheduler import KubeflowScheduler
from trainstack.targets.kubernetes.kubeflow.target import KubeflowTarget
from trainstack.targets.kubernetes.kubeflow.trainjob import KUEUE, TRAINER
from trainstack.targets.kubernetes.scheduler import KubernetesScheduler


def checks(target: KubeflowTarget, stack: StackPlan) -> Iterator[Check]:
    client = KubeflowScheduler(target.connection())
    yield from cluster_checks(client, "kubeflow")
    yield Check("Trainer", lambda: _release(client, TRAINER), needs=("scheduler",))
    if target.scheduler == "volcano":
        yield Check("Volcano", lambda: volcano_serves(client), needs=("scheduler",))
    elif stack.queues:
        yield Check("Kueue", lambda: _release(client, KUEUE), needs=("scheduler",))


def _release(client: KubernetesScheduler, api_version: str) -> str:
    check_release(client, api_version)
    return f"it serves {api_version}, and is new enough"
