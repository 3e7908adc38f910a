"""Finds runs that do not suit what they run on: their queue, their GPUs' arithmetic, or the node launcher."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from trainstack.common.errors import Problem, count, suggest
from trainstack.common.units import format_size
from trainstack.spec.queue import QueueSpec
from trainstack.spec.run import RunSpec
from trainstack.spec.trainer import Llama
from trainstack_trainer.node.accelerate import PLAIN_TYPES, SHARDED_TYPES, distributed_type
from trainstack_trainer.node.gpu_types import same_gpu_type


def cpu_count(run: RunSpec) -> float:
    """The CPUs of the whole run. Without `cpus_per_node`, each process counts as one."""
    return round(run.node_count * (run.cpus_per_node or run.node_processes), 3)


def capacity_errors(run: RunSpec, queue: QueueSpec, borrowable_gpus: float = 0) -> Iterator[Problem]:
    def never(asked: str, held: str, key: str) -> Problem:
        fix = f"Ask for less, or raise the queue's `{key}`."
        return Problem((), f"it needs {asked} and could never start: queue `{run.queue}` holds {held}. {fix}")

    nodes = count(run.node_count, "node")
    offered = queue.gpus_by_type
    usable = [
        gpus for name, gpus in offered.items() if not (name and run.gpu_type) or same_gpu_type(run.gpu_type, name)
    ]
    if run.gpu_count and not usable:
        types = " and ".join(map(str, offered))
        message = f"queue `{run.queue}` holds only {types}. Ask for that, or choose another queue."
        yield Problem(("gpu_type",), message, run.gpu_type)
    elif run.gpu_count > (most := max(usable, default=0)) + borrowable_gpus:
        held = f"{most} of one type" if len(offered) > 1 else str(most)
        if borrowable_gpus:
            held += f" and can borrow {borrowable_gpus:g}"
        yield never(f"{count(run.gpu_count, 'GPU')} ({nodes} x {run.node_gpus})", held, "gpus")
    if queue.cpus is not None and cpu_count(run) > queue.cpus:
        yield never(f"{count(cpu_count(run), 'CPU')} on {nodes}", f"{queue.cpus:g}", "cpus")
    memory = run.node_count * (run.memory_per_node or 0)
    if queue.memory is not None and memory > queue.memory:
        yield never(f"{format_size(memory)} of memory on {nodes}", format_size(queue.memory), "memory")


def precision_warnings(run: RunSpec) -> Iterator[Problem]:
    """Warns of a Llama that is in float32 on GPUs only because that is the default, which no release may change."""
    trainer = run.trainer
    on_gpus = isinstance(trainer, Llama) and run.gpu_count and trainer.device != "cpu"
    if trainer and on_gpus and "dtype" not in trainer.model_fields_set and not run.frozen:
        cause = "the default, `float32`, leaves the GPUs' tensor cores idle, so training can be several times slower"
        fix = "Set `bfloat16`, which makes a new run. To keep the run as it is without this warning, set `float32`."
        yield Problem(("trainer", "dtype"), f"{cause}. {fix}", warning=True)


def accelerate_problems(spec: RunSpec, config: Mapping[str, Any]) -> Iterator[Problem]:
    """The settings in a user's Accelerate config that cannot work under the node launcher."""

    def problem(message: str) -> Problem:
        return Problem(("accelerate", "config_file"), message, spec.accelerate.config_file)

    kind, kinds = distributed_type(config), (*PLAIN_TYPES, *SHARDED_TYPES)
    if config.get("compute_environment", "LOCAL_MACHINE") != "LOCAL_MACHINE":
        yield problem("it submits a job of its own. Set its `compute_environment` to LOCAL_MACHINE.")
    elif kind not in kinds:
        yield problem(f"its `distributed_type` {kind} cannot be started here. {suggest(kind, kinds, 'types')}")
    elif kind in SHARDED_TYPES and not spec.node_gpus:
        yield problem(f"{kind} needs GPUs, and the run has none. Add `gpus`.")
    elif (ranks := math.prod((sizes := _mesh_sizes(config)).values())) not in (1, spec.world_size):
        mesh = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
        cause = f"its `parallelism_config` needs {ranks} ranks ({mesh}), and the run has {spec.world_size}"
        message = f"{cause}. Change those sizes, or the run's `gpus` or `nodes`."
        yield Problem.on_start(("accelerate", "config_file"), message, spec.accelerate.config_file)


def _mesh_sizes(config: Mapping[str, Any]) -> dict[str, int]:
    """The sizes whose product Accelerate compares with the number of ranks. There are none if it does not compare."""
    section = config.get("parallelism_config")
    if not isinstance(section, dict):
        return {}
    names = ("dp_replicate", "dp_shard", "tp", "cp", "sp")
    sizes = {name: section.get(f"parallelism_config_{name}_size", 1) for name in names}
    is_deepspeeds = sizes["sp"] != 1 and section.get("parallelism_config_sp_backend", "deepspeed") == "deepspeed"
    return {} if is_deepspeeds or not all(isinstance(size, int) and size > 0 for size in sizes.values()) else sizes
