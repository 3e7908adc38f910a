"""The Pulumi resources of the Slurm target."""

import json
from typing import Any

import pulumi

from trainstack.components.component import Part
from trainstack.components.declared import DeclaredRun
from trainstack.components.job import declare_job, declare_queue, declare_snapshot
from trainstack.components.plugin import Watcher
from trainstack.components.queue import Queue
from trainstack.planning.plan import RunPlan
from trainstack.spec.parsing import options
from trainstack.targets.slurm.options import RunOptions
from trainstack.targets.slurm.script import script
from trainstack.targets.slurm.target import SlurmTarget

_SETTINGS = {"partition", "account", "qos", "container", "gpu_flag"}


def _cluster(component: Part[Any]) -> SlurmTarget:
    assert isinstance(component.target, SlurmTarget)
    return component.target


def queue(component: Queue) -> list[pulumi.Resource]:
    return declare_queue(component, _cluster(component).queue_request)


def job(run: DeclaredRun) -> tuple[Watcher, pulumi.Resource]:
    cluster, early, scope = _cluster(run), run.planned.early, run.deployment.planner.scope

    def request(plan: RunPlan) -> dict[str, Any]:
        chosen = options(RunOptions, plan.spec.slurm).model_dump(mode="json", exclude_defaults=True)
        scheduling = {"slurm": cluster.model_dump(include=_SETTINGS, exclude_defaults=True) | chosen}
        return {
            "request": json.dumps(cluster.job_request(plan, scope)),
            "script": script(cluster, plan),
            "scheduling": scheduling,
        }

    code = early.run_files.code
    snapshots = [declare_snapshot(run, "slurm:Snapshot", code, cluster.snapshot_address(early, scope))] if code else []
    declared = declare_job(run, "slurm:Job", request, *snapshots, secrets=run.secrets)
    return declared, declared
