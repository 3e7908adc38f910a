"""SIGTERM, turned into a request that the loop answers between two steps."""

from __future__ import annotations

import signal
from dataclasses import dataclass

STOPPED_EXIT_CODE = 128 + signal.SIGTERM


@dataclass
class StopRequest:
    received: bool = False


def catch_sigterm() -> StopRequest:
    """From now on note SIGTERM instead of dying of it, however often it arrives."""
    request = StopRequest()

    def note(*_: object) -> None:
        request.received = True

    signal.signal(signal.SIGTERM, note)
    return request
