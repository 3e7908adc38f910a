"""Waits for a run. It is a resource of its own, so that a failure or Ctrl-C here leaves the job recorded."""

import math
import time
from collections.abc import Iterator

from trainstack.errors import TrainstackError, Unreachable
from trainstack.provider.handler import Call, Handler
from trainstack.provider.wire import Properties
from trainstack.targets.client import Handle, State, Status, connect

_REPORT_SECONDS = 1.0
_STUCK_SECONDS = 45
_OUTAGE_SECONDS = 120


class WaitHandler(Handler):
    def identify(self, news: Properties) -> str:
        return str(news["job"]["name"])

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        handle = Handle.load(news["job"])
        recorded = state["status"] if olds and olds["job"]["id"] == handle.id else None
        awaited = [State.QUEUED] + [State.RUNNING] * (news["until"] == "completed")
        shown, shown_at, well_at = "", 0.0, time.monotonic()
        for seen in _watch(call, handle):
            status, now = seen.or_recorded(recorded), time.monotonic()
            if status.state not in awaited:
                break
            if status.summary() != shown and now - shown_at >= _REPORT_SECONDS:
                shown, shown_at = status.summary(), now
                call.log("progress", shown)
            well_at = well_at if status.stuck else now
            if now - well_at > _STUCK_SECONDS:
                fix = "It stays queued: mend that, or change the run, and `pulumi up` again."
                raise TrainstackError(f"Run `{handle.run}` cannot start: {status.reason.rstrip('.')}. {fix}")
        if status.state.unsuccessful:
            raise TrainstackError(_failure(call, handle, status))
        call.log("progress", status.summary())
        return {"status": status.dump()}

    def read(self, call: Call, state: Properties, olds: Properties) -> tuple[Properties, Properties]:
        handle = Handle.load(olds["job"])
        return {"status": connect(handle.site).observe(handle).or_recorded(state["status"]).dump()}, olds


def _watch(call: Call, handle: Handle) -> Iterator[Status]:
    """Statuses without end. A short outage of the scheduler is sat out."""
    client, answered_at = connect(handle.site), -math.inf
    while True:
        try:
            yield client.observe(handle)
            answered_at = time.monotonic()
        except Unreachable as error:
            if time.monotonic() - answered_at > _OUTAGE_SECONDS:
                raise
            call.log("progress", str(error))
            call.cancelled.wait(2)
        if call.cancelled.wait(client.poll_seconds):
            raise TrainstackError(f"Stopped waiting. Run `{handle.run}` goes on, and `pulumi up` waits for it again.")


def _failure(call: Call, handle: Handle, status: Status) -> str:
    """One line. The worker's last lines are logged before it, since they may be longer than an error can be."""
    cause, _, last_lines = status.reason.partition("\n")
    if last_lines:
        call.log("info", f"Last lines of the worker that failed:\n{last_lines}")
    ending = {State.FAILED: "failed", State.CANCELLED: "was cancelled", State.LOST: "is lost"}[status.state]
    fix = "Change the run, or give it more `retries` or `time_limit` to resume it."
    return f"Run `{handle.run}` {ending}: {cause.rstrip('.')}. {fix} Its logs are in {handle.output}/logs."
