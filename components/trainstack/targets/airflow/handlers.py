"""The provider's resource types for Airflow."""

import contextlib
from typing import Any

from trainstack.common.errors import Unreachable
from trainstack.provider.changes import changes
from trainstack.provider.handler import Call, Diff, Handler
from trainstack.provider.job import JobHandler
from trainstack.provider.run import rival_queue
from trainstack.provider.snapshot import SnapshotHandler, write_archive
from trainstack.provider.wire import Properties
from trainstack.targets.airflow.api import Api, path
from trainstack.targets.airflow.folder import Folder


def _pool(queue: Properties, method: str = "GET", body: Any = None) -> Any:
    return Api(queue["site"]["url"]).call(method, path("pools", queue["name"]), body, allow=[404])


def _mark(queue: Properties) -> str:
    return f"One slot for each GPU. trainstack {queue['ledger']}"


def _is_there(queue: Properties) -> bool:
    if (found := _pool(queue)) and found["description"] != _mark(queue):
        raise rival_queue(queue["name"])
    return bool(found)


class QueueHandler(Handler):
    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        moved = olds["name"] != news["name"] or olds["site"]["url"] != news["site"]["url"]
        return Diff(changes(olds, news, ("name", "gpus", "site")), replace=moved)

    def preview(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        with contextlib.suppress(Unreachable):
            _is_there(news)
        return state

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        pool = {"slots": news["gpus"], "description": _mark(news), "include_deferred": False}
        if _is_there(news):
            _pool(news, "PATCH", pool | {"pool": news["name"]})
        else:
            Api(news["site"]["url"]).call("POST", "pools", pool | {"name": news["name"]}, allow=[409])
        return {}

    def read(self, call: Call, state: Properties, olds: Properties) -> tuple[Properties, Properties] | None:
        return (state, olds | {"gpus": found["slots"]}) if (found := _pool(olds)) else None

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:
        if (found := _pool(olds)) and found["description"] == _mark(olds):
            _pool(olds, "DELETE")


class AirflowSnapshotHandler(SnapshotHandler):
    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        folder = Folder(news["site"]["dags_folder"])
        with folder.writing(folder.snapshot(news["address"])) as stream:
            write_archive(news, stream)
        if olds and olds["address"] != news["address"]:
            self.delete(call, state, olds | {"site": news["site"]})
        return {"address": news["address"]}

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:
        Folder(olds["site"]["dags_folder"]).snapshot(olds["address"]).unlink(missing_ok=True)


HANDLERS = {"Job": JobHandler(), "Queue": QueueHandler(), "Snapshot": AirflowSnapshotHandler()}
