"""A snapshot that travels inside its jobs, or through a bucket."""

import base64
import io
import tempfile
from abc import abstractmethod

from trainstack.archives import bucket
from trainstack.provider.changes import Change
from trainstack.provider.handler import Call, Diff
from trainstack.provider.snapshot import SnapshotHandler, write_archive
from trainstack.provider.wire import Properties, reveal


class CarriedSnapshotHandler(SnapshotHandler):
    """An earlier archive stays for as long as a job may need it, as a frozen one may."""

    @abstractmethod
    def in_use(self, inputs: Properties) -> set[str] | None:
        """The addresses that the stack's jobs name, or None if it may be any."""

    def discard(self, inputs: Properties, address: str) -> None:
        """Removes what carried an archive that was not in a bucket."""

    def keys(self, inputs: Properties) -> dict[str, str]:
        return dict(reveal(inputs["keys"]))

    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        found = super().diff(call, state, olds, news)
        if found.changes or olds.get("bucket") == news.get("bucket"):
            return found
        return Diff([Change(("bucket",), olds.get("bucket"), news.get("bucket"))])

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        content = io.BytesIO()
        if news.get("bucket"):
            with tempfile.TemporaryFile() as file:
                write_archive(news, file)
                file.seek(0)
                bucket.upload(news["bucket"], self.keys(news), news["address"], file)
        else:
            write_archive(news, content)
        # The last one stays too: until this update has succeeded, Pulumi's state still has jobs that use it.
        earlier = [each for each in state.get("earlier", []) if each != _archive(news)]
        earlier = self._prune(earlier, news) + ([_archive(olds)] if olds and _archive(olds) != _archive(news) else [])
        return {
            "address": news["address"],
            "content": base64.b64encode(content.getvalue()).decode(),
            "earlier": earlier,
        }

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:
        self._prune([*state["earlier"], _archive(olds)], olds)

    def _prune(self, archives: list[Properties], inputs: Properties) -> list[Properties]:
        """Returns those that are left."""
        used = self.in_use(inputs) if archives else None
        left = [each for each in archives if used is None or each["address"] in used]
        for each in (each for each in archives if each not in left):
            if not each["bucket"]:
                self.discard(inputs, each["address"])
            elif each["bucket"] == inputs.get("bucket"):  # We have keys for no other.
                bucket.delete(each["bucket"], self.keys(inputs), each["address"])
        return left


def _archive(inputs: Properties) -> Properties:
    return {"address": inputs["address"], "bucket": inputs.get("bucket", "")}
