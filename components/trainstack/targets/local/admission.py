"""Decides whether a waiting job may start. Jobs go by priority, then by age, and none overtakes another."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trainstack.common.errors import count
from trainstack.common.units import format_size
from trainstack.targets.local.spool import Document, JobFolder, Spool
from trainstack_trainer.node import devices

_RESOURCES = {"gpus": "GPUs", "cpus": "CPUs", "memory": "memory"}


@dataclass(frozen=True)
class Grant:
    devices: list[str] = field(default_factory=list)
    """Indices of real GPUs."""
    locks: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Refusal:
    reason: str
    ahead: int
    for_devices: bool = False


def admit(spool: Spool, job: JobFolder) -> Grant | Refusal:
    """On a grant the job is marked as running, before any other can look."""
    with spool.lock("admission"):
        request = job.request()
        others = [(other.request(), other.status()) for other in spool.jobs() if other != job and other.is_alive()]
        running = [other for other, status in others if status["state"] == "running"]
        ahead = [(other, status) for other, status in others if _waits(status) and _turn(other) < _turn(request)]
        reason = request["queue"] and _queue_reason(spool, request, running, [other for other, _ in ahead])
        if reason:
            return Refusal(reason, len(ahead))
        rivals = [other for other, status in ahead if status.get("for_devices") and _compete(other, request)]
        grant = None if rivals else _take_gpus(spool, request)
        if grant is None:
            behind = f", behind {count(len(rivals), 'run')}" if rivals else ", which other runs hold"
            return Refusal(f"waiting for {count(request['gpus'], 'GPU')} of this machine{behind}", len(ahead), True)
        job.set_status(state="running", reason="", for_devices=False)
        return grant


def _waits(status: Document) -> bool:
    return status["state"] in ("queued", "submitting")


def _turn(request: Document) -> tuple[int, float, str]:
    return -request["priority"], request["submitted"], request["handle"]["name"]


def _queue_reason(spool: Spool, request: Document, running: Sequence[Document], ahead: Sequence[Document]) -> str:
    queue = spool.queue(request["queue"])
    if not queue:
        return f"waiting for queue {request['queue']}, which does not exist"
    limits = {resource: queue[resource] for resource in _RESOURCES if queue.get(resource) is not None}
    running = [other for other in running if other["queue"] == request["queue"]]
    ahead = [other for other in ahead if other["queue"] == request["queue"]]
    # A job that no longer fits its queue at all would otherwise hold up the rest for ever.
    ahead = [other for other in ahead if all(other[resource] <= limit for resource, limit in limits.items())]
    for resource, limit in limits.items():
        used, promised = (sum(other[resource] for other in group) for group in (running, ahead))
        if request[resource] and round(used + promised + request[resource], 3) > limit:
            show = format_size if resource == "memory" else "{:g}".format
            numbers = f"it needs {show(request[resource])}, and {show(used)} of {show(limit)} are in use"
            behind = f", with {count(len(ahead), 'run')} ahead" if ahead else ""
            return f"waiting for {_RESOURCES[resource]} in queue {queue['key']}: {numbers}{behind}"
    return ""


def _compete(first: Document, second: Document) -> bool:
    """Whether two jobs may want the same devices."""
    types = {each["scheduling"].get("gpu_type", "").lower() for each in (first, second)} - {""}
    same_pool = bool(first["emulate_gpus"]) == bool(second["emulate_gpus"])
    return bool(second["gpus"]) and same_pool and (len(types) < 2 or bool(first["emulate_gpus"]))


def _take_gpus(spool: Spool, request: Document) -> Grant | None:
    if not request["gpus"]:
        return Grant()
    real = [] if request["emulate_gpus"] else devices.real_gpus(request["scheduling"].get("gpu_type"))
    locks = devices.gpu_locks(real)
    locks += [spool.lock_path(f"emulated-gpu-{index}") for index in range(request["emulate_gpus"])]
    held = devices.take(locks, request["gpus"])
    return None if held is None else Grant([real[position].index for position in held if real], list(held.values()))
