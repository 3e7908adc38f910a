"""The training loop of every workload."""

from __future__ import annotations

import ctypes
import math
import os
import platform
from collections import deque
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

import torch

from trainstack_trainer.activity import clear_activity
from trainstack_trainer.checkpoints import Checkpoints, newest_checkpoint
from trainstack_trainer.data.record import has_older_rules
from trainstack_trainer.divergence import Divergence
from trainstack_trainer.errors import DataError, TrainerError
from trainstack_trainer.export import check_export
from trainstack_trainer.init_from import load_first_weights, settle_options
from trainstack_trainer.learner import Learner
from trainstack_trainer.options import LlamaOptions, Options
from trainstack_trainer.position import Position, changes, choose_start, position_after, schedule_after
from trainstack_trainer.progress import Moment, Progress
from trainstack_trainer.ranks import Ranks, choose_device, count_replicas, join_ranks, on_first_rank
from trainstack_trainer.run import Run, StopRequest
from trainstack_trainer.trackers import profiled, trackers
from trainstack_trainer.workloads import Setting, Workload, create_workload

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_NEVER = -1


def train(options: Options, run: Run, stop: StopRequest) -> bool:
    """Train as one rank of the run, from its latest checkpoint. Returns False if it was stopped before the end."""
    device = choose_device(options.device, run.gpus_per_node)
    replicas = count_replicas(options.parallel.tp)
    check_export(options)
    options = settle_options(options, run.output)
    workload = create_workload(options, Setting(replicas, run.output / "data", _has_older_rules(options, run)))
    if device.type == "cpu":
        keep_freed_memory()
    with join_ranks(device, options.peer_timeout_seconds) as ranks:
        try:
            return Loop(workload, run, ranks, stop).run()
        except torch.OutOfMemoryError as error:
            raise TrainerError(_out_of_memory(options, ranks, error)) from None
        finally:
            clear_activity()


def _has_older_rules(options: Options, run: Run) -> bool:
    """Whether to read the data as the first release did: it began this run or its source, and `data` is unchanged."""
    newest = newest_checkpoint(run)
    if newest is None or not has_older_rules(newest.data):
        return False
    return tuple(newest.options.get("data", ())) == getattr(options, "data", ())


def _out_of_memory(options: Options, ranks: Ranks, error: Exception) -> str:
    """PyTorch's own message is kept, since it tells how much is held by this process, and how much by others."""
    remedy = "lower micro_batch and raise accumulation"
    if isinstance(options, LlamaOptions):
        remedy += ", or save memory with dtype: bfloat16, recompute, or on several GPUs parallel.zero or parallel.tp"
    return f"rank {ranks.rank} ran out of memory; {remedy}. PyTorch says: {' '.join(str(error).split())}"


