"""The inputs of the resource that stands for a run on every target, and of its queue and its snapshot."""

from collections.abc import Callable, Mapping
from typing import Any

import pulumi

from trainstack import targets
from trainstack.archives.run_files import Code
from trainstack.components.declared import DeclaredRun
from trainstack.components.plugin import Carrier, PluginResource, Watcher
from trainstack.components.queue import Queue
from trainstack.planning.identity import computation
from trainstack.planning.plan import QueuePlan, RunPlan, versions
from trainstack.spec.code_store import CodeStore

_LATE = ("fingerprint", "spec", "scheduling", "output", "output_as_written", "request", "script")


def declare_job(
    run: DeclaredRun, token: str, request: Callable[[RunPlan], Mapping[str, Any]], *after: pulumi.Resource, **more: Any
) -> Watcher:
    """`request` gives the target's own inputs, and may add to `scheduling`. `more` are further inputs."""

    def render(plan: RunPlan) -> dict[str, Any]:
        own = dict(request(plan))
        return {
            "site": run.target.site(),
            "stack": plan.stack_id,
            "name": plan.name,
            "run": plan.key,
            "fingerprint": plan.fingerprint,
            "spec": computation(plan.spec, plan.run_files, plan.storage, versions(plan.after)),
            "scheduling": plan.scheduling() | own.pop("scheduling", {}),
            "nodes": plan.spec.node_count,
            "gpus": plan.spec.gpu_count,
            "output": plan.output,
            "output_as_written": plan.spec.output or "",
            "frozen": plan.spec.frozen,
            "unshippable": plan.run_files.error,
            **own,
        }

    early = render(run.planned.early)
    run.enter_in_ledger(targets.load(run.target.kind, "resource_request").resources(early))
    inputs = run.planned.inputs(early, render, _LATE) | {"ledger": run.deployment.ledger.resource.mark} | more
    if run.upstream and run.chained:
        inputs["after"] = run.upstream_handles
    return Watcher(token, run.key, inputs, run.options(*run.prerequisites, *after))


def declare_queue(queue: Queue, request: Callable[[QueuePlan], Mapping[str, Any]]) -> list[pulumi.Resource]:
    """For a target whose queues our provider makes. `request` gives the target's own inputs."""
    if queue.planned.early.spec.existing:
        return []
    inputs = {"site": queue.target.site(), "ledger": queue.deployment.ledger.resource.mark}
    token = f"{queue.target.kind}:Queue"
    return [PluginResource(token, queue.key, {**inputs, **request(queue.planned.early)}, queue.options())]


def declare_snapshot(run: DeclaredRun, token: str, code: Code, address: str, **more: Any) -> Carrier:
    """One for all the runs that share a folder. `address` is where the target keeps the archive."""

    def declare(name: str) -> Carrier:
        inputs = {
            "site": run.target.site(),
            "address": address,
            "folder": code.folder,
            "digest": code.digest,
            # Pulumi hides keys that start with two underscores, as __init__.py does.
            "files": {f"./{name}": mode_and_hash[:9] for name, mode_and_hash in code.files.items()},
        }
        return Carrier(token, name, inputs | more, pulumi.ResourceOptions(depends_on=[run.deployment.ledger.resource]))

    return run.once_per_site(token, code.label, declare)


def store_inputs(store: CodeStore | None) -> dict[str, Any]:
    """The further inputs of a snapshot that goes through a bucket."""
    if store is None:
        return {}
    keys = store.model_dump(include={"access_key", "secret_key"}, exclude_none=True)
    return {"bucket": store.location(), "keys": pulumi.Output.secret(keys)}
