"""The Pulumi resources of the local target."""

import json
from typing import Any

import pulumi

from trainstack.components.declared import DeclaredRun
from trainstack.components.job import declare_job, declare_queue, declare_snapshot
from trainstack.components.plugin import Watcher
from trainstack.components.queue import Queue
from trainstack.planning.plan import RunPlan
from trainstack.targets.local.render import job_request, queue_request, snapshot_address
from trainstack.targets.local.target import LocalTarget


def queue(component: Queue) -> list[pulumi.Resource]:
    return declare_queue(component, queue_request)


def job(run: DeclaredRun) -> tuple[Watcher, pulumi.Resource]:
    """The resource that reports on the run, and the one whose creation submits it. Here they are the same."""
    assert isinstance(run.target, LocalTarget)
    emulated = run.target.emulate_gpus if run.planned.early.spec.gpu_count else 0

    def request(plan: RunPlan) -> dict[str, Any]:
        scheduling = {"emulate_gpus": emulated} if emulated else {}
        return {"request": json.dumps(job_request(plan, emulated), ensure_ascii=False), "scheduling": scheduling}

    code, address = run.planned.early.run_files.code, snapshot_address(run.planned.early)
    snapshots = [declare_snapshot(run, "local:Snapshot", code, address)] if code else []
    declared = declare_job(run, "local:Job", request, *snapshots, secrets=run.secrets)
    return declared, declared
