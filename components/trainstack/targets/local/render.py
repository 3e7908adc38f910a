"""What the local scheduler is sent."""

from typing import Any

from trainstack.common.names import digest
from trainstack.planning.fit import cpu_count
from trainstack.planning.manifest import OWN_VARIABLES, manifest
from trainstack.planning.plan import QueuePlan, RunPlan


def queue_request(queue: QueuePlan) -> dict[str, Any]:
    gpu_type, gpus = next(iter(queue.spec.gpus_by_type.items()))
    capacity = {"gpus": gpus, "gpu_type": gpu_type, "cpus": queue.spec.cpus}
    memory = queue.spec.memory and int(queue.spec.memory)
    return {"name": queue.name, "key": queue.key, **capacity, "memory": memory}


def job_request(run: RunPlan, emulate_gpus: int) -> dict[str, Any]:
    code = {"archive": snapshot_address(run)}
    return {
        "queue": run.queue and run.queue.name,
        "priority": run.priority if isinstance(run.priority, int) else 0,
        "gpus": run.spec.gpu_count,
        "cpus": cpu_count(run.spec),
        "memory": run.spec.node_count * (run.spec.memory_per_node or 0),
        "emulate_gpus": emulate_gpus,
        "manifest": manifest(run, variables=OWN_VARIABLES, code=code, real_gpus=not emulate_gpus),
    }


def snapshot_address(run: RunPlan) -> str:
    """Inside the spool. Two folders with the same files have an archive each, so that either can be deleted."""
    code = run.run_files.code
    return f"snapshots/{run.stack_id}/{digest(code.label)[:8]}-{code.digest[:32]}.tar.gz" if code else ""
