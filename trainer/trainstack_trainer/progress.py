"""What a run tells its log and its metrics file."""

from __future__ import annotations

import time

from torch import nn

from trainstack_trainer.checkpoints import Checkpoint
from trainstack_trainer.metrics import report
from trainstack_trainer.ranks import Ranks
from trainstack_trainer.workloads import Workload


class Progress:
    def __init__(self, workload: Workload, ranks: Ranks) -> None:
        self._workload = workload
        self._options = workload.options
        self._ranks = ranks
        self._global_batch = self._options.micro_batch * self._options.accumulation * ranks.count
        self._restart_clock(0)

    def started(self, model: nn.Module, resumed: Checkpoint | None) -> None:
        parameters = sum(parameter.numel() for parameter in model.parameters())
        self._say(
            f"{self._options.workload}: {parameters:,} parameters, {self._ranks.count} rank(s) "
            f"on {self._ranks.device.type}, global batch {self._global_batch}"
        )
        if resumed:
            self._say(f"resumed at step {resumed.step} from {resumed.path}")
        self._restart_clock(resumed.step if resumed else 0)

    def stepped(self, step: int, loss: float) -> None:
        unit, lr = self._workload.unit, self._workload.learning_rate(step)
        done = (step - self._timed_step) * self._global_batch * self._workload.units_per_sample
        rate = done / (time.perf_counter() - self._timed_at)
        self._say(f"step {step}/{self._options.steps}  loss {loss:.4f}  lr {lr:.2e}  {rate:,.0f} {unit}/s")
        report(step=step, steps=self._options.steps, loss=loss, lr=lr, **{f"{unit}_per_second": round(rate, 1)})
        self._restart_clock(step)

    def saved(self, checkpoint: Checkpoint) -> None:
        self._say(f"saved {checkpoint.path}")
        report(step=checkpoint.step, checkpoint=str(checkpoint.path))

    def already_finished(self, checkpoint: Checkpoint) -> None:
        """Repeat the result, because another run may have written to the metrics file since."""
        step = checkpoint.step
        report(step=step, steps=self._options.steps, loss=checkpoint.loss, lr=self._workload.learning_rate(step))
        report(step=step, checkpoint=str(checkpoint.path))

    def stopped(self, step: int) -> None:
        self._say(f"stopped by SIGTERM after step {step}")

    def _restart_clock(self, step: int) -> None:
        self._timed_step = step
        self._timed_at = time.perf_counter()

    def _say(self, line: str) -> None:
        if self._ranks.is_first:
            print(line, flush=True)
