"""A snapshot of code, stored once for all the runs that use it."""

from pathlib import Path
from typing import IO

from trainstack.provider.changes import Change, changes
from trainstack.provider.handler import Call, Diff, Handler
from trainstack.provider.wire import Properties

_VERBS = {"ADD": "added", "DELETE": "removed", "UPDATE": "changed"}
_LISTED = 20


class SnapshotHandler(Handler):
    """`folder` is never compared, since it differs between checkouts."""

    def is_missing(self, inputs: Properties) -> bool:
        return False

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

    def preview(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        return {"address": news["address"]}


def write_archive(inputs: Properties, stream: IO[bytes]) -> None:
    from trainstack.archives.snapshot import pack

    pack(Path(inputs["folder"]), [name.removeprefix("./") for name in inputs["files"]], inputs["digest"], stream)
