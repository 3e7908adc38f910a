"""A limit on the CPU time that finding metrics takes from the training."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

_RESERVE_SECONDS = 1.0
_SHARE = 0.004


class Budget:
    """A reserve of CPU time, which refills at a small share of the time that passes."""

    def __init__(self) -> None:
        self._seconds = _RESERVE_SECONDS
        self._refilled = time.monotonic()

    def is_spent(self) -> bool:
        now = time.monotonic()
        self.add((now - self._refilled) * _SHARE)
        self._refilled = now
        return self._seconds <= 0

    def add(self, seconds: float) -> None:
        self._seconds = max(-_RESERVE_SECONDS / 10, min(_RESERVE_SECONDS, self._seconds + seconds))

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        began = time.process_time()
        try:
            yield
        finally:
            self.add(began - time.process_time())
