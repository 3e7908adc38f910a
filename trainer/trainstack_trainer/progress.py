"""Reports a run's progress to its log, its metrics file and its trackers."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from trainstack_trainer.checkpoints import Checkpoint
from trainstack_trainer.metrics import report
from trainstack_trainer.ranks import Ranks
from trainstack_trainer.trackers import Tracker
from trainstack_trainer.workloads import Workload


class Moment:
    """The time at which a device finishes the work that it has been given so far.

    The host may be several steps ahead of a GPU, so there its own clock would only time the queueing of the work.
    """

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    @property
    def has_passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event is not None and not self.has_passed:
            self._event.synchronize()

    def seconds_since(self, earlier: Moment) -> float:
        """Both moments must have passed."""
        if self._event is None or earlier._event is None:
            return self._host_time - earlier._host_time
        return float(earlier._event.elapsed_time(self._event)) / 1000


class Progress:
    def __init__(self, workload: Workload, ranks: Ranks, global_batch: int) -> None:
        self._workload = workload
        self._options = workload.options
        self._ranks = ranks
        self._global_batch = global_batch
        self._trackers: Sequence[Tracker] = ()
        self._timed_step = 0
        self._timed_at = Moment(ranks.device)

    def track(self, trackers: Sequence[Tracker]) -> None:
        self._trackers = trackers

    def started(self, model: nn.Module) -> None:
        parameters = sum(parameter.numel() for parameter in model.parameters())
        self.say(
            f"{self._options.workload}: {parameters:,} parameters, {self._ranks.count} rank(s) "
            f"on {self._ranks.device.type}, global batch {self._global_batch}"
        )

    def resumed(self, checkpoint: Checkpoint) -> None:
        self.say(f"resumed at step {checkpoint.step} from {checkpoint.path}")

    def stepped(self, step: int, loss: float, at: Moment) -> None:
        """Report a step's loss and throughput. ``at`` is when the step ended."""
        unit, lr = self._workload.unit, self._workload.learning_rate(step)
        done = (step - self._timed_step) * self._global_batch * self._workload.units_per_sample
        rate = done / at.seconds_since(self._timed_at)
        self.say(f"step {step}/{self._options.steps}  loss {loss:.4f}  lr {lr:.2e}  {rate:,.0f} {unit}/s")
        metrics = {"loss": loss, "lr": lr, f"{unit}_per_second": round(rate, 1)}
        report(step=step, steps=self._options.steps, **metrics)
        self._tell_trackers(step, metrics)
        self._timed_step, self._timed_at = step, at

    def evaluated(self, step: int, scores: Mapping[str, float]) -> None:
        self.say(f"step {step}/{self._options.steps}" + "".join(f"  {name} {scores[name]:.4f}" for name in scores))
        report(step=step, **scores)
        self._tell_trackers(step, scores)

    def saved(self, checkpoint: Checkpoint, is_best: bool) -> None:
        self.say(f"saved {checkpoint.path}" + (", the best so far" if is_best else ""))
        report(step=checkpoint.step, checkpoint=str(checkpoint.path))

    def already_finished(self, checkpoint: Checkpoint, scores: Mapping[str, float]) -> None:
        """Report a finished run's result again, because another run may have written to the metrics file since."""
        step = checkpoint.step
        report(step=step, steps=self._options.steps, loss=checkpoint.loss, lr=self._workload.learning_rate(step))
        report(step=step, **scores, checkpoint=str(checkpoint.path))

    def stopped(self, step: int) -> None:
        self.say(f"stopped by SIGTERM after step {step}")

    def restart_clock(self, step: int) -> None:
        self._timed_step = step
        self._timed_at = Moment(self._ranks.device)

    def _tell_trackers(self, step: int, metrics: Mapping[str, float]) -> None:
        for tracker in self._trackers:
            tracker(step, metrics)

    def say(self, *lines: str) -> None:
        if self._ranks.is_first and lines:
            print(*lines, sep="\n", flush=True)
