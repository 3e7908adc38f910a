"""The resource that stands for a run. It carries the diff in the user's terms, and is never dropped by a refresh."""

import contextlib
from dataclasses import asdict, replace

from trainstack.errors import TrainstackError, Unreachable
from trainstack.planning.names import digest
from trainstack.provider.changes import Change, changes
from trainstack.provider.handler import Call, Diff, Handler
from trainstack.provider.wire import UNKNOWN, Properties
from trainstack.targets.client import Handle, State, Status, connect, place
from trainstack.targets.submission import should_resume

_IDENTITY = ("fingerprint", "output_as_written", "name")
_IN_PLACE = ("scheduling", "secrets", "frozen")


class RunHandler(Handler):
    """`request` is never compared: it follows from the other inputs, the checkout's path and our own version."""

    def check(self, call: Call, olds: Properties, news: Properties) -> Properties:
        if olds and news["frozen"]:
            suspend = news["scheduling"]["suspend"] if news["scheduling"] != UNKNOWN else olds["scheduling"]["suspend"]
            site = news["site"] if place(news["site"]) == place(olds["site"]) else olds["site"]
            held = olds | {"frozen": True, "site": site, "scheduling": olds["scheduling"] | {"suspend": suspend}}
            if identity_changes(held, news) or changes(held, news, ["scheduling"]):
                call.log("info", "frozen: it stays as it was submitted, although its definition has changed")
            return held
        if news.get("unshippable"):
            raise TrainstackError(news["unshippable"])
        if news["frozen"]:
            call.log("warning", "it is frozen but not in the state, so it is submitted as it is defined now.")
        if olds and not identity_changes(olds, news) and self.can_reach(olds["output"], news):
            # The same run keeps its folder, also when seen from another checkout or under another `target.root`.
            return news | {"output": olds["output"]}
        return news

    def can_reach(self, folder: str, news: Properties) -> bool:
        """Whether the run, as it is now defined, still has that folder."""
        return True

    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        """A replacement is made before Pulumi deletes the original, and stops the old job itself.

        With delete-before-replace, an interrupted update leaves a state that some versions of Pulumi then corrupt.
        """
        status = observe(state)
        if identity := identity_changes(olds, news):
            shown = changes(olds, news, ["spec"]) if identity[0].path == ("fingerprint",) else []
            told = shown + [change for change in identity if change.path != ("fingerprint",)] or identity
            call.log("info", f"becomes a new run: {'; '.join(change.describe() for change in told)}")
            if status and status.state.live:
                call.log("warning", f"the old run is {status.state} and will be stopped. Its output folder is kept.")
            if olds["output"] == news["output"]:
                call.log("warning", f"its `output` is still {news['output']}, where it will find the old run's files.")
            return Diff(told + changes(olds, news, ("output", "scheduling")), replace=True)
        found = changes(olds, news, (*_IN_PLACE, "site"))
        if found:
            call.log("info", "; ".join(change.describe() for change in found) + _outlook(status, olds, news))
        if status and status.state is State.RUNNING and _restarts(olds, news):
            then = "" if news["scheduling"]["suspend"] else ", and then resumes from its output folder"
            call.log("warning", f"the run is running and will be stopped{then}.")
        if status and status.withdrawn and not found:
            call.log("info", "resumes: an update that did not finish had stopped it")
            found = [Change(("name",), olds["name"], news["name"])]
        return Diff(found)

    def identify(self, news: Properties) -> str:
        return Handle.load(news).id

    def read(self, call: Call, state: Properties, olds: Properties) -> tuple[Properties, Properties]:
        """A job that is gone stays in the state. If it were dropped, the next `up` would train again."""
        status = connect(olds["site"]).observe(Handle.load(state["handle"])).or_recorded(state["status"])
        return state | {"status": status.dump()}, olds

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:
        connect(state["handle"]["site"]).remove(Handle.load(state["handle"]), state["claim"])


def identity_changes(olds: Properties, news: Properties) -> list[Change]:
    moved = place(olds["site"]) != place(news["site"])
    return changes(olds, news, (*_IDENTITY, "site") if moved else _IDENTITY)


def refuse_rival(news: Properties) -> None:
    """The old version of a run is stopped without asking. Someone else's run of the same name must not be."""
    with contextlib.suppress(Unreachable):
        found = connect(news["site"]).occupant(news["name"])
        if found and found.ledger != news["ledger"] and found.fingerprint != news["fingerprint"]:
            cause = (
                "another project or copy with the same project and stack names has a different run of this name going"
            )
            raise TrainstackError(f"Run `{news['run']}`: {cause}. Set `target.owner` to keep the two apart.")


def is_known(news: Properties) -> bool:
    return all(value != UNKNOWN for key, value in news.items() if key != "ledger")


def observe(state: Properties) -> Status | None:
    """A plan needs no scheduler. Carrying it out does, and fails there."""
    try:
        return connect(state["handle"]["site"]).observe(Handle.load(state["handle"]))
    except Unreachable:
        return None


def handle_of(state: Properties, news: Properties) -> Handle:
    return replace(Handle.load(news), origin=state["handle"]["origin"] if state else connect(news["site"]).origin())


def dump_handle(handle: Handle, inputs: Properties) -> Properties:
    """`revision` makes a wait look again whenever the job may have been resumed."""
    return asdict(handle) | {"id": handle.id, "revision": digest(inputs["scheduling"])[:8]}


def _outlook(status: Status | None, olds: Properties, news: Properties) -> str:
    if status and status.state is State.COMPLETED:
        return ". It has completed and is not repeated, unless you raise `attempt`"
    if status and status.state.unsuccessful and is_known(news) and not news["scheduling"]["suspend"]:
        resumes = should_resume(status, olds["scheduling"], news["scheduling"])
        return ". It resumes" if resumes else f". It stays {status.state}, unless you raise `retries` or `time_limit`"
    return ""


def _restarts(olds: Properties, news: Properties) -> bool:
    return news["scheduling"] != UNKNOWN and connect(news["site"]).restarts(olds["scheduling"], news["scheduling"])
