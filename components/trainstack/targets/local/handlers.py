"""The provider's resource types for this machine."""

from pathlib import Path
from secrets import token_hex

from trainstack.common.files import replacing
from trainstack.provider.changes import changes
from trainstack.provider.handler import Call, Diff, Handler
from trainstack.provider.job import JobHandler
from trainstack.provider.snapshot import SnapshotHandler, write_archive
from trainstack.provider.wire import Properties
from trainstack.targets.local.spool import Spool

_CAPACITY = ("gpus", "gpu_type", "cpus", "memory")


def _spool(inputs: Properties) -> Spool:
    spool = Spool(Path(inputs["site"]["spool"]))
    spool.require()
    return spool


class QueueHandler(Handler):
    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        moved = changes(olds, news, ("name", "site"))
        return Diff(moved + changes(olds, news, _CAPACITY), replace=bool(moved))

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        claim = state.get("claim") or token_hex(8)
        _spool(news).set_queue({key: news.get(key) for key in ("name", "key", "ledger", *_CAPACITY)} | {"claim": claim})
        return {"claim": claim}

    def read(self, call: Call, state: Properties, olds: Properties) -> tuple[Properties, Properties] | None:
        queue = _spool(olds).queue(olds["name"])
        inputs = olds | {key: queue.get(key) for key in _CAPACITY}
        return (state, {key: value for key, value in inputs.items() if value is not None}) if queue else None

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:
        if _spool(olds).queue(olds["name"]).get("claim") == state["claim"]:
            _spool(olds).remove_queue(olds["name"])


class LocalSnapshotHandler(SnapshotHandler):
    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        with replacing(_spool(news).path / news["address"]) as stream:
            write_archive(news, stream)
        if olds and (olds["site"], olds["address"]) != (news["site"], news["address"]):
            self.delete(call, state, olds)
        return {"address": news["address"]}

    def is_missing(self, inputs: Properties) -> bool:
        spool = Path(inputs["site"]["spool"])
        return spool.is_dir() and not (spool / inputs["address"]).exists()

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:
        (_spool(olds).path / olds["address"]).unlink(missing_ok=True)


HANDLERS = {"Job": JobHandler(), "Queue": QueueHandler(), "Snapshot": LocalSnapshotHandler()}
