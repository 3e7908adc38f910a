"""The resource that stands for a run. It carries the diff in the user's terms, and is never dropped by a refresh."""

import contextlib
import json
from dataclasses import asdict, replace
from pathlib import PurePosixPath

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.common.names import digest
from trainstack.provider.changes import Change, changes
from trainstack.provider.handler import Call, Diff, Handler
from trainstack.provider.wire import UNKNOWN, Properties
from trainstack.runs.model import Handle, State, Status, connect, place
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
        if olds and not identity_changes(olds, news) and _can_reach(olds["output"], news):
            # The same run keeps its folder, also when seen from another checkout or under another `target.root`.
            return news | {"output": olds["output"]}
        return news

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
            return Diff(told + changes(olds, news, ("output", "scheduling", "script")), replace=True)
        found = changes(olds, news, (*_IN_PLACE, "site"))
        if found:
            call.log("info", "; ".join(change.describe() for change in found) + _outlook(status, olds, news))
        if status and status.state is State.RUNNING and _restarts(olds, news):
            then = "" if news["scheduling"]["suspend"] else ", and then resumes from its output folder"
            call.log("warning", f"the run is running and will be stopped{then}.")
        if status and status.state is not State.COMPLETED and any(_is_mount(change) for change in found):
            call.log("warning", "if its output folder is on a mount that changes, its checkpoints stay behind.")
        if status and status.withdrawn and not found:
            stopped = "resumes: an update that did not finish had stopped it"
            call.log("info", f"its job has to go, although it is {status.summary()}" if status.state.live else stopped)
            found = [Change(("name",), olds["name"], news["name"])]
        return Diff(found + (changes(olds, news, ["script"]) if found else []))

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


def refuse_rival(site: Properties, name: str, fingerprint: str, ledger: str) -> None:
    """The old version of a run is stopped without asking. Someone else's run of the same name must not be."""
    with contextlib.suppress(Unreachable):
        found = connect(site).occupant(name)
        if found and found.ledger != ledger and found.fingerprint != fingerprint:
            cause = (
                "Another project or copy with the same project and stack names has a different run of this name going"
            )
            raise TrainstackError(f"{cause}. Set `target.owner` to keep the two apart.")


def rival_queue(name: str) -> TrainstackError:
    fix = "Set `target.owner` to keep the two apart, or use it with `existing`."
    return TrainstackError(f"Queue {name} is there already, and belongs to another stack of the same name. {fix}")


def is_known(news: Properties) -> bool:
    return all(value != UNKNOWN for key, value in news.items() if key not in ("ledger", "extras"))


def observe(state: Properties) -> Status | None:
    """A plan needs no scheduler. Carrying it out does, and fails there."""
    try:
        return connect(state["handle"]["site"]).observe(Handle.load(state["handle"]))
    except Unreachable:
        return None


def handle_of(state: Properties, news: Properties) -> Handle:
    origin = state["handle"]["origin"] if state else connect(news["site"]).origin()
    return replace(Handle.load(news), origin=origin, suspended=news["scheduling"]["suspend"])


def dump_handle(handle: Handle, inputs: Properties) -> Properties:
    """`revision` makes a wait look again whenever the job may have been resumed."""
    return asdict(handle) | {"id": handle.id, "revision": digest(inputs["scheduling"])[:8]}


def _can_reach(folder: str, news: Properties) -> bool:
    """False if the run has lost the mount that held the folder, and has another."""
    mounts = [] if news["request"] == UNKNOWN else json.loads(news["request"]).get("durable", [])
    held = [any(PurePosixPath(each).is_relative_to(mount) for mount in mounts) for each in (folder, news["output"])]
    return held[0] or not held[1]


def _is_mount(change: Change) -> bool:
    return change.path[:2] == ("scheduling", "mounts") and (change.old is not None or len(change.path) > 3)


def _outlook(status: Status | None, olds: Properties, news: Properties) -> str:
    if status and status.state is State.COMPLETED:
        return ". It has completed and is not repeated, unless you raise `attempt`"
    if status and status.state.unsuccessful and is_known(news) and not news["scheduling"]["suspend"]:
        resumes = should_resume(status, olds["scheduling"], news["scheduling"])
        return ". It resumes" if resumes else f". It stays {status.state}, unless you raise `retries` or `time_limit`"
    return ""


def _restarts(olds: Properties, news: Properties) -> bool:
    return news["scheduling"] != UNKNOWN and connect(news["site"]).restarts(olds["scheduling"], news["scheduling"])
