"""Volcano's gang-scheduled Jobs, in its own queues."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from trainstack.common.checks import Check
from trainstack.planning.connection import Connection
from trainstack.runs.scheduler import Scheduler
from trainstack.targets.kubernetes import KubernetesPlugin

if TYPE_CHECKING:
    from trainstack.planning.stack import StackPlan
    from trainstack.planning.target import Target


class VolcanoPlugin(KubernetesPlugin):
    def settings(self) -> "type[Target]":
        from trainstack.targets.kubernetes.volcano.target import VolcanoTarget

        return VolcanoTarget

    def scheduler(self, connection: Connection) -> Scheduler[Any]:
        from trainstack.targets.kubernetes.volcano.scheduler import VolcanoScheduler

        return VolcanoScheduler(connection)

    def checks(self, target: Any, stack: "StackPlan") -> Iterator[Check]:
        from trainstack.targets.kubernetes.volcano.doctor import checks

        return checks(target, stack)


PLUGIN = VolcanoPlugin()
