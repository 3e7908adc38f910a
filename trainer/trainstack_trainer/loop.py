"""The training loop of every workload."""

from __future__ import annotations

import ctypes
import math
import os
import platform
import time
from collections import deque
from contextlib import ExitStack

import torch

from trainstack_trainer.checkpoints import Checkpoints
from trainstack_trainer.errors import TrainerError
from trainstack_trainer.learner import Learner
from trainstack_trainer.options import LlamaOptions, Options
from trainstack_trainer.progress import Progress
from trainstack_trainer.ranks import Ranks, choose_device, count_replicas, join_ranks
from trainstack_trainer.run import Run, StopRequest
from trainstack_trainer.trackers import profiled, trackers
from trainstack_trainer.workloads import Setting, Workload, create_workload

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_NEVER = -1


def train(options: Options, run: Run, stop: StopRequest) -> bool:
    """Train as one rank of the run, from its latest checkpoint. Returns False if it was stopped before the end."""
    device = choose_device(options.device, run.gpus_per_node)
    workload = create_workload(options, Setting(count_replicas(options.parallel.tp), run.output / "data"))
    if device.type == "cpu":
        keep_freed_memory()
    with join_ranks(device, options.peer_timeout_seconds) as ranks:
        try:
            return Loop(workload, run, ranks).run(stop)
        except torch.OutOfMemoryError as error:
            raise TrainerError(_out_of_memory(options, ranks, error)) from None


def _out_of_memory(options: Options, ranks: Ranks, error: Exception) -> str:
    """PyTorch's own message is kept, since it tells how much is held by this process, and how much by others."""
    remedy = "lower micro_batch and raise accumulation"
    if isinstance(options, LlamaOptions):
        remedy += ", or save memory with dtype: bfloat16, recompute, or on several GPUs parallel.zero or parallel.tp"
    return f"rank {ranks.rank} ran out of memory; {remedy}. PyTorch says: {' '.join(str(error).split())}"


class Loop:
    """Resumes, then runs the steps, and logs, evaluates and saves a checkpoint whenever one is due."""

    def __init__(self, workload: Workload, run: Run, ranks: Ranks) -> None:
        self._workload = workload
        self._options = workload.options
        self._run = run
        self._ranks = ranks
        self._learner = Learner(workload, ranks)
        self._checkpoints = Checkpoints(run, workload.options, ranks)
        self._progress = Progress(workload, ranks, self._learner.share.global_size)
        self._pending: deque[PendingLoss] = deque()

    def run(self, stop: StopRequest) -> bool:
        options = self._options
        steps = range(self._resume() + 1, options.steps + 1)
        trace_folder = self._run.output / options.profiler_path if options.profiler_path else None
        with ExitStack() as stack:
            if self._ranks.is_first and steps:
                self._progress.track([stack.enter_context(each) for each in trackers(options, self._run, steps[0])])
            tell_profiler = stack.enter_context(profiled(trace_folder, len(steps), self._ranks))
            self._progress.restart_clock(steps.start - 1)
            for step in steps:
                loss = self._learner.step(step)
                stopping = self._ranks.any(stop.received) and step < options.steps
                self._record(step, loss, final=stopping or step == options.steps)
                if stopping:
                    self._progress.stopped(step)
                    return False
                tell_profiler()
        return True

    def _resume(self) -> int:
        """Restore the latest checkpoint, if any, and return the number of steps that are already done."""
        checkpoint = self._checkpoints.restore(self._learner.model, self._learner.optimizer)
        self._progress.started(self._learner.model, checkpoint)
        if checkpoint is None:
            return 0
        if checkpoint.step >= self._options.steps:
            self._progress.already_finished(checkpoint)
        return checkpoint.step

    def _record(self, step: int, rank_loss: torch.Tensor, final: bool) -> None:
        saving = final or _is_due(step, self._options.checkpoint_every)
        evaluating = self._workload.evaluates_after(step)
        logging = final or evaluating or _is_due(step, self._options.log_every)
        # Skipping the check is safe: a loss that is not finite spoils the weights, so a later step shows it too.
        if not (logging or saving):
            return
        pending = PendingLoss(step, rank_loss, self._ranks)
        if logging:
            self._pending.append(pending)
        while self._pending and (saving or evaluating or self._pending[0].ready):
            oldest = self._pending.popleft()
            self._progress.stepped(oldest.step, self._finite_loss(oldest), oldest.taken_at)
        scores = self._learner.evaluate() if evaluating else {}
        if scores:
            self._progress.evaluated(step, scores)
        if saving:
            self._save(step, self._finite_loss(pending), scores)

    def _save(self, step: int, loss: float, scores: dict[str, float]) -> None:
        # The loss is from before the step's update, and says nothing of the weights after it.
        if not self._learner.weights_are_finite():
            raise TrainerError(f"the weights are not finite after step {step}; try an lr below {self._options.lr:g}")
        self._progress.saved(self._checkpoints.save(self._learner.model, self._learner.optimizer, step, loss, scores))

    def _finite_loss(self, pending: PendingLoss) -> float:
        if not math.isfinite(loss := pending.loss()):
            raise TrainerError(f"the loss is {loss} at step {pending.step}; try an lr below {self._options.lr:g}")
        return loss


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def keep_freed_memory() -> None:
    """Have glibc keep freed memory in the process, which speeds up training on the CPU.

    By default it returns every large tensor to the kernel, and the next step pays a page fault for each 4 KiB of it.
    This does nothing under another C library, or if the environment already tunes glibc's allocator.
    """
    tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, _NEVER)


class PendingLoss:
    """One step's loss, averaged over the ranks and copied from the device asynchronously.

    Reading it at once would leave the GPU idle until the host queues more work. Creating one is a collective, so all
    ranks must do so at the same steps.
    """

    def __init__(self, step: int, rank_loss: torch.Tensor, ranks: Ranks) -> None:
        self.step = step
        self._mean = (ranks.sum(rank_loss) / ranks.count).to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if rank_loss.is_cuda else None
        self.taken_at = time.perf_counter()

    @property
    def ready(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def loss(self) -> float:
        """The value. Blocks until the copy has finished."""
        if self._copied is not None and not self.ready:
            self._copied.synchronize()
        return self._mean.item()
