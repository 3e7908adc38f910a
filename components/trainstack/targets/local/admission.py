"""Decides whether a waiting job may start. Jobs go by priority, then by age, and none overtakes another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from trainstack.common.errors import count
from trainstack.common.units import format_size
from trainstack.targets.local.spool import JobFolder, Phase, Spool, SpooledJob, SpooledQueue
from trainstack_trainer.node import devices


@dataclass(frozen=True)
class Grant:
    """The job may start."""

    devices: list[str] = field(default_factory=list)
    """Real GPUs, as CUDA_VISIBLE_DEVICES names them."""
    locks: list[int] = field(default_factory=list)
    """Descriptors that reserve its GPUs for as long as any of its processes holds them."""


@dataclass(frozen=True)
class Refusal:
    """The job has to wait."""

    reason: str
    ahead: int
    """How many waiting jobs come before it."""
    waits_for_devices: bool = False


@dataclass(frozen=True)
class _Limit:
    """One of a queue's limits."""

    noun: str
    most: float
    need_of: Callable[[SpooledJob], float]
    show: Callable[[float], str] = "{:g}".format


def admit(spool: Spool, folder: JobFolder) -> Grant | Refusal:
    """On a grant the job is marked as running, before any other can look."""
    with spool.lock("admission"):
        job = folder.require_job()
        alive = [other for other in spool.folders() if other != folder and other.is_alive()]
        others = [(found, other.progress()) for other in alive if (found := other.job())]
        running = [other for other, progress in others if progress.phase is Phase.RUNNING]
        ahead = [
            (other, progress)
            for other, progress in others
            if progress.phase in (Phase.QUEUED, Phase.SUBMITTING) and _place_in_line(other) < _place_in_line(job)
        ]
        if reason := _why_the_queue_holds(spool, job, running, [other for other, _ in ahead]):
            return Refusal(reason, len(ahead))
        rivals = [other for other, progress in ahead if progress.waits_for_devices and _compete(other, job)]
        grant = None if rivals else _take_gpus(spool, job)
        if grant is None:
            behind = f", behind {count(len(rivals), 'run')}" if rivals else ", which other runs hold"
            return Refusal(f"waiting for {count(job.gpus, 'GPU')} of this machine{behind}", len(ahead), True)
        folder.set_progress(replace(folder.progress(), phase=Phase.RUNNING, reason="", waits_for_devices=False))
        return grant


def _place_in_line(job: SpooledJob) -> tuple[int, float, str]:
    return -job.priority, job.submitted, job.handle.name


def _limits(queue: SpooledQueue) -> list[_Limit]:
    limits = [_Limit("GPUs", queue.gpus, lambda job: job.gpus)]
    if queue.cpus is not None:
        limits.append(_Limit("CPUs", queue.cpus, lambda job: job.cpus))
    if queue.memory is not None:
        limits.append(_Limit("memory", queue.memory, lambda job: job.memory, lambda size: format_size(int(size))))
    return limits


def _why_the_queue_holds(
    spool: Spool, job: SpooledJob, running: Sequence[SpooledJob], ahead: Sequence[SpooledJob]
) -> str | None:
    """Why the job's queue has no room for it yet, or None if it has."""
    if job.queue is None:
        return None
    if (queue := spool.queue(job.queue)) is None:
        return f"waiting for queue {job.queue}, which does not exist"
    limits = _limits(queue)
    running = [other for other in running if other.queue == job.queue]
    ahead = [other for other in ahead if other.queue == job.queue]
    # A job that no longer fits its queue at all would otherwise hold up the rest for ever.
    ahead = [other for other in ahead if all(limit.need_of(other) <= limit.most for limit in limits)]
    for limit in limits:
        need, used, promised = limit.need_of(job), sum(map(limit.need_of, running)), sum(map(limit.need_of, ahead))
        if need and round(used + promised + need, 3) > limit.most:
            numbers = f"it needs {limit.show(need)}, and {limit.show(used)} of {limit.show(limit.most)} are in use"
            behind = f", with {count(len(ahead), 'run')} ahead" if ahead else ""
            return f"waiting for {limit.noun} in queue {queue.key}: {numbers}{behind}"
    return None


def _compete(first: SpooledJob, second: SpooledJob) -> bool:
    """Whether two jobs may want the same devices."""
    types = {(each.scheduling.gpu_type or "").lower() for each in (first, second)} - {""}
    same_pool = bool(first.emulate_gpus) == bool(second.emulate_gpus)
    return bool(second.gpus) and same_pool and (len(types) < 2 or bool(first.emulate_gpus))


def _take_gpus(spool: Spool, job: SpooledJob) -> Grant | None:
    if not job.gpus:
        return Grant()
    real = [] if job.emulate_gpus else devices.real_gpus(job.scheduling.gpu_type)
    locks = devices.gpu_locks(real)
    locks += [spool.lock_path(f"emulated-gpu-{index}") for index in range(job.emulate_gpus)]
    held = devices.take(locks, job.gpus)
    return None if held is None else Grant([real[position].selector for position in held if real], list(held.values()))
