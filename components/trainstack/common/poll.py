"""Waiting for something outside this process."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.common.units import format_duration

T = TypeVar("T")
_LONGEST_PAUSE_SECONDS = 30.0
OUTAGE_SECONDS = 15 * 60
"""Long enough for the upgrade of a control plane that has one replica."""


def poll_until(probe: Callable[[], T], *, seconds: float, pause: float, patience: float = 0) -> T | None:
    """The first true value that `probe` gives, or None if it has given none after `seconds`.

    It is asked at least once. The pauses grow to the share `patience` of the time waited so far, up to 30 s.
    """
    started = time.monotonic()
    while not (value := probe()):
        if (waited := time.monotonic() - started) >= seconds:
            return None
        time.sleep(max(pause, min(patience * waited, _LONGEST_PAUSE_SECONDS)))
    return value


class OutageTimer:
    """Lets a long wait sit out a scheduler that stops answering for a while."""

    def __init__(self, limit_seconds: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._limit_seconds, self._clock = limit_seconds, clock
        self._answered_at = clock()

    def answered(self) -> None:
        self._answered_at = self._clock()

    def unanswered(self, error: TrainstackError) -> None:
        """Raises once the outage has lasted too long."""
        if self._clock() - self._answered_at > self._limit_seconds:
            waited = format_duration(self._limit_seconds)
            raise Unreachable(f"Gave up watching after {waited} without an answer. {error}") from None


class Backoff:
    """Says when a scheduler may be asked again. The pauses grow, since sites block users who ask every second."""

    def __init__(
        self,
        first: float,
        growth: float,
        longest: float = _LONGEST_PAUSE_SECONDS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._pause, self._growth, self._longest, self._clock = min(first, longest), growth, longest, clock
        self._due_at = -math.inf

    @property
    def due(self) -> bool:
        return self._clock() >= self._due_at

    def asked(self) -> None:
        """Starts the next pause. A question that went unanswered counts too, and one out of turn does not."""
        if self.due:
            self._due_at = self._clock() + self._pause
            self._pause = min(self._pause * self._growth, self._longest)
