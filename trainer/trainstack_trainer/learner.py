"""One optimizer step across the ranks, and the loading of its batch."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch.nn.parallel import DistributedDataParallel

from trainstack_trainer.layout import create_layout, local, whole
from trainstack_trainer.ranks import Ranks
from trainstack_trainer.workloads import Share, Workload


class Learner:
    """This rank's model and optimizer, with the operations that train and evaluate them."""

    def __init__(self, workload: Workload, ranks: Ranks) -> None:
        options = workload.options
        self._workload = workload
        self._ranks = ranks
        self._layout = create_layout(options, ranks)
        tp = options.parallel.tp
        self.share = Share(ranks.rank // tp, ranks.count // tp, options.micro_batch * options.accumulation)
        # No prefetch on the CPU, where its thread would only take time from the training.
        self._loader = BatchLoader(workload, self.share, ranks.device, prefetch=ranks.device.type == "cuda")
        torch.manual_seed(options.seed)
        self._module = workload.build_model(self._layout)
        self.model = self._layout.finish(self._module)
        self.optimizer = workload.build_optimizer(self._module)
        self._parameters = list(self._module.parameters())
        if isinstance(self.model, DistributedDataParallel):
            self._warm_up_buckets()

    def step(self, step: int) -> torch.Tensor:
        """Train on the batch of ``step``, counted from 1. Returns this rank's loss, still on its device."""
        loss = self._accumulate_gradients(step)
        if self._workload.clip_grad:
            self._clip_gradients(self._workload.clip_grad)
        for group in self.optimizer.param_groups:
            group["lr"] = self._workload.learning_rate(step)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def evaluate(self) -> dict[str, float]:
        """The workload's scores, as means over its held-out samples."""
        device = self._ranks.device
        sums: dict[str, torch.Tensor] = {}
        samples = 0
        with torch.no_grad(), self._layout.precision():
            for inputs, targets in self._workload.held_out(self.share):
                samples += len(targets)
                for name, score in self._workload.scores(self._module(inputs.to(device)), targets.to(device)).items():
                    sums[name] = sums.get(name, 0) + score.sum()
        total = self._ranks.sum(torch.tensor(samples)).item()
        return {name: self._ranks.sum(value).item() / total for name, value in sums.items()}

    def weights_are_finite(self) -> bool:
        """Whether the weights are finite on all ranks. This synchronizes with the device."""
        finite = torch.stack([local(parameter.detach()).isfinite().all() for parameter in self._parameters])
        return not self._ranks.any(not finite.all())

    def _warm_up_buckets(self) -> None:
        """Run a backward pass and discard it.

        DDP regroups the gradients after its first pass, which changes the order of their sums on three or more
        ranks. Otherwise the first step after a resume would round unlike the same step of an uninterrupted run.
        """
        self._accumulate_gradients(step=1)
        self.optimizer.zero_grad()

    def _accumulate_gradients(self, step: int) -> torch.Tensor:
        options = self._workload.options
        inputs, targets = (tensor.split(options.micro_batch) for tensor in self._loader.batch(step))
        total = torch.zeros((), device=self._ranks.device)
        for index in range(options.accumulation):
            with self._layout.micro_batch(self.model, last=index == options.accumulation - 1):
                with self._layout.precision():
                    loss = self._workload.loss(self.model(inputs[index]), targets[index]) / options.accumulation
                loss.backward()
            total += whole(loss.detach())
        return total

    def _clip_gradients(self, limit: float) -> None:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        torch.nn.utils.clip_grads_with_norm_(self._parameters, limit, self._layout.norm(gradients))


class BatchLoader:
    """Moves this rank's batches to its device. With ``prefetch``, a thread prepares the next batch meanwhile."""

    def __init__(self, workload: Workload, share: Share, device: torch.device, prefetch: bool) -> None:
        self._workload, self._share, self._device = workload, share, device
        self._thread = ThreadPoolExecutor(1, "loader") if prefetch else None
        self._ahead: dict[int, Future[list[torch.Tensor]]] = {}

    def batch(self, step: int) -> list[torch.Tensor]:
        """The inputs and the targets of a step."""
        prepared = self._ahead[step].result() if step in self._ahead else self._prepare(step)
        if self._thread:
            self._ahead = {step + 1: self._thread.submit(self._prepare, step + 1)}
        return [tensor.to(self._device, non_blocking=True) for tensor in prepared]

    def _prepare(self, step: int) -> list[torch.Tensor]:
        batch = [tensor.contiguous() for tensor in self._workload.batch(step, self._share)]
        if self._device.type != "cuda":
            return batch
        # Only a copy from pinned memory is asynchronous. Select our device, or a new thread would pin through GPU 0.
        with torch.cuda.device(self._device):
            return [tensor.pin_memory() for tensor in batch]
