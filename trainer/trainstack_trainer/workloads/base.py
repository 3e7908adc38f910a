"""What the loop needs from a workload."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from trainstack_trainer.layout import Layout
from trainstack_trainer.options import Options


@dataclass(frozen=True)
class Setting:
    """What a workload may know of its run."""

    replicas: int
    cache: Path
    """A folder for what it downloads or derives."""


@dataclass(frozen=True)
class Share:
    """One of ``parts`` equal parts of a global batch, each of ``size`` samples."""

    index: int
    parts: int
    size: int

    @property
    def global_size(self) -> int:
        return self.parts * self.size

    def of(self, global_batch: torch.Tensor) -> torch.Tensor:
        return global_batch.narrow(0, self.index * self.size, self.size)


class Workload(ABC):
    unit = "samples"
    units_per_sample = 1
    clip_grad = 0.0

    def __init__(self, options: Options, setting: Setting) -> None:
        self.options = options
        self.setting = setting

    @abstractmethod
    def build_model(self, layout: Layout) -> nn.Module:
        """Build the model on ``layout.device``, with weights from PyTorch's global generator, which is seeded."""

    @abstractmethod
    def build_optimizer(self, model: nn.Module) -> Optimizer: ...

    @abstractmethod
    def batch(self, step: int, share: Share) -> tuple[torch.Tensor, torch.Tensor]:
        """Inputs and targets, on the CPU.

        The global batch must depend only on the seed and the step. Then a checkpoint needs no loader state, and
        the losses do not depend on how many ranks share the batch.
        """

    @abstractmethod
    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The mean loss over the samples."""

    def learning_rate(self, step: int) -> float:
        return self.options.lr

    def evaluates_after(self, step: int) -> bool:
        return False

    def held_out(self, share: Share) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """One replica's part of the test data, in at least one batch."""
        return iter(())

    def scores(self, outputs: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
        """For each metric, a value for every held-out sample."""
        return {}

    def generator(self, step: int) -> torch.Generator:
        """A random generator that depends only on the seed and the step."""
        # Hash the seed with the step. If they were added, the next seed would get the same batches one step earlier.
        return torch.Generator().manual_seed(random.Random(f"{self.options.seed}/{step}").getrandbits(63))
