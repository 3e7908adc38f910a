"""The stack's ledger: it knows every job that an `up` may have submitted, recorded or not."""

from concurrent.futures import ThreadPoolExecutor

from trainstack.provider.handler import Call, Handler
from trainstack.provider.wire import Properties
from trainstack.targets.client import connect


class LedgerHandler(Handler):
    def check(self, call: Call, olds: Properties, news: Properties) -> Properties:
        """A frozen run keeps the demand with which it was submitted."""
        for name, entry in news["runs"].items():
            if entry["frozen"] and (old := olds.get("runs", {}).get(name)):
                news["runs"][name] = old | {"frozen": True, "kept": entry["kept"]}
                news["sites"][old["site"]] = olds["sites"][old["site"]]
        return news

    def identify(self, news: Properties) -> str:
        return "ledger"

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        """Stops the runs that have left. Pulumi would delete them last, after waiting for those behind them."""
        known = [entry["site"] for entry in olds.get("sites", {}).values()]
        for entry in news["sites"].values():
            if entry["site"] not in known:
                connect(entry["site"]).prepare()
        left = {
            name: connect(olds["sites"][entry["site"]]["site"])
            for name, entry in olds.get("runs", {}).items()
            if not entry["kept"] and _kind(name, olds) != _kind(name, news)
        }
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(lambda name: left[name].withdraw(name), left))
        return {}

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:
        kept = {name for section in ("runs", "queues") for name, entry in olds[section].items() if entry["kept"]}
        for entry in olds["sites"].values():
            connect(entry["site"]).sweep(entry["stack"], kept)


def _kind(name: str, ledger: Properties) -> str | None:
    """A run that moves to another kind of target is a new resource to Pulumi, which deletes the old one last."""
    entry = ledger["runs"].get(name)
    return str(ledger["sites"][entry["site"]]["site"]["kind"]) if entry else None
