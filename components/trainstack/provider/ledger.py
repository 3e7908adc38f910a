"""The stack's ledger: it knows every job that an `up` may have submitted, recorded or not."""

import secrets
from concurrent.futures import ThreadPoolExecutor

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.provider.handler import Call, Diff, Handler
from trainstack.provider.wire import Properties
from trainstack.runs.model import connect, place


class LedgerHandler(Handler):
    def check(self, call: Call, olds: Properties, news: Properties) -> Properties:
        """A frozen run keeps the demand with which it was submitted."""
        for name, key in news["names"].items():
            if (before := olds.get("names", {}).get(name, key)) != key:
                fix = f"Keep the key `{before}`, or remove it in one update and add `{key}` in the next."
                raise TrainstackError(f"Renaming `{before}` to `{key}` would delete {name}. {fix}")
        for name, entry in news["runs"].items():
            if entry["frozen"] and (old := olds.get("runs", {}).get(name)):
                news["runs"][name] = old | {key: entry[key] for key in ("frozen", "kept", "suspended")}
                news["sites"][old["site"]] = olds["sites"][old["site"]]
                had, has = ({queue["queue"] for queue in side["queues"].values()} for side in (olds, news))
                if old.get("queue") in had - has and _is_live(name, olds):
                    fix = "Keep the queue until the run has ended, or unfreeze the run."
                    raise TrainstackError(f"Frozen run `{old['run']}` still needs queue `{old['queue']}`. {fix}")
        return news

    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        for name in _leaving(olds, news):
            if _is_live(name, olds):
                call.log(
                    "warning", f"run `{olds['runs'][name]['run']}` is live and will be stopped. Its folder is kept."
                )
        return super().diff(call, state, olds, news)

    def identify(self, news: Properties) -> str:
        return "ledger"

    def preview(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        return state

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        """Stops the runs that have left. Pulumi would delete them last, after waiting for those behind them."""
        known = [entry["site"] for entry in olds.get("sites", {}).values()]
        for entry in news["sites"].values():
            if entry["site"] not in known:
                connect(entry["site"]).prepare()
        mark = state.get("mark") or secrets.token_hex(8)
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(lambda name: connect(_site(name, olds)).withdraw(name, mark), _leaving(olds, news)))
        return {"mark": mark}

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:
        entries = [*olds["runs"].items(), *olds["queues"].items()]
        kept = {entry.get("name", name) for name, entry in entries if entry["kept"]}
        for entry in olds["sites"].values():
            connect(entry["site"]).clear_stack(entry["stack"], state["mark"], kept)


def _site(name: str, ledger: Properties) -> Properties:
    site: Properties = ledger["sites"][ledger["runs"][name]["site"]]["site"]
    return site


def _leaving(olds: Properties, news: Properties) -> list[str]:
    """The runs that are removed, renamed or moved to another scheduler."""
    return [
        name
        for name, entry in olds.get("runs", {}).items()
        if not entry["kept"] and (name not in news["runs"] or place(_site(name, olds)) != place(_site(name, news)))
    ]


def _is_live(name: str, ledger: Properties) -> bool:
    try:
        return connect(_site(name, ledger)).occupant(name) is not None
    except Unreachable:
        return False
