"""The rules that count GPUs."""

import math
from collections.abc import Callable, Iterator, Mapping

from trainstack.common.errors import count
from trainstack.common.units import format_duration
from trainstack_policy.rule import AMOUNT, COUNT, Limits, Rule, by_name, keys
from trainstack_policy.survey import Job, Queue, Survey

DEFAULT_GPUS_PER_STACK = 64
_GPU_LIMITS = {"max_gpus_per_run": COUNT, "max_gpus_per_stack": COUNT}


def with_default_cap(config: Mapping[str, Limits]) -> dict[str, Limits]:
    """Decided before `stacks` applies, so that a stricter limit for some stacks does not lift their cap."""
    limits = config.get("gpu-quota", {})
    chosen = limits.keys() & {*_GPU_LIMITS, "gpu_types", "queues"}
    return {**config, "gpu-quota": limits if chosen else {**limits, "max_gpus_per_stack": DEFAULT_GPUS_PER_STACK}}


def _limit_scopes(limits: Limits) -> Iterator[tuple[str, str, Limits, Callable[[Job], bool], str | None]]:
    """Each share's words, its path in the limits, those limits, which jobs are in it, and its type of GPU."""
    yield "GPU", "", limits, lambda job: True, None
    for name, own in limits.get("gpu_types", {}).items():
        yield f"{name} GPU", f"gpu_types.{name}.", own, lambda job, name=name: job.may_use(name), name  # type: ignore[misc]
    for name, own in limits.get("queues", {}).items():
        yield "GPU", f"queues.{name}.", own, lambda job, name=name: name in (job.queue_key, job.resources.queue), None  # type: ignore[misc]


def _uncountable(job: Job) -> str:
    return f"{job.title} may hold any number of GPUs: {job.resources.uncountable}. Ask for them with a plain number."


def _gpus_of_job(job: Job, limits: Limits) -> Iterator[str]:
    if job.resources.uncountable:
        yield _uncountable(job)
    for noun, path, own, counts, gpu_type in _limit_scopes(limits):
        if counts(job) and job.resources.gpus > (limit := own.get("max_gpus_per_run", math.inf)):
            untyped = ", or name another `gpu_type`" if gpu_type else ""
            asked = f"{job.title} asks for {count(job.resources.gpus, noun)}"
            yield f"{asked}, and {path}max_gpus_per_run is {limit}. Use fewer nodes or GPUs per node{untyped}."


def _largest(jobs: list[Job], size: Callable[[Job], float]) -> str:
    ranked = sorted(filter(size, jobs), key=lambda job: (-size(job), job.title))
    named = ", ".join(f"{job.title.removeprefix('Run ')} {size(job):g}" for job in ranked[:5])
    return named + (f" and {len(ranked) - 5} more" if len(ranked) > 5 else "")


def _gpus_of_stack(survey: Survey, limits: Limits) -> Iterator[str]:
    for noun, path, own, counts, gpu_type in _limit_scopes(limits):
        if (held := survey.most_at_once(counts, gpu_type)) > (limit := own.get("max_gpus_per_stack", math.inf)):
            largest = _largest(list(filter(counts, survey.jobs.values())), lambda job: job.resources.gpus)
            fix = f"Remove, suspend or shrink runs, or put them in a queue of the stack's own with at most {limit}."
            asked = f"The stack can hold {count(held, noun)} at once ({largest})"
            yield f"{asked}, and {path}max_gpus_per_stack is {limit}. {fix}"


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
        limit = format_duration(resources.seconds or 0)
        product = f"{count(resources.gpus, 'GPU')} x {each} x {resources.retries + 1} tries"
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
