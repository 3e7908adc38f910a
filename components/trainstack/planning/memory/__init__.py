"""How much GPU memory a Llama run needs. docs/memory.md gives the method and its measured errors."""

from dataclasses import dataclass
from functools import lru_cache

from trainstack.planning.llama import LlamaRun
from trainstack.planning.memory.footprint import (
    FITTED,
    GIB,
    Constants,
    Footprint,
    built_in_footprints,
    nanotron_footprints,
)

LOW, HIGH = 0.75, 1.25


@dataclass(frozen=True)
class MemoryEstimate:
    """The peak on the run's fullest GPU."""

    low_gib: float
    expected_gib: float
    high_gib: float

    def __str__(self) -> str:
        return f"{self.expected_gib:.1f} GiB ({self.low_gib:.1f} to {self.high_gib:.1f})"


def footprints(run: LlamaRun) -> list[Footprint]:
    """The memory in use on each rank, and at each moment, where the peak may be."""
    return built_in_footprints(run) if run.method.built_in else nanotron_footprints(run)


def peak_gib(run: LlamaRun, constants: Constants = FITTED) -> float:
    return max(each.total(constants) for each in footprints(run)) / GIB


@lru_cache(maxsize=4096)
def estimate(run: LlamaRun) -> MemoryEstimate:
    expected = peak_gib(run)
    return MemoryEstimate(LOW * expected, expected, HIGH * expected)
