"""The output of the Trainer of `transformers`: lines that have no step, and a progress bar that has it."""

from __future__ import annotations

import re
from typing import NamedTuple

from .points import Point, numbers

# The bars of downloads and datasets have a description, and those of other loops often a unit or a postfix.
_BAR = re.compile(r" *\d+%\|[^|]*\| *(\d{1,15})/(\d{1,15}) \[[\d:]+<[\d:?]+, *[\d.?]+(?:it/s|s/it)\] *")
_CURSOR_UP = "\x1b[A"
_FIELD = re.compile(r"'([^']{1,80})': '?([-+.\w]+)'?[,}]")


class _Bar(NamedTuple):
    step: int
    total: int


class TrainerOutput:
    """Follows one worker's output.

    tqdm draws at most ten times a second, so the bar before a line may be behind. But to print the line it erases the
    bar, and then draws it with the exact step. So such a line waits for the bar that follows it.
    """

    def __init__(self) -> None:
        self.points: list[Point] = []
        """The points found so far. The caller empties it."""
        self.is_certain = False
        """Whether a line of the Trainer has shown which bar is its own. Until then, any plain bar may be."""
        self._bar: _Bar | None = None
        self._total = 0
        self._finished_total = 0
        self._end: _Bar | None = None
        """The bar at the Trainer's summary. Later bars are those of evaluations, until a loss is printed again."""
        self._is_erased = False
        self._waiting: Point = {}

    def read(self, piece: str) -> bool:
        """Take a line, or one drawing of a bar. Returns whether it was a line of the Trainer."""
        if piece.isspace():
            self._is_erased = True
        elif (found := _BAR.match(piece)) and not piece.startswith(_CURSOR_UP, found.end()):  # Else it is nested.
            self._draw(_Bar(int(found[1]), int(found[2])))
        start = piece.find("{'")
        return start >= 0 and self._read_line(piece[start:])

    def peek(self, unfinished: str) -> None:
        """Take the bar as it stands. Nothing ends a drawing but the next one, which may be minutes away."""
        if self._bar and (found := _BAR.fullmatch(unfinished)) and int(found[2]) == self._bar.total:
            self._draw(_Bar(int(found[1]), int(found[2])))

    def progress(self) -> Point:
        """How far the bar says that the training is. A resumed run's bar starts at 0 too, so that says nothing."""
        if self._bar is None or self._bar.step == 0 or self._end:
            return {}
        step, total = self._bar
        # A bar that starts again with the same length counts the batches of an epoch.
        is_training = total == self._total if self.is_certain else step < total != self._finished_total
        return {"step": step, "total_steps": total} if is_training else {}

    def release(self) -> None:
        """Give the line that waits for a bar the step of the latest one."""
        point, self._waiting = self._waiting, {}
        if "loss" in point or "train_runtime" in point:
            self._end = self._bar if "train_runtime" in point else None
        if point and (bar := self._end or self._bar):
            self.is_certain, self._total = True, bar.total
            self.points.append({"step": bar.step, "total_steps": bar.total, **point})

    def _draw(self, bar: _Bar) -> None:
        self._bar, self._is_erased = bar, False
        if bar.step == bar.total:
            self._finished_total = bar.total
        self.release()

    def _read_line(self, text: str) -> bool:
        if text.count("{") > 1:
            return False
        point = numbers(dict(_FIELD.findall(text)))
        has_result = "loss" in point or "train_runtime" in point or any(name.startswith("eval_") for name in point)
        if not has_result or point.keys().isdisjoint(("epoch", "step", "eval_runtime", "train_runtime", "grad_norm")):
            return False
        self.release()
        if "train_runtime" in point and "train_loss" in point:
            point["mean_loss"] = point.pop("train_loss")  # It is the mean of all steps, and no point of the curve.
        if self._bar and not self._is_erased and not self.is_certain and self._bar.step == self._bar.total:
            self._bar = None  # It was the bar of something earlier, and the Trainer has none.
        if "step" in point or self._bar is None:
            self.points.append(point)
        else:
            self._waiting = point
            if not self._is_erased:
                self.release()
        return True
