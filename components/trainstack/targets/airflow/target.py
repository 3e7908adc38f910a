"""What `kind: airflow` sends, and what it cannot run."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from trainstack.common.errors import Problem
from trainstack.planning.manifest import OWN_VARIABLES, manifest
from trainstack.planning.plan import QueuePlan, RunPlan, StoragePlan
from trainstack.planning.target import HostTarget
from trainstack.spec.parsing import parse
from trainstack.targets.airflow import dag
from trainstack.targets.airflow.options import Installation, RunOptions


class AirflowTarget(Installation, HostTarget):
    kind: Literal["airflow"] = "airflow"

    def job_request(self, run: RunPlan) -> dict[str, Any]:
        told = manifest(run, variables=OWN_VARIABLES, code={"archive": "code.tar.gz"})
        # Airflow counts the retries. Its own time-out would leave the workers no time to save.
        limits = {"seconds": run.limit_seconds, "retries": 2**31}
        return {
            "manifest": told | {"limits": limits, "relay_metrics": True},
            "snapshot": run.snapshot_name,
            "settings": dag.settings(self, run),
            "own_queue": run.in_own_queue,
        }

    def check_queue(self, queue: QueuePlan) -> Iterator[Problem]:
        if len(queue.spec.gpus_by_type) > 1:
            yield Problem(("gpus",), "on Airflow these types share one pool.", warning=True)
        for key in ("cpus", "memory"):
            if getattr(queue.spec, key):
                yield Problem((key,), "a pool counts only GPUs, so this holds back no run.", warning=True)

    def check_run(self, run: RunPlan) -> Iterator[Problem]:
        yield from parse(RunOptions, run.spec.airflow, ("airflow",))[1]
        if run.spec.image:
            yield Problem(
                ("image",), "it is not used: the run starts on the workers as they are.", run.spec.image, True
            )
        if run.spec.node_count > 1 and run.spec.gpu_count and not run.queue:
            risk = (
                "it may hold some workers' GPUs while another run holds the rest, until one fails its `start_timeout`"
            )
            yield Problem((), f"without a `queue` {risk}.", warning=True)
        if isinstance(run.priority, str):
            yield Problem(("priority",), "it is not among its queue's `priorities`. Give a number.", run.priority)

    def render(self, queues: Sequence[QueuePlan], storage: Sequence[StoragePlan], runs: Sequence[RunPlan]) -> str:
        return "\n".join(f"# {run.id}.py, which writes to {run.output!a}\n{dag.script(self, run)}" for run in runs)


TARGET = AirflowTarget
