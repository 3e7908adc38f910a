"""Losses on their way from the device. Asking a GPU for a number at once would make it wait for the host."""

from __future__ import annotations

import time

import torch

from trainstack_trainer.ranks import Ranks


class Reading:
    """One step's loss, as the mean over the ranks. All ranks must take the same readings."""

    def __init__(self, step: int, rank_loss: torch.Tensor, ranks: Ranks) -> None:
        self.step = step
        self._mean = (ranks.sum(rank_loss) / ranks.count).to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if rank_loss.is_cuda else None
        self.taken_at = time.perf_counter()

    @property
    def arrived(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def loss(self) -> float:
        """Waits, unless it has arrived."""
        if self._copied is not None and not self.arrived:
            self._copied.synchronize()
        return self._mean.item()
