"""Checks the cluster, its Trainer, and what queues the TrainJobs."""

from collections.abc import Iterator

from trainstack.diagnosis import Check
from trainstack.kubernetes.client import KubernetesClient
from trainstack.kubernetes.doctor import cluster_checks, volcano_serves
from trainstack.stackfile.stack import StackPlan
from trainstack.targets.kubeflow.client import CLIENT
from trainstack.targets.kubeflow.preflight import check_release
from trainstack.targets.kubeflow.target import KubeflowTarget
from trainstack.targets.kubeflow.trainjob import KUEUE, TRAINER


def checks(target: KubeflowTarget, stack: StackPlan) -> Iterator[Check]:
    client = CLIENT(target.site())
    yield from cluster_checks(client, "kubeflow")
    yield Check("Trainer", lambda: _release(client, TRAINER), needs=("scheduler",))
    if target.scheduler == "volcano":
        yield Check("Volcano", lambda: volcano_serves(client), needs=("scheduler",))
    elif stack.queues:
        yield Check("Kueue", lambda: _release(client, KUEUE), needs=("scheduler",))


def _release(client: KubernetesClient, api_version: str) -> str:
    check_release(client, api_version)
    return f"it serves {api_version}, and is new enough"
