"""Whether a run could ever start in a queue."""

from collections.abc import Iterator

from trainstack.errors import Problem, count
from trainstack.planning.gpus import same_gpu_type
from trainstack.spec.queue import QueueSpec
from trainstack.spec.run import RunSpec
from trainstack.units import format_size


def cpu_count(run: RunSpec) -> float:
    """A run that names no CPUs counts one for each process."""
    return round(run.node_count * (run.cpus_per_node or run.node_processes), 3)


def misfits(run: RunSpec, queue: QueueSpec) -> Iterator[Problem]:
    def never(asked: str, held: str, key: str) -> Problem:
        fix = f"Ask for less, or raise the queue's `{key}`."
        return Problem((), f"it needs {asked} and could never start: queue `{run.queue}` holds {held}. {fix}")

    nodes = count(run.node_count, "node")
    if run.gpu_count > queue.gpus:
        yield never(f"{count(run.gpu_count, 'GPU')} ({nodes} x {run.node_gpus})", str(queue.gpus), "gpus")
    if queue.cpus is not None and cpu_count(run) > queue.cpus:
        yield never(f"{count(cpu_count(run), 'CPU')} on {nodes}", f"{queue.cpus:g}", "cpus")
    memory = run.node_count * (run.memory_per_node or 0)
    if queue.memory is not None and memory > queue.memory:
        yield never(f"{format_size(memory)} of memory on {nodes}", format_size(queue.memory), "memory")
    if run.gpu_count and run.gpu_type and queue.gpu_type and not same_gpu_type(run.gpu_type, queue.gpu_type):
        message = f"queue `{run.queue}` holds only {queue.gpu_type}. Ask for that, or choose another queue."
        yield Problem(("gpu_type",), message, run.gpu_type)
