"""Waits for runs. It is a resource of its own, so that a failure or Ctrl-C here leaves the jobs recorded."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from trainstack.common.errors import TrainstackError, Unreachable, shorten
from trainstack.provider.changes import changes
from trainstack.provider.handler import Call, Diff, Handler
from trainstack.provider.wire import Properties
from trainstack.runs.model import Handle, State, Status, connect

_REPORT_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 2.0
_STUCK_SECONDS = 45
_OUTAGE_SECONDS = 120
Statuses = Mapping[str, Status]


class WaitHandler(Handler):
    def identify(self, news: Properties) -> str:
        return str(news["jobs"][0]["name"])

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        """A sweep is waited for to its end, even if a point has failed."""
        handles = [Handle.load(job) for job in news["jobs"]]
        until = {handle.id: wanted for handle, wanted in zip(handles, news["until"], strict=True)}

        def is_over(job: str, status: Status) -> bool:
            return not status.state.live or status.state == until[job]

        *_, statuses = _watch(call, handles, state.get("statuses", {}), is_over)
        if failed := [handle for handle in handles if statuses[handle.id].state.unsuccessful]:
            others = shorten(", ".join(f"`{handle.run}`" for handle in failed[1:]), 600)
            more = f" Nor did {len(failed) - 1} more complete: {others}." if others else ""
            raise TrainstackError(f"Run {_failure(call, failed[0], statuses[failed[0].id])}{more}")
        return _dump(statuses)

    def read(self, call: Call, state: Properties, olds: Properties) -> tuple[Properties, Properties]:
        handles = map(Handle.load, olds["jobs"])
        return _dump({each.id: _observe(each, state["statuses"]) for each in handles}), olds


class GateHandler(WaitHandler):
    """Holds back runs until those that they come `after` have completed."""

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        handles = [Handle.load(job) for job in news["jobs"]]
        for statuses in _watch(call, handles, state.get("statuses", {}), lambda _, status: not status.state.live):
            for handle in handles:
                if (status := statuses[handle.id]).state.unsuccessful:
                    raise TrainstackError(f"`{news['run']}` does not start, since {_failure(call, handle, status)}")
                if status.state is State.SUSPENDED:
                    raise TrainstackError(f"`{news['run']}` does not start, since `{handle.run}` is suspended.")
        return _dump(statuses)


class HoldHandler(Handler):
    """Stops the earlier versions of runs behind a gate, which would else keep their GPUs for as long as it waits."""

    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        return Diff(changes(olds, news, ["versions"]))

    def identify(self, news: Properties) -> str:
        return "hold"

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        if any(_observe(Handle.load(job), {}).state.live for job in news["jobs"]):
            for run in (*news["versions"], *news["later"]):
                client = connect(run["site"])
                if (found := client.occupant(run["name"])) and found.fingerprint != run.get("fingerprint"):
                    client.withdraw(run["name"], news["ledger"])
        return {}


def _dump(statuses: Statuses) -> Properties:
    return {"statuses": {job: status.dump() for job, status in statuses.items()}}


def _observe(handle: Handle, recorded: Properties) -> Status:
    return connect(handle.site).observe(handle).or_recorded(recorded.get(handle.id))


def _watch(
    call: Call, handles: Sequence[Handle], recorded: Properties, is_over: Callable[[str, Status], bool]
) -> Iterator[Statuses]:
    """The statuses after each look, until all are over. A short outage of the scheduler is sat out."""
    statuses: dict[str, Status] = {}
    pending, well_at = list(handles), {handle.id: time.monotonic() for handle in handles}
    shown, shown_at, answered_at, started = "", 0.0, -math.inf, time.monotonic()
    while True:
        began = time.monotonic()
        try:
            statuses |= {handle.id: _observe(handle, recorded) for handle in pending}
        except Unreachable as error:
            if time.monotonic() - answered_at > _OUTAGE_SECONDS:
                raise
            call.log("progress", str(error))
            call.cancelled.wait(2)
        else:
            answered_at = time.monotonic()
            pending = [handle for handle in pending if not is_over(handle.id, statuses[handle.id])]
            if _progress(statuses) != shown and (not pending or answered_at - shown_at >= _REPORT_SECONDS):
                shown, shown_at = _progress(statuses), answered_at
                call.log("progress", shown)
            yield statuses
            if not pending:
                return
            well_at |= {handle.id: answered_at for handle in pending if not statuses[handle.id].stuck}
            if stuck := next((each for each in pending if answered_at - well_at[each.id] > _STUCK_SECONDS), None):
                fix = "It stays queued: mend that, or change the run, and `pulumi up` again."
                raise TrainstackError(f"Run `{stuck.run}` cannot start: {statuses[stuck.id].reason.rstrip('.')}. {fix}")
        # Never more than half of the time is spent asking, and a long run's end can wait a moment.
        patience = min((began - started) / 50, _LONGEST_PAUSE_SECONDS)
        if call.cancelled.wait(max(connect(pending[0].site).poll_seconds, time.monotonic() - began, patience)):
            raise TrainstackError(
                f"Stopped waiting. Run `{pending[0].run}` goes on, and `pulumi up` waits for it again."
            )


def _progress(statuses: Statuses) -> str:
    if len(statuses) == 1:
        return next(iter(statuses.values())).summary()
    states = Counter(status.state for status in statuses.values())
    return ", ".join(f"{states[state]} {state}" for state in State if states[state])


def _failure(call: Call, handle: Handle, status: Status) -> str:
    """One line. The worker's last lines are logged before it, since they may be longer than an error can be."""
    cause, _, last_lines = status.reason.partition("\n")
    if last_lines:
        call.log("info", f"Last lines of the worker that failed:\n{last_lines}")
    fix = "Change the run, or give it more `retries` or `time_limit` to resume it."
    return f"`{handle.run}` {status.state.ending}: {cause.rstrip('.')}. {fix} Its logs are in {handle.output}/logs."
