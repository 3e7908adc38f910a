"""The rules that count GPUs."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from trainstack.common.errors import count
from trainstack.common.units import format_duration
from trainstack_policy.rule import AMOUNT, COUNT, Limits, Rule, by_name, keys
from trainstack_policy.survey import Job, Queue, Survey

DEFAULT_GPUS_PER_STACK = 64
_GPU_LIMITS = {"max_gpus_per_run": COUNT, "max_gpus_per_stack": COUNT}


def with_default_cap(config: Mapping[str, Limits]) -> dict[str, Limits]:
    """Adds the default cap of GPUs per stack, unless `gpu-quota` sets a limit outside `stacks`.

    This is decided before `stacks` applies, so that a stricter limit for some stacks does not lift their cap.
    """
    limits = config.get("gpu-quota", {})
    chosen = limits.keys() & {*_GPU_LIMITS, "gpu_types", "queues"}
    return {**config, "gpu-quota": limits if chosen else {**limits, "max_gpus_per_stack": DEFAULT_GPUS_PER_STACK}}


@dataclass(frozen=True)
class _Scope:
    """The jobs to which one pair of GPU limits applies: all of them, those of a GPU type, or those of a queue."""

    limits: Limits
    path: str = ""
    """Where these limits are in the rule's config, as a prefix for messages."""
    gpu_type: str | None = None
    queue: str | None = None

    @property
    def noun(self) -> str:
        return "GPU" if self.gpu_type is None else f"{self.gpu_type} GPU"

    def includes(self, job: Job) -> bool:
        if self.gpu_type is not None:
            return job.may_use(self.gpu_type)
        return self.queue is None or self.queue in (job.queue_key, job.resources.queue)


def _scopes(limits: Limits) -> Iterator[_Scope]:
    yield _Scope(limits)
    for name, own in limits.get("gpu_types", {}).items():
        yield _Scope(own, f"gpu_types.{name}.", gpu_type=name)
    for name, own in limits.get("queues", {}).items():
        yield _Scope(own, f"queues.{name}.", queue=name)


def _uncountable(job: Job) -> str:
    return f"{job.title} may hold any number of GPUs: {job.resources.uncountable}. Ask for them with a plain number."


def _gpus_of_job(job: Job, limits: Limits) -> Iterator[str]:
    if job.resources.uncountable:
        yield _uncountable(job)
    for scope in _scopes(limits):
        if scope.includes(job) and job.resources.gpus > (limit := scope.limits.get("max_gpus_per_run", math.inf)):
            other_type = ", or name another `gpu_type`" if scope.gpu_type else ""
            asked = f"{job.title} asks for {count(job.resources.gpus, scope.noun)}"
            yield f"{asked}, and {scope.path}max_gpus_per_run is {limit}. Use fewer nodes or GPUs per node{other_type}."


def _largest(jobs: list[Job], size: Callable[[Job], float]) -> str:
    """The five largest jobs with their sizes, for a message."""
    ranked = sorted(filter(size, jobs), key=lambda job: (-size(job), job.title))
    named = ", ".join(f"{job.title.removeprefix('Run ')} {size(job):g}" for job in ranked[:5])
    return named + (f" and {len(ranked) - 5} more" if len(ranked) > 5 else "")


def _gpus_of_stack(survey: Survey, limits: Limits) -> Iterator[str]:
    for scope in _scopes(limits):
        held = survey.most_at_once(scope.includes, scope.gpu_type)
        if held > (limit := scope.limits.get("max_gpus_per_stack", math.inf)):
            largest = _largest(list(filter(scope.includes, survey.jobs.values())), lambda job: job.resources.gpus)
            fix = f"Remove, suspend or shrink runs, or put them in a queue of the stack's own with at most {limit}."
            asked = f"The stack can hold {count(held, scope.noun)} at once ({largest})"
            yield f"{asked}, and {scope.path}max_gpus_per_stack is {limit}. {fix}"


