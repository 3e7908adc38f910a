"""The provider's resource types for Volcengine. None of them places an order."""

import contextlib
import time

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.provider.carried import CarriedSnapshotHandler
from trainstack.provider.changes import changes
from trainstack.provider.handler import Call, Diff, Handler
from trainstack.provider.job import JobHandler
from trainstack.provider.run import rival_queue
from trainstack.provider.wire import Properties
from trainstack.runs.model import place
from trainstack.targets.volcengine.api import Api, Document, Unanswered
from trainstack.targets.volcengine.payload import store_keys
from trainstack.targets.volcengine.scheduler import VolcengineScheduler, queue_mark

_SIZE = ("gpus", "cpus", "instance_type", "instances", "shareable")
_FILESET_SECONDS = 1800


def _moved(olds: Properties, news: Properties, *keys: str) -> Diff | None:
    found = changes(olds, news, (*keys, "site") if place(olds["site"]) != place(news["site"]) else keys)
    return Diff(found, replace=True) if found else None


class QueueHandler(Handler):
    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        if olds["name"] == news["name"] and olds["group"] != news["group"]:
            fix = "Give the queue a new key as well, and its runs move to the new one."
            raise TrainstackError(f"Queue {news['name']} cannot leave resource group {olds['group']}. {fix}")
        return _moved(olds, news, "name") or Diff(changes(olds, news, (*_SIZE, "site")))

    def preview(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        client = VolcengineScheduler(news["site"])
        with contextlib.suppress(Unreachable):
            client.api.dry_run(*self._request(client, news))
        return state

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        client = VolcengineScheduler(news["site"])
        action, body = self._request(client, news)
        with contextlib.suppress(Unanswered):  # If it was done all the same, the queue is found below.
            client.api.call(action, body, once=action.startswith("Create"))
        for _ in range(30):
            if (queue := client.queue(news["name"])) and queue.get("Description") == body["Description"]:
                return {"queue_id": queue["Id"]}
            time.sleep(1)
        raise Unanswered(
            f"Volcengine does not list queue {news['name']}. Run `pulumi up` again, which adopts it if it is there."
        )

    def _request(self, client: VolcengineScheduler, news: Properties) -> tuple[str, Document]:
        group = client.api.call("GetResourceGroup", {"Id": news["group"]})
        body: Document = {
            "Name": news["name"],
            "Description": queue_mark(news["ledger"]),
            "Shareable": news["shareable"],
        }
        if group["ChargeType"] != "PrePaid":
            body["Quota"] = {"Gpu": news["gpus"], **({"Cpu": news["cpus"]} if "cpus" in news else {})}
        elif "instances" in news and (zone := news.get("zone") or next(iter(group.get("ZoneIds", [])), None)):
            body["ComputeResources"] = [
                {"InstanceTypeId": news["instance_type"], "Count": news["instances"], "ZoneId": zone}
            ]
        else:
            fix = "Give it a `gpu_type` or `volcengine.instance_type`, and the target a `zone`."
            raise TrainstackError(f"Group {news['group']} is prepaid, so a queue takes whole instances of it. {fix}")
        if queue := client.queue(news["name"]):
            if queue.get("Description") != body["Description"]:
                raise rival_queue(news["name"])
            return "UpdateResourceQueue", body | {"Id": queue["Id"]}
        project = {"ProjectName": news["project"]} if "project" in news else {}
        return "CreateResourceQueue", body | {"ResourceGroupId": news["group"], **project}

    def read(self, call: Call, state: Properties, olds: Properties) -> tuple[Properties, Properties] | None:
        queue = VolcengineScheduler(olds["site"]).queue(state["queue_id"])
        gpus = queue.get("QuotaCapability", {}).get("GpuCount", olds["gpus"])
        return (state, olds | {"gpus": int(gpus)}) if queue else None

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:
        client = VolcengineScheduler(olds["site"])
        if client.queue(state["queue_id"]).get("Description") == queue_mark(olds["ledger"]):
            client.empty_queue(state["queue_id"], olds["ledger"])
            client.api.call("DeleteResourceQueue", {"Id": state["queue_id"]})


class FilesetHandler(Handler):
    """It is never deleted, since that may delete its files. A later `up` finds it again by its path."""

    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        return _moved(olds, news, "file_system", "path") or Diff(changes(olds, news, ("capacity_gib", "files", "site")))

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        api, system = Api(news["site"]), {"FileSystemId": news["file_system"]}
        if not _fileset(news):
            with contextlib.suppress(Unanswered):
                api.call(
                    "CreateFileset",
                    system | {"FilesetName": news["name"], "FilesetPath": news["path"]},
                    "vepfs",
                    once=True,
                )
        own = {"FilesetId": _when_running(call, news)["FilesetId"]}
        api.call(
            "SetFilesetQuota",
            system | own | {"CapacityLimit": news["capacity_gib"], "FileLimit": news["files"]},
            "vepfs",
        )
        return {"fileset_id": _when_running(call, news)["FilesetId"]}

    def read(self, call: Call, state: Properties, olds: Properties) -> tuple[Properties, Properties] | None:
        found = _fileset(olds)
        limits = {"capacity_gib": found.get("CapacityLimit", 0), "files": found.get("FileLimit", 0)}
        return (state, olds | limits) if found else None


def _fileset(inputs: Properties) -> Document:
    query = {"FileSystemId": inputs["file_system"], "Filters": [{"Key": "FilesetPath", "Value": inputs["path"]}]}
    found = Api(inputs["site"]).pages("DescribeFilesets", query, "vepfs", "Filesets")
    return next((each for each in found if each["FilesetPath"] == inputs["path"] and each["Status"] != "Deleted"), {})


def _when_running(call: Call, inputs: Properties) -> Document:
    started = time.monotonic()
    while (status := (found := _fileset(inputs)).get("Status", "missing")) != "Running":
        late = time.monotonic() - started > (30 if status == "missing" else _FILESET_SECONDS)
        if "Error" in status or late or call.cancelled.wait(0.5):
            raise TrainstackError(
                f"Fileset {inputs['path']} is {status}. Look at it in the console, and run `up` again."
            )
    return found


class SnapshotHandler(CarriedSnapshotHandler):
    def keys(self, inputs: Properties) -> dict[str, str]:
        return store_keys(super().keys(inputs))

    def in_use(self, inputs: Properties) -> set[str] | None:
        """A job does not say which archive it has, so all stay while the stack has one that is live."""
        jobs = VolcengineScheduler(inputs["site"]).jobs("")
        return None if any(job.status.state.live and job.marks.ledger == inputs["ledger"] for job in jobs) else set()


HANDLERS = {"Job": JobHandler(), "Queue": QueueHandler(), "Fileset": FilesetHandler(), "Snapshot": SnapshotHandler()}
