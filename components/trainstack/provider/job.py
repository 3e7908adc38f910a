"""The resource that stands for a run, on a target whose jobs our provider submits."""

from dataclasses import asdict, replace

from trainstack.errors import Unreachable
from trainstack.planning.names import digest
from trainstack.provider.changes import Change, changes
from trainstack.provider.handler import Call, Diff, Handler
from trainstack.provider.wire import UNKNOWN, Properties, reveal
from trainstack.targets.client import Handle, State, Status, connect
from trainstack.targets.submission import Submission, SubmittingClient

_IDENTITY = ("fingerprint", "output_as_written", "name", "site")
_IN_PLACE = ("scheduling", "secrets", "frozen")


class JobHandler(Handler):
    """`request` is never compared: it follows from the other inputs, the checkout's path and our own version."""

    def check(self, call: Call, olds: Properties, news: Properties) -> Properties:
        if olds and news["frozen"]:
            if changes(olds, news, (*_IDENTITY, "scheduling")):
                call.log("info", "frozen: it stays as it was submitted, although its definition has changed")
            return olds | {"frozen": True}
        if olds and not changes(olds, news, _IDENTITY):
            # The same run keeps its folder, also when seen from another checkout or under another `target.root`.
            return news | {"output": olds["output"]}
        return news

    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        status = _observe(state)
        if identity := changes(olds, news, _IDENTITY):
            shown = changes(olds, news, ["spec"]) if identity[0].path == ("fingerprint",) else []
            told = shown + [change for change in identity if change.path != ("fingerprint",)] or identity
            call.log("info", f"becomes a new run: {'; '.join(change.describe() for change in told)}")
            if status and status.state.live:
                call.log("warning", f"the old run is {status.state} and will be stopped. Its output folder is kept.")
            return Diff(told + changes(olds, news, ("output", "scheduling")), replace=True)
        found = changes(olds, news, _IN_PLACE)
        if found:
            call.log("info", "; ".join(change.describe() for change in found))
        if status and status.state is State.RUNNING and self._restarts(olds, news):
            then = "" if news["scheduling"]["suspend"] else ", and then resumes in the same folder"
            call.log("warning", f"the run is running and will be stopped{then}.")
        if status and status.withdrawn and not found:
            call.log("info", "resumes: an update that did not finish had stopped it")
            found = [Change(("name",), olds["name"], news["name"])]
        return Diff(found)

    def preview(self, call: Call, state: Properties, news: Properties) -> Properties:
        if UNKNOWN in (news["fingerprint"], news["output"], news["scheduling"]):
            return {}
        return {"handle": _dump(self._handle(state, news), news)}

    def identify(self, news: Properties) -> str:
        return Handle.load(news).id

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        handle, claim = self._handle(state, news), state.get("claim", call.urn)
        client = _client(news)
        if state.get("status", {}).get("state") != State.COMPLETED:
            client.apply(_submission(handle, claim, news), _submission(handle, claim, olds) if olds else None)
        status = client.observe(handle).or_recorded(state.get("status"))
        return {"handle": _dump(handle, news), "claim": claim, "status": status.dump()}

    def read(self, call: Call, state: Properties, olds: Properties) -> tuple[Properties, Properties]:
        """A job that is gone stays in the state. If it were dropped, the next `up` would train again."""
        status = _client(olds).observe(Handle.load(state["handle"])).or_recorded(state["status"])
        return state | {"status": status.dump()}, olds

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:
        _client(state["handle"]).remove(Handle.load(state["handle"]), state["claim"])

    def _handle(self, state: Properties, news: Properties) -> Handle:
        return replace(Handle.load(news), origin=state["handle"]["origin"] if state else _client(news).origin())

    def _restarts(self, olds: Properties, news: Properties) -> bool:
        return news["scheduling"] != UNKNOWN and _client(news).restarts(olds["scheduling"], news["scheduling"])


def _client(holder: Properties) -> SubmittingClient:
    client = connect(holder["site"])
    assert isinstance(client, SubmittingClient)
    return client


def _observe(state: Properties) -> Status | None:
    """A plan needs no scheduler. Carrying it out does, and fails there."""
    try:
        return _client(state["handle"]).observe(Handle.load(state["handle"]))
    except Unreachable:
        return None


def _dump(handle: Handle, inputs: Properties) -> Properties:
    """`revision` makes a wait look again whenever the job may have been resumed."""
    return asdict(handle) | {"id": handle.id, "revision": digest(inputs["scheduling"])[:8]}


def _submission(handle: Handle, claim: str, inputs: Properties) -> Submission:
    secrets = {name: str(value) for name, value in reveal(inputs.get("secrets", {})).items()}
    return Submission(handle, inputs["stack"], claim, inputs["scheduling"], inputs["request"], secrets)
