"""The Volcengine ML Platform, with vePFS."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from trainstack.common.checks import Check
from trainstack.planning.connection import Connection
from trainstack.planning.resource_request import ResourceRequest
from trainstack.runs.model import JobDefinition
from trainstack.runs.scheduler import Scheduler
from trainstack.targets.base import ManagedResource, OptionModels, TargetPlugin

if TYPE_CHECKING:
    from trainstack.planning.stack import StackPlan
    from trainstack.planning.target import Target


class VolcenginePlugin(TargetPlugin):
    def settings(self) -> "type[Target]":
        from trainstack.targets.volcengine.target import VolcengineTarget

        return VolcengineTarget

    def options(self) -> OptionModels:
        from trainstack.targets.volcengine.options import QueueOptions, RunOptions, StorageOptions

        return OptionModels("volcengine", RunOptions, QueueOptions, StorageOptions)

    def scheduler(self, connection: Connection) -> Scheduler[Any]:
        from trainstack.targets.volcengine.scheduler import VolcengineScheduler

        return VolcengineScheduler(connection)

    def managed_resources(self) -> Mapping[str, ManagedResource[Any, Any]]:
        from trainstack.targets.volcengine.queue import Fileset, VolcengineQueue

        return {"Queue": VolcengineQueue(), "Fileset": Fileset()}

    def resource_request(self, job: JobDefinition) -> ResourceRequest:
        from trainstack.targets.volcengine.stored import resource_request

        return resource_request(job)

    def checks(self, target: Any, stack: "StackPlan") -> Iterator[Check]:
        from trainstack.targets.volcengine.doctor import checks

        return checks(target, stack)


PLUGIN = VolcenginePlugin()
