"""This machine. Each running job has a supervisor process, and while jobs wait, one dispatcher admits them."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from trainstack.common.checks import Check
from trainstack.planning.connection import Connection
from trainstack.planning.resource_request import ResourceRequest
from trainstack.runs.model import JobDefinition
from trainstack.targets.base import ManagedResource, TargetPlugin

if TYPE_CHECKING:
    from trainstack.planning.stack import StackPlan
    from trainstack.planning.target import Target
    from trainstack.runs.scheduler import Scheduler


class LocalPlugin(TargetPlugin):
    def settings(self) -> "type[Target]":
        from trainstack.targets.local.target import LocalTarget

        return LocalTarget

    def scheduler(self, connection: Connection) -> "Scheduler[Any]":
        from trainstack.targets.local.scheduler import LocalScheduler

        return LocalScheduler(connection)

    def managed_resources(self) -> Mapping[str, ManagedResource[Any, Any]]:
        from trainstack.targets.local.queue import LocalQueue

        return {"Queue": LocalQueue()}

    def resource_request(self, job: JobDefinition) -> ResourceRequest:
        from trainstack.targets.local.resource_request import resource_request

        return resource_request(job)

    def checks(self, target: Any, stack: "StackPlan") -> Iterator[Check]:
        from trainstack.targets.local.doctor import checks

        return checks(target, stack)


PLUGIN = LocalPlugin()
