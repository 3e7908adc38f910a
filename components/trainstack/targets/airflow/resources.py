"""The Pulumi resources of the Airflow target."""

import json
from typing import Any

import pulumi

from trainstack.components.declared import DeclaredRun
from trainstack.components.job import declare_job, declare_queue, declare_snapshot
from trainstack.components.plugin import Watcher
from trainstack.components.queue import Queue
from trainstack.planning.plan import RunPlan
from trainstack.spec.parsing import options
from trainstack.targets.airflow.dag import script
from trainstack.targets.airflow.options import RunOptions
from trainstack.targets.airflow.target import AirflowTarget


def queue(component: Queue) -> list[pulumi.Resource]:
    capacity = component.target.capacity
    return declare_queue(component, lambda plan: {"name": plan.name, "gpus": int(capacity(plan).total)})


def job(run: DeclaredRun) -> tuple[Watcher, pulumi.Resource]:
    airflow, early = run.target, run.planned.early
    assert isinstance(airflow, AirflowTarget)

    def request(plan: RunPlan) -> dict[str, Any]:
        chosen = options(RunOptions, plan.spec.airflow).model_dump(mode="json", exclude_defaults=True)
        scheduling = {"airflow": airflow.model_dump(include={"worker_queue"}, exclude_none=True) | chosen}
        sent = json.dumps(airflow.job_request(plan))
        return {"request": sent, "script": script(airflow, plan), "scheduling": scheduling}

    code = early.run_files.code
    snapshots = [declare_snapshot(run, "airflow:Snapshot", code, early.snapshot_name)] if code else []
    declared = declare_job(run, "airflow:Job", request, *snapshots, secrets=run.secrets)
    return declared, declared
