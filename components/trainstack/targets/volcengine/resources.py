"""The Pulumi resources of the Volcengine target."""

import json
from typing import Any

import pulumi

from trainstack.components.component import Part
from trainstack.components.declared import DeclaredRun
from trainstack.components.job import declare_job, declare_queue, declare_snapshot, store_inputs
from trainstack.components.plugin import PluginResource, Watcher
from trainstack.components.queue import Queue
from trainstack.components.storage import Storage
from trainstack.planning.plan import RunPlan
from trainstack.spec.parsing import options
from trainstack.targets.volcengine.options import Platform, RunOptions
from trainstack.targets.volcengine.render import fileset_request, instance_type, job_request, queue_request


def _platform(component: Part[Any]) -> Platform:
    assert isinstance(component.target, Platform)
    return component.target


def queue(component: Queue) -> list[pulumi.Resource]:
    return declare_queue(component, lambda plan: queue_request(_platform(component), plan))


def storage(component: Storage) -> list[pulumi.Resource]:
    if (early := fileset_request(component.planned.early)) is None:
        return []
    inputs = component.planned.inputs(early, lambda plan: fileset_request(plan) or {}, ("file_system", "path"))
    options = component.options(retain_on_delete=True)
    return [PluginResource("volcengine:Fileset", component.key, {"site": component.target.site(), **inputs}, options)]


def job(run: DeclaredRun) -> tuple[Watcher, pulumi.Resource]:
    platform, early = _platform(run), run.planned.early

    def request(plan: RunPlan) -> dict[str, Any]:
        chosen = options(RunOptions, plan.spec.volcengine).model_dump(mode="json", exclude_defaults=True)
        implied = {"instance_type": instance_type(platform, plan), "zone": platform.zone}
        scheduling = {"volcengine": {key: value for key, value in implied.items() if value} | chosen}
        queue = {"queue": platform.queue} if platform.queue and not plan.queue else {}
        return {"request": json.dumps(job_request(platform, plan)), "scheduling": scheduling | queue}

    snapshots = []
    extras: dict[str, Any] = {}
    if code := early.run_files.code:
        sent = platform.transport.locate(early.stack_id, code)
        stored = store_inputs(platform.code_store) if sent.in_store else {}
        mark = run.deployment.ledger.resource.mark
        snapshots.append(declare_snapshot(run, "volcengine:Snapshot", code, sent.address, ledger=mark, **stored))
        # As a secret, the archive is not printed in a diff.
        content: pulumi.Output[str] = pulumi.Output.secret(snapshots[0].content)
        extras = {"keys": stored["keys"]} if stored else {"content": content}
    declared = declare_job(run, "volcengine:Job", request, *snapshots, secrets=run.secrets, extras=extras)
    return declared, declared
