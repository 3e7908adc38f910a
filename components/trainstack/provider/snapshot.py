"""A snapshot of code, stored once for all the runs that use it."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import IO

from trainstack.provider.changes import Change, changes
from trainstack.provider.handler import Call, Diff, Handler
from trainstack.provider.wire import Properties

_VERBS = {"ADD": "added", "DELETE": "removed", "UPDATE": "changed"}
_LISTED = 20


class SnapshotHandler(Handler):
    """`folder` is never compared, since it differs between checkouts."""

    @abstractmethod
    def store(self, inputs: Properties, write: Callable[[IO[bytes]], None]) -> None:
        """Puts what `write` writes at the snapshot's address, whole or not at all."""

    @abstractmethod
    def is_missing(self, inputs: Properties) -> bool: ...

    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        files = changes(olds, news, ["files"])
        if files:
            listed = [f"{change.path[-1].removeprefix('./')} {_VERBS[change.kind]}" for change in files[:_LISTED]]
            more = f", and {len(files) - _LISTED} more" if len(files) > _LISTED else ""
            call.log("info", f"code: {', '.join(listed)}{more}")
        found = files or changes(olds, news, ("digest", "address", "site"))
        if not found and self.is_missing(olds):
            return Diff([Change(("address",), olds["address"], news["address"])])
        return Diff(found)

    def identify(self, news: Properties) -> str:
        return "snapshot"

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        from trainstack.code.snapshot import pack

        names = [name.removeprefix("./") for name in news["files"]]
        self.store(news, lambda stream: pack(Path(news["folder"]), names, news["digest"], stream))
        if olds and (olds["site"], olds["address"]) != (news["site"], news["address"]):
            self.delete(call, state, olds)
        return {}
