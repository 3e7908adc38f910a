"""Airflow 3: a DAG for each run, with a task for each node."""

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


class AirflowPlugin(TargetPlugin):
    def settings(self) -> "type[Target]":
        from trainstack.targets.airflow.target import AirflowTarget

        return AirflowTarget

    def options(self) -> OptionModels:
        from trainstack.targets.airflow.options import RunOptions

        return OptionModels("airflow", RunOptions)

    def scheduler(self, connection: Connection) -> Scheduler[Any]:
        from trainstack.targets.airflow.scheduler import AirflowScheduler

        return AirflowScheduler(connection)

    def managed_resources(self) -> Mapping[str, ManagedResource[Any, Any]]:
        from trainstack.targets.airflow.queue import AirflowPool

        return {"Queue": AirflowPool()}

    def resource_request(self, job: JobDefinition) -> ResourceRequest:
        from trainstack.targets.airflow.stored import resource_request

        return resource_request(job)

    def checks(self, target: Any, stack: "StackPlan") -> Iterator[Check]:
        from trainstack.targets.airflow.doctor import checks

        return checks(target, stack)


PLUGIN = AirflowPlugin()
