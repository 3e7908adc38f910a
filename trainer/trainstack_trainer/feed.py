"""Batches on the device. With ``prefetch``, a thread prepares the next while this one trains."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from trainstack_trainer.workloads import Share, Workload


class Feed:
    def __init__(self, workload: Workload, share: Share, device: torch.device, prefetch: bool) -> None:
        self._workload, self._share, self._device = workload, share, device
        self._thread = ThreadPoolExecutor(1, "feed") if prefetch else None
        self._ahead: dict[int, Future[list[torch.Tensor]]] = {}

    def batch(self, step: int) -> list[torch.Tensor]:
        """Inputs and targets."""
        prepared = self._ahead[step].result() if step in self._ahead else self._prepare(step)
        if self._thread:
            self._ahead = {step + 1: self._thread.submit(self._prepare, step + 1)}
        return [tensor.to(self._device, non_blocking=True) for tensor in prepared]

    def _prepare(self, step: int) -> list[torch.Tensor]:
        batch = [tensor.contiguous() for tensor in self._workload.batch(step, self._share)]
        if self._device.type != "cuda":
            return batch
        # Only a copy from pinned memory lets the host go on. A new thread would pin through GPU 0.
        with torch.cuda.device(self._device):
            return [tensor.pin_memory() for tensor in batch]
