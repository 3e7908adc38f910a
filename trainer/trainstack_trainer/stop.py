"""SIGTERM, turned into a request that the loop answers between two steps."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOPPED_EXIT_CODE = 128 + signal.SIGTERM


@dataclass
class StopRequest:
    received: bool = False


@contextmanager
def catch_sigterm() -> Iterator[StopRequest]:
    """Note SIGTERM instead of dying of it. Afterwards it is ignored, so use this only around a whole program."""
    request = StopRequest()

    def note(*_: object) -> None:
        request.received = True

    signal.signal(signal.SIGTERM, note)
    try:
        yield request
    finally:
        # Python drops its handlers while it shuts down, and a late signal would then replace the exit code.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
