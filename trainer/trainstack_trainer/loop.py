"""The training loop of every workload."""

from __future__ import annotations

import math

import torch

from trainstack_trainer.checkpoints import Checkpoints
from trainstack_trainer.errors import TrainerError
from trainstack_trainer.learner import Learner
from trainstack_trainer.options import Options
from trainstack_trainer.progress import Progress
from trainstack_trainer.ranks import Ranks, choose_device, join_ranks
from trainstack_trainer.run import Run
from trainstack_trainer.stop import StopRequest
from trainstack_trainer.workloads import Workload, create_workload


def train(options: Options, run: Run, stop: StopRequest) -> bool:
    """Train as one rank of the run, from its latest checkpoint. Returns False if it was stopped before the end."""
    device = choose_device(options.device, run.gpus_per_node)
    workload = create_workload(options)
    with join_ranks(device) as ranks:
        return _Loop(workload, run, ranks).run(stop)


class _Loop:
    def __init__(self, workload: Workload, run: Run, ranks: Ranks) -> None:
        self._options = workload.options
        self._ranks = ranks
        self._learner = Learner(workload, ranks)
        self._checkpoints = Checkpoints(run, workload.options, ranks)
        self._progress = Progress(workload, ranks)

    def run(self, stop: StopRequest) -> bool:
        for step in range(self._resume() + 1, self._options.steps + 1):
            loss = self._learner.step(step)
            stopping = self._ranks.any(stop.received) and step < self._options.steps
            self._record(step, loss, final=stopping or step == self._options.steps)
            if stopping:
                self._progress.stopped(step)
                return False
        return True

    def _resume(self) -> int:
        """Returns how many steps are done already."""
        checkpoint = self._checkpoints.restore(self._learner.model, self._learner.optimizer)
        self._progress.started(self._learner.model, checkpoint)
        if checkpoint is None:
            return 0
        if checkpoint.step >= self._options.steps:
            self._progress.already_finished(checkpoint)
        return checkpoint.step

    def _record(self, step: int, rank_loss: torch.Tensor, final: bool) -> None:
        logging = final or _is_due(step, self._options.log_every)
        saving = final or _is_due(step, self._options.checkpoint_every)
        # Reading a loss waits for the GPU. One that is not finite spoils the weights, so a later step shows it too.
        if not (logging or saving):
            return
        loss = self._ranks.mean(rank_loss)
        if not math.isfinite(loss):
            raise TrainerError(f"the loss is {loss} at step {step}; try an lr below {self._options.lr:g}")
        if logging:
            self._progress.stepped(step, loss)
        if saving:
            self._progress.saved(self._checkpoints.save(self._learner.model, self._learner.optimizer, step, loss))


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