class Loop:
    """Resumes, then runs the steps, and logs, evaluates and saves a checkpoint whenever one is due."""

    def __init__(self, workload: Workload, run: Run, ranks: Ranks, stop: StopRequest) -> None:
        self._workload = workload
        self._options = workload.options
        self._run = run
        self._ranks = ranks
        self._stop = stop
        self._learner = Learner(workload, ranks)
        record = on_first_rank(workload.data_record, ranks)
        self._checkpoints = Checkpoints(run, workload.options, ranks, record)
        self._progress = Progress(workload, ranks, self._learner.share.global_size)
        self._divergence = Divergence(workload, ranks)
        self._pending: deque[PendingLoss] = deque()

    def run(self) -> bool:
        steps = range(self._resume() + 1, self._options.steps + 1)
        if steps and not self._train(steps):
            return False
        self._workload.export(self._learner.model, self._run, self._ranks, has_trained=bool(steps))
        return True

    def _resume(self) -> int:
        """Restore the latest checkpoint, if any, and return the number of steps that are already done."""
        options, learner, workload = self._options, self._learner, self._workload
        self._progress.started(learner.model)
        checkpoint = self._checkpoints.restore(learner.model, learner.optimizer, partial(choose_start, options))
        if checkpoint is None:
            load_first_weights(options, learner.model, self._ranks)
            self._progress.say(*workload.describe(learner.share))
            return 0
        step, position = checkpoint.step, position_after(checkpoint, options)
        workload.resume(step, position.samples, schedule_after(checkpoint, options))
        self._divergence.first_loss = position.first_loss
        self._progress.resumed(checkpoint)
        self._progress.say(*changes(checkpoint, options, learner.share.global_size), *workload.describe(learner.share))
        # The held-out data may have changed since a run finished, and a stop may have cut an evaluation short.
        evaluating = workload.evaluates_after(step) and (step >= options.steps or not checkpoint.scores)
        scores = self._evaluate(step) if evaluating else {}
        if step >= options.steps:
            self._progress.already_finished(checkpoint, scores)
        return step

    def _train(self, steps: range) -> bool:
        options = self._options
        trace_folder = self._run.output / options.profiler_path if options.profiler_path else None
        if bad_data := self._ranks.first_problem(self._learner.fetch(steps[0])):
            raise DataError(bad_data)
        with ExitStack() as stack:
            if self._ranks.is_first:
                self._progress.track([stack.enter_context(each) for each in trackers(options, self._run, steps[0])])
            tell_profiler = stack.enter_context(profiled(trace_folder, len(steps), self._ranks))
            self._progress.restart_clock(steps.start - 1)
            for step in steps[:-1]:
                loss = self._learner.step(step)
                bad_data = self._learner.fetch(step + 1)
                stopping = self._ranks.any(self._stop.received or bad_data is not None)
                self._record(step, loss, final=stopping)
                if stopping:
                    if bad_data := self._ranks.first_problem(bad_data):
                        raise DataError(bad_data)
                    self._progress.stopped(step)
                    return False
                tell_profiler()
            self._record(steps[-1], self._learner.step(steps[-1]), final=True)
            self._progress.say(*self._divergence.verdict())
            tell_profiler()
        return True

    def _record(self, step: int, rank_loss: torch.Tensor, final: bool) -> None:
        self._divergence.see(rank_loss)
        saving = final or _is_due(step, self._options.checkpoint_every) or self._workload.schedule.decays_after(step)
        evaluating = self._workload.evaluates_after(step)
        logging = final or evaluating or _is_due(step, self._options.log_every)
        # Skipping the check is safe: a loss that is not finite spoils the weights, so a later step shows it too.
        if not (logging or saving):
            self._report_pending(wait=False)
            return
        pending = PendingLoss(step, rank_loss, self._ranks)
        if logging:
            self._pending.append(pending)
        self._report_pending(wait=saving or evaluating)
        try:
            scores = self._evaluate(step) if evaluating else {}
        except DataError:
            self._save(step, self._finite_loss(pending), {})
            raise
        if saving or (scores and self._checkpoints.improves(scores)):
            self._save(step, self._finite_loss(pending), scores)

    def _report_pending(self, wait: bool) -> None:
        """Report the logged steps that the device has finished, or with ``wait``, all of them."""
        while self._pending and (wait or self._pending[0].ready):
            oldest = self._pending.popleft()
            self._progress.stepped(oldest.step, self._finite_loss(oldest), oldest.taken_at)

    def _evaluate(self, step: int) -> dict[str, float]:
        """A stop cuts it short, so that there is time to save, except after the last step: the run is then done."""
        scores = self._learner.evaluate(self._stop if step < self._options.steps else StopRequest())
        if scores:
            self._progress.evaluated(step, scores)
        return scores

    def _save(self, step: int, loss: float, scores: dict[str, float]) -> None:
        learner, schedule = self._learner, self._workload.schedule
        # The loss is from before the step's update, and says nothing of the weights after it.
        if not learner.weights_are_finite():
            raise TrainerError(f"the weights are not finite after step {step}; try an lr below {self._options.lr:g}")
        if problem := self._divergence.check(step):
            self._progress.say(f"warning: {problem}; until it recovers, no checkpoint replaces the earlier ones")
            return
        drawn = self._workload.drawn(step, learner.share)
        position = asdict(Position(drawn, schedule.rate(step), schedule.warmup_steps, self._divergence.first_loss))
        keep_as = "stable" if schedule.decays_after(step) else None
        checkpoint = self._checkpoints.save(learner.model, learner.optimizer, step, loss, scores, position, keep_as)
        self._progress.saved(checkpoint, is_best=checkpoint is self._checkpoints.best)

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
        self.taken_at = Moment(ranks.device)

    @property
    def ready(self) -> bool:
        return self.taken_at.has_passed

    def loss(self) -> float:
        """The value. Blocks until the copy has finished."""
        self.taken_at.wait()
        return self._mean.item()
