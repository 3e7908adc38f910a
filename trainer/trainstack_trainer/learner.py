"""One optimizer step, shared among the ranks. All that is parallel about a model is here."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch.nn.parallel import DistributedDataParallel

from trainstack_trainer.ranks import Ranks
from trainstack_trainer.workloads import Share, Workload


class Learner:
    def __init__(self, workload: Workload, ranks: Ranks) -> None:
        self._workload = workload
        self._ranks = ranks
        torch.manual_seed(workload.options.seed)
        with ranks.device:
            model = workload.build_model()
        self.model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        self.optimizer = workload.build_optimizer(model)
        self._settle_buckets()

    def step(self, step: int) -> torch.Tensor:
        """Train on the batch of ``step``, counted from 1. Returns this rank's loss, still on its device."""
        loss = self._accumulate_gradients(step)
        if self._workload.clip_grad:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._workload.clip_grad)
        for group in self.optimizer.param_groups:
            group["lr"] = self._workload.learning_rate(step)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def _settle_buckets(self) -> None:
        """Run a backward pass and discard it.

        DDP regroups the gradients after its first pass, which changes the order of their sums on three or more
        ranks. Otherwise the first step after a resume would round unlike the same step of an uninterrupted run.
        """
        self._accumulate_gradients(step=1)
        self.optimizer.zero_grad()

    def _accumulate_gradients(self, step: int) -> torch.Tensor:
        options, device = self._workload.options, self._ranks.device
        share = Share(self._ranks.rank, self._ranks.count, options.micro_batch * options.accumulation)
        inputs, targets = (tensor.to(device).split(options.micro_batch) for tensor in self._workload.batch(step, share))
        total = torch.zeros((), device=device)
        for index in range(options.accumulation):
            with nullcontext() if index == options.accumulation - 1 else self.model.no_sync():
                loss = self._workload.loss(self.model(inputs[index]), targets[index]) / options.accumulation
                loss.backward()
            total += loss.detach()
        return total
