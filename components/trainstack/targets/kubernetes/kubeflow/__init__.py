"""Kubeflow Trainer's TrainJobs, queued by Kueue or Volcano."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from trainstack.common.checks import Check
from trainstack.planning.connection import Connection
from trainstack.runs.scheduler import Scheduler
from trainstack.targets.kubernetes import KubernetesPlugin

if TYPE_CHECKING:
    from trainstack.planning.stack import StackPlan
    from trainstack.planning.target import Target


class KubeflowPlugin(KubernetesPlugin):
    def settings(self) -> "type[Target]":
        from trainstack.targets.kubernetes.kubeflow.target import KubeflowTarget

        return KubeflowTarget

    def scheduler(self, connection: Connection) -> Scheduler[Any]:
        from trainstack.targets.kubernetes.kubeflow.scheduler import KubeflowScheduler

        return KubeflowScheduler(connection)

    def checks(self, target: Any, stack: "StackPlan") -> Iterator[Check]:
        from trainstack.targets.kubernetes.kubeflow.doctor import checks

        return checks(target, stack)


PLUGIN = KubeflowPlugin()
