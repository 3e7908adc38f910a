"""Tells from a run's steps whether a later try began from zero again."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .metric_lines import TRAINING_LOSSES, first_name, number

_LEAST_PROGRESS = 3


@dataclasses.dataclass
class Steps:
    """What the steps of all tries have shown so far. It is stored in the summary of the metrics."""

    first: float | None = None
    first_epoch: float | None = None
    highest: float = 0
    """Since the run last began."""
    last: float | None = None
    """None until this try reports a step."""
    has_loss: bool = False
    repeats: bool = False
    """Whether the steps have begun again within one try, as they do where each epoch counts its own."""
    lost: float | None = None
    """The step that the run had reached before it last began again."""

    def begin_try(self) -> None:
        self.last = None

    def see(self, line: Mapping[str, Any]) -> None:
        """Once there is a loss, only its lines count: a try that resumes may draw a bar or evaluate at step 0."""
        step, has_loss = number(line.get("step")), first_name(line, TRAINING_LOSSES) is not None
        if step is None or not (has_loss or (step > 0 and not self.has_loss)):
            return
        epoch = number(line.get("epoch"))
        if self.first is None or (has_loss and not self.has_loss and self.last is not None):
            self.first, self.first_epoch, self.last = step, epoch, step
        if self.last is None:
            if self._is_beginning(step, epoch) and self.highest >= max(_LEAST_PROGRESS, 2 * self.first):
                self.lost, self.highest = self.highest, step
        elif step < self.last and step <= max(self.first, self.last / 2):
            self.repeats = True
        self.has_loss = self.has_loss or has_loss
        self.last, self.highest = step, max(self.highest, step)

    def started_over_after(self) -> float | None:
        """Where the steps repeat and no epoch is reported, starting over looks just like the next epoch."""
        return None if self.repeats and self.first_epoch is None else self.lost

    def _is_beginning(self, step: float, epoch: float | None) -> bool:
        """A run that reports every 50 steps begins at 50. One that goes back to a checkpoint begins later."""
        is_later_epoch = epoch is not None and self.first_epoch is not None and epoch >= self.first_epoch + 1
        return step <= max(self.first or 0, 1) and not is_later_epoch
