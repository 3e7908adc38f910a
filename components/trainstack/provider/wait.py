"""Waits for a run. It is a resource of its own, so that a failure or Ctrl-C here leaves the job recorded."""

import time

from trainstack.errors import TrainstackError
from trainstack.provider.handler import Call, Handler
from trainstack.provider.wire import Properties
from trainstack.targets.client import Handle, State, Status, connect

_POLL_SECONDS = 0.1
_REPORT_SECONDS = 1.0


class WaitHandler(Handler):
    def identify(self, news: Properties) -> str:
        return str(news["job"]["name"])

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        handle = Handle.load(news["job"])
        client, shown, shown_at = connect(handle.site), "", 0.0
        recorded = state["status"] if olds and olds["job"]["id"] == handle.id else None
        awaited = [State.QUEUED] + [State.RUNNING] * (news["until"] == "completed")
        while (status := client.observe(handle).or_recorded(recorded)).state in awaited:
            line = status.summary()
            if line != shown and time.monotonic() - shown_at >= _REPORT_SECONDS:
                call.log("progress", line)
                shown, shown_at = line, time.monotonic()
            if call.cancelled.wait(_POLL_SECONDS):
                raise TrainstackError(
                    f"Stopped waiting. Run `{handle.run}` goes on, and `pulumi up` waits for it again."
                )
        if status.state.unsuccessful:
            raise TrainstackError(_failure(call, handle, status))
        call.log("progress", status.summary())
        return {"status": status.dump()}

    def read(self, call: Call, state: Properties, olds: Properties) -> tuple[Properties, Properties]:
        handle = Handle.load(olds["job"])
        return {"status": connect(handle.site).observe(handle).or_recorded(state["status"]).dump()}, olds


def _failure(call: Call, handle: Handle, status: Status) -> str:
    """One line. The worker's last lines are logged before it, since they may be longer than an error can be."""
    cause, _, last_lines = status.reason.partition("\n")
    if last_lines:
        call.log("info", f"Last lines of the worker that failed:\n{last_lines}")
    ending = {State.FAILED: "failed", State.CANCELLED: "was cancelled", State.LOST: "is lost"}[status.state]
    fix = "Change the run, or give it more `retries` or `time_limit` to resume it."
    return f"Run `{handle.run}` {ending}: {cause}. {fix} Its logs are in {handle.output}/logs."
