"""Instance types as publicly described. The API has the last word, and `instance_types` adds to this."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from trainstack_trainer.node.gpu_types import same_gpu_type


@dataclass(frozen=True)
class Instance:
    gpus: int
    gpu_type: str = ""
    cpus: int | None = None
    memory_gib: int | None = None

    def holds(self, cpus: float, memory_bytes: int) -> bool:
        return cpus <= (self.cpus or math.inf) and memory_bytes <= (self.memory_gib or math.inf) * 2**30


def _family(
    name: str, gpu_type: str, sizes: Mapping[int, tuple[int, int | None]], gib_per_gpu: int = 0
) -> dict[str, Instance]:
    return {
        f"ml.{name}.{size}xlarge": Instance(gpus, gpu_type, cpus, gpus * gib_per_gpu or None)
        for size, (gpus, cpus) in sizes.items()
    }


_A800, _A100, _H20 = "NVIDIA-A800-SXM4-80GB", "Tesla-A100-80G", "NVIDIA-H20-SXM5-96GB"
KNOWN = {
    **_family("pni2l", _A800, {3: (1, None), 7: (2, None), 14: (4, None), 28: (8, None)}, 245),
    **_family("hpcpni2l", _A800, {28: (8, None)}),
    **_family("pni2", _A100, {3: (1, 14), 7: (2, 28), 14: (4, 56), 28: (8, 112)}, 245),
    **_family("hpcpni2", _A100, {28: (8, 112)}, 245),
    **_family("pni3ln", _H20, {5: (1, 20), 11: (2, 44), 22: (4, 88), 45: (8, 180)}),
    **_family("pni3ln", _H20, {4: (1, 16), 8: (2, 32), 17: (4, 68), 35: (8, 140)}),
    **_family("hpcpni3ln", _H20, {45: (8, 180)}),
    **_family("g3i", "", {size: (0, 4 * size) for size in (8, 12, 16, 24, 48)}),
    **_family("g3a", "", {size: (0, 4 * size) for size in (8, 12, 16, 24, 48)}),
}


def of_type(catalogue: Mapping[str, Instance], gpu_type: str | None) -> Iterable[tuple[str, Instance]]:
    """Those with that type of GPU, or without any for None."""
    for name, each in catalogue.items():
        if same_gpu_type(gpu_type, each.gpu_type) if gpu_type else not each.gpus:
            yield name, each


def family(name: str) -> str:
    return name.rpartition(".")[0]
