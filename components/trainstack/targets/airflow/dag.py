"""The DAG's file. It names no folder and no run, and the user's text enters it only through `repr`."""

from typing import Any

from trainstack.common.names import digest
from trainstack.planning.plan import RunPlan
from trainstack.spec.parsing import options
from trainstack.targets.airflow.options import Installation, RunOptions
from trainstack.targets.airflow.pod import pod_override

_HEAD = '''\
"""A training run. trainstack writes this file on `pulumi up`, and removes it on `pulumi destroy`."""

import sys
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, BaseOperator, BaseSensorOperator

'''
_BODY = '''
HERE = Path(__file__).absolute()
FILES = HERE.parent / "_files" / HERE.stem


def tasks():
    """The tasks' code travels with the run, so the workers need nothing installed."""
    sys.path.insert(0, str(FILES / "runtime.zip"))
    from trainstack_trainer.airflow import tasks

    return tasks


class Step(BaseOperator):
    def execute(self, context):
        return getattr(tasks(), self.task_id)(FILES, context["ti"])


class Node(BaseSensorOperator):
    """A sensor, so that it holds no worker until node 0 has the GPUs of the whole run."""

    def poke(self, context):
        return tasks().node(FILES, context["ti"], int(self.task_id.removeprefix("node_")), GPU_TYPE, START_SECONDS)

    def on_kill(self):
        tasks().kill()


with DAG(
    HERE.stem,
    description=REVISION,
    schedule=None,
    max_active_runs=1,
    max_active_tasks=NODES,
    is_paused_upon_creation=False,
    tags=TAGS,
    default_args={"weight_rule": "absolute", "priority_weight": 2**30, "retries": 0, "execution_timeout": None}
    | EVERY_TASK,
):
    # A sensor that comes again before the scheduler has noticed its last end is taken for failed, hence the 30 s.
    each = {"mode": "reschedule", "poke_interval": 30, "timeout": timedelta(days=3650)}
    each |= {"retries": RETRIES, "retry_delay": timedelta(seconds=RETRY_SECONDS), **NODE_TASKS}
    if POD:
        from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator

        pod = PodGenerator.deserialize_model_dict(POD)
        each["executor_config"] = {**each.get("executor_config", {}), "pod_override": pod}
    # Node 0 takes all the slots at once, so that no two runs get half of theirs. The others then go before any new run.
    nodes = [Node(task_id="node_0", **FIRST_NODE, **each)]
    nodes += [Node(task_id=f"node_{rank}", **each) for rank in range(1, NODES)]
    last = {"trigger_rule": "all_done"}
    # Where the DAGs folder is copied from a bucket, the run's files may reach a worker minutes after its DAG.
    prepare = Step(task_id="prepare", retries=20, retry_delay=timedelta(seconds=30))
    prepare >> nodes >> Step(task_id="clean_up", **last) >> Step(task_id="summary", **last)
'''


def pool(run: RunPlan) -> dict[str, Any]:
    """The task arguments that put a run in its queue's pool. A run without GPUs takes no slot there."""
    return {"pool": run.queue.name, "pool_slots": run.spec.gpu_count} if run.queue and run.spec.gpu_count else {}


def settings(airflow: Installation, run: RunPlan) -> dict[str, Any]:
    """The constants at the top of the DAG's file."""
    chosen = options(RunOptions, run.spec.airflow)
    queue = chosen.worker_queue or airflow.worker_queue
    found = {
        "NODES": run.spec.node_count,
        "GPU_TYPE": run.gpu_type,
        "RETRIES": run.spec.retries,
        "RETRY_SECONDS": int(chosen.retry_delay.total_seconds()),
        "START_SECONDS": int(chosen.start_timeout.total_seconds()),
        "TAGS": ["trainstack", *chosen.tags],
        "EVERY_TASK": {"owner": chosen.owner or airflow.owner or "trainstack"} | ({"queue": queue} if queue else {}),
        "FIRST_NODE": pool(run) | {"priority_weight": run.priority if isinstance(run.priority, int) else 0},
        "NODE_TASKS": chosen.task,
        "POD": None if chosen.pod is None else pod_override(chosen.pod, run.spec),
    }
    # By this we tell whether Airflow has parsed the file as it is now.
    return found | {"REVISION": f"trainstack {digest([found, _BODY])[:12]}"}


def script(airflow: Installation, run: RunPlan) -> str:
    return _HEAD + "".join(f"{name} = {value!r}\n" for name, value in settings(airflow, run).items()) + _BODY
