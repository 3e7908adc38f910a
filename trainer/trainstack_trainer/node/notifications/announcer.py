"""Decides which message a try calls for, and has one of its nodes send it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from pathlib import Path

from .. import records, stored_metrics
from ..limits import FINAL_EXIT_CODE, exit_code
from ..log import Log
from ..manifest import Manifest
from ..records import Record
from .messages import Message
from .roll import Roll
from .webhook import Post

_SECONDS = 3
"""How long a message may take, and so how long it may keep a node from its next try."""
_LAST_SECONDS = 6
"""The same for a run's last message, which delays no try."""
_EARLY_SECONDS = 30
"""A node that ends this soon may be the only one to have started."""
_SLURM_KILL_SECONDS = 300
_STOPPED = "It was cancelled, changed or preempted, or it has reached its time limit."
_UNHEARD = "It has not heard from the other nodes through the output folder, so one of them may have failed."


class Announcer:
    def __init__(self, manifest: Manifest, url: str, log: Log) -> None:
        self._manifest, self._url, self._log = manifest, url, log
        self._settings = manifest.notify or {}
        self._events = set(self._settings["events"])
        self._retries_left = os.environ.pop("TRAINSTACK_RETRIES_LEFT", None)
        self._roll: Roll | None = None
        self._start: Post | None = None

    def started(self, record: Record) -> None:
        self._enter(record)
        if record.node == 0 and "start" in self._events:
            self._start = self._post(self._message("start", record), _SECONDS)

    def await_start(self) -> None:
        if self._start:
            self._start.wait()

    def refused(self, record: Record) -> None:
        """Nothing may be written into another run's folder, so the nodes cannot choose one of them."""
        if record.node == 0 and (message := self._of_failure(record, record)):
            self._post(message, _SECONDS).wait()

    def ended(self, own: Record) -> None:
        roll = self._enter(own)
        if roll and own.node != 0 and time.time() - own.started < _EARLY_SECONDS:
            roll.await_another(_SECONDS)
        found = self._records(own)
        if len(found) == 1 and own.node != 0:
            return  # It may be that no node hears any other. Then each would send, were it not left to node 0.
        if own.state == "completed":
            name, message = "completed", self._of_completion(own, found)
        else:
            name, message = "ended", self._of_early_end(own, found)
        if message is None:
            return
        seconds = _LAST_SECONDS if own.state == "completed" or message.retry_follows is False else _SECONDS
        if roll is None:
            self._post(self._with_metrics(message), seconds).wait()
        elif roll.claim(name):
            self._post(self._with_metrics(message), seconds).wait()
            roll.note_sent(name)
        else:
            roll.await_sent(name, seconds)

    def _enter(self, record: Record) -> Roll | None:
        if self._roll is None and record.nodes > 1:
            self._roll = Roll(self._manifest, record.node)
        return self._roll

    def _records(self, own: Record) -> list[Record]:
        """The records of this try's nodes. Our own may be missing from a full disk."""
        found = [own]
        for node in self._roll.nodes() - {own.node} if self._roll else ():
            with contextlib.suppress(OSError):
                if record := records.read_record(self._manifest.output, self._manifest.fingerprint, node):
                    found.append(record)
        return found

    def _of_completion(self, own: Record, found: Sequence[Record]) -> Message | None:
        if "end" not in self._events:
            return None
        if len(found) == 1 < own.nodes:
            return self._message("end", own, note=_UNHEARD)
        return self._message("end", own) if records.is_completed(found) else None

    def _of_early_end(self, own: Record, found: Sequence[Record]) -> Message | None:
        if first := _first_failure(found):
            culprit = first.culprit or next(filter(None, (record.culprit for record in found)), None)
            return self._of_failure(own, dataclasses.replace(first, culprit=culprit))
        if _is_at_slurms_time_limit():
            error = "it reached its time limit"
            return self._of_failure(
                own, dataclasses.replace(own, state="failed", error=error, cause=records.TIME_LIMIT)
            )
        if len(found) == 1 < own.nodes:
            event = self._first_wanted("fail", "end")
            return self._message(event, own, note=_UNHEARD) if event else None
        return self._message("end", own, note=_STOPPED) if "end" in self._events else None

    def _of_failure(self, own: Record, first: Record) -> Message | None:
        """A stall is also a failure, and a failure is also the run's end unless a retry is known to follow."""
        if first.cause == records.GAVE_UP and first.earlier and first.earlier[-1].get("cause") == records.GAVE_UP:
            return None  # A scheduler that cannot be told to stop is only using up the retries.
        follows = self._retry_follows(own, first)
        fitting = [*(["stall"] if first.cause == records.STALL else []), "fail", *([] if follows else ["end"])]
        if (event := self._first_wanted(*fitting)) is None:
            return None
        hint = records.HINTS.get(first.cause or "")
        return self._message(event, first, follows, f"{hint}." if hint else "")

    def _retry_follows(self, own: Record, first: Record) -> bool | None:
        """None if only the scheduler knows."""
        manifest = self._manifest
        if first.cause in (records.TIME_LIMIT, records.GAVE_UP):
            return False
        if manifest.limits and exit_code(manifest, dataclasses.replace(own, state="failed")) == FINAL_EXIT_CODE:
            return False
        if self._retries_left is not None:
            return int(self._retries_left) > 0
        if manifest.limits is None and (left := _retries_left_on_slurm(own.restart)) is not None:
            return left > 0
        if not os.environ.get(manifest.variables.get("restart") or "") or "retries" not in self._settings:
            return None
        # A restart after a preemption uses up no retry, so a high count proves nothing.
        retries = self._settings["retries"]
        return True if own.restart < retries else None if retries else False

    def _first_wanted(self, *events: str) -> str | None:
        return next((event for event in events if event in self._events), None)

    def _message(self, event: str, record: Record, retry_follows: bool | None = None, note: str = "") -> Message:
        return Message(event, self._settings.get("stack", ""), record, retry_follows=retry_follows, note=note)

    def _with_metrics(self, message: Message) -> Message:
        with contextlib.suppress(OSError):
            metrics = stored_metrics.latest_metrics(self._manifest.output, self._manifest.fingerprint)
            return dataclasses.replace(message, metrics=metrics)
        return message

    def _post(self, message: Message, seconds: float) -> Post:
        return Post(self._url, message.event, message.body(), seconds, self._manifest.env, self._log)


def _first_failure(found: Sequence[Record]) -> Record | None:
    node = records.failed_first({record.node: vars(record) for record in found})
    return next((record for record in found if record.node == node), None)


def _retries_left_on_slurm(restart: int) -> int | None:
    """By the file that the batch script reads, which follows a change to `retries`. None on other targets."""
    with contextlib.suppress(KeyError, OSError, ValueError):
        retries = int(Path(os.environ["TRAINSTACK_FILES"], "retries").read_bytes())
        return retries - (restart - int(os.environ.get("SLURM_RESTART_COUNT", 0)))
    return None


def _is_at_slurms_time_limit() -> bool:
    """Slurm stops a job at its limit just as it does a cancelled one. From 23.02 on it tells when that limit is."""
    end = os.environ.get("SLURM_JOB_END_TIME", "") if "TRAINSTACK_FILES" in os.environ else ""
    return end.isdecimal() and 0 <= time.time() - int(end) < _SLURM_KILL_SECONDS
