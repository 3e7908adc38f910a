"""How much memory a run's GPUs have."""

import re
from functools import lru_cache

from trainstack.planning.memory.footprint import GIB
from trainstack.planning.plan import RunPlan
from trainstack_trainer.node.gpu_types import same_gpu_type

# The first match counts. A type that comes in several sizes has its largest, so that no run is refused by mistake.
_GIB = {
    **{"T4": 16, "V100": 32, "A10": 24, "A10G": 24, "A30": 24, "A40": 48, "A100": 80, "A800": 80, "A6000": 48},
    **{"L4": 24, "L20": 48, "L40": 48, "L40S": 48, "H100 NVL": 94, "H100": 80, "H800": 80, "H200": 141, "B200": 180},
    **{"3090": 24, "4090": 24, "5090": 32, "MI300X": 192},
}


def gpu_gib(plan: RunPlan) -> float | None:
    """None if it is not known."""
    if plan.spec.gpu_memory:
        return plan.spec.gpu_memory / GIB
    if not (wanted := plan.gpu_type):
        return None
    # The queue's name may say more than the run's: a run that asks for A100 may get an A100-40GB.
    return _largest_gib(wanted, tuple(plan.queue.spec.gpus_by_type) if plan.queue else ())


@lru_cache(maxsize=256)
def _largest_gib(wanted: str, offered: tuple[str | None, ...]) -> float | None:
    names = [name for name in offered if name and same_gpu_type(wanted, name)] or [wanted]
    return max(filter(None, map(type_gib, names)), default=None)


def type_gib(name: str) -> float | None:
    """A size in the name wins, and makers write GB for GiB. In a MIG name the last size is the slice's."""
    if sizes := re.findall(r"(?<![a-z\d])(\d+) ?g(?:i?b|i)?(?![a-z\d.])", name.lower()):
        return int(sizes[-1]) or None
    return next((size for known, size in _GIB.items() if same_gpu_type(known, name)), None)