def _capacity_of_queue(queue: Queue, limits: Limits) -> Iterator[str]:
    if queue.capacity.unlimited and limits.keys() & {"max_gpus_per_queue", "max_gpus_per_stack"}:
        yield f"{queue.title} has no bound on its GPUs: {queue.capacity.unlimited}. Set a limit like `borrow`."
    elif queue.capacity.total > (limit := limits.get("max_gpus_per_queue", math.inf)):
        held = f"{queue.title} can hold {count(queue.capacity.total, 'GPU')}, with what it may borrow"
        yield f"{held}, and max_gpus_per_queue is {limit}. Lower its `gpus` or `borrow`."


def _capacity_of_stack(survey: Survey, limits: Limits) -> Iterator[str]:
    sizes = {queue.title: queue.capacity.total for queue in survey.queues.values() if not queue.capacity.unlimited}
    if sum(sizes.values()) > (limit := limits.get("max_gpus_per_stack", math.inf)):
        each = ", ".join(f"{title.removeprefix('Queue ')} {size:g}" for title, size in sizes.items())
        held = f"The stack's queues can hold {count(sum(sizes.values()), 'GPU')} ({each}), with what they may borrow"
        yield f"{held}, and max_gpus_per_stack is {limit}. Lower their `gpus` or `borrow`."


def _hours_of_job(job: Job, limits: Limits) -> Iterator[str]:
    resources, budgets = job.resources, {key: value for key, value in limits.items() if key.startswith("max_")}
    if budgets and resources.uncountable:
        yield _uncountable(job)
    elif budgets and resources.gpu_hours == math.inf:
        budget = " and ".join(f"{key} is {value:g}" for key, value in budgets.items())
        yield f"{job.title} has {count(resources.gpus, 'GPU')} and no time limit, and {budget}. Give it a `time_limit`."
    elif resources.gpu_hours > (limit := limits.get("max_gpu_hours_per_run", math.inf)):
        duration = format_duration(resources.seconds or 0)
        product = f"{count(resources.gpus, 'GPU')} x {duration} x {resources.retries + 1} tries"
        asked = f"{job.title} may use {resources.gpu_hours:g} GPU-hours ({product})"
        yield f"{asked}, and max_gpu_hours_per_run is {limit:g}. Lower its GPUs, `time_limit` or `retries`."


def _hours_of_stack(survey: Survey, limits: Limits) -> Iterator[str]:
    bounded = [job for job in survey.jobs.values() if job.resources.gpu_hours < math.inf]
    total = round(math.fsum(job.resources.gpu_hours for job in bounded), 6)
    if total > (limit := limits.get("max_gpu_hours_per_stack", math.inf)):
        asked = f"The stack may use {total:g} GPU-hours ({_largest(bounded, lambda job: job.resources.gpu_hours)})"
        yield f"{asked}, and max_gpu_hours_per_stack is {limit:g}. Remove runs, or lower `time_limit` or `retries`."


RULES = [
    Rule(
        "gpu-quota",
        "Limits the GPUs of a run, and those that a stack can hold at once.",
        "mandatory",
        {**_GPU_LIMITS, "gpu_types": by_name(keys(**_GPU_LIMITS)), "queues": by_name(keys(**_GPU_LIMITS))},
        on_job=_gpus_of_job,
        on_stack=_gpus_of_stack,
    ),
    Rule(
        "queue-quota",
        "Limits the capacity that a stack gives itself.",
        "mandatory",
        {"max_gpus_per_queue": COUNT, "max_gpus_per_stack": COUNT},
        on_queue=_capacity_of_queue,
        on_stack=_capacity_of_stack,
    ),
    Rule(
        "gpu-hours",
        "Limits GPUs x time limit x (retries + 1).",
        "mandatory",
        {"max_gpu_hours_per_run": AMOUNT, "max_gpu_hours_per_stack": AMOUNT},
        on_job=_hours_of_job,
        on_stack=_hours_of_stack,
    ),
]
