"""The provider's resource types on Kubernetes: a run's own resource, and those that pack its files."""

import io
import itertools
import json
import tempfile
import threading
from abc import abstractmethod
from dataclasses import replace
from pathlib import PurePosixPath

from trainstack.code import bucket
from trainstack.code.runtime import runtime_zip
from trainstack.errors import TrainstackError, Unreachable
from trainstack.kubernetes.client import CONFIG_MAPS, KubernetesClient
from trainstack.kubernetes.names import Object
from trainstack.kubernetes.objects import Generation, encoded, launcher_name
from trainstack.kubernetes.preflight import Warn, check_surroundings
from trainstack.provider.changes import Change
from trainstack.provider.handler import Call, Diff, Handler
from trainstack.provider.run import (
    RunHandler,
    dump_handle,
    handle_of,
    identity_changes,
    is_known,
    observe,
    refuse_rival,
)
from trainstack.provider.snapshot import SnapshotHandler, write_archive
from trainstack.provider.wire import UNKNOWN, Properties, reveal
from trainstack.targets.client import Handle, State, Status, connect, place
from trainstack.targets.submission import should_resume

_warned: set[str] = set()
_WARNING = threading.Lock()


def _client(inputs: Properties) -> KubernetesClient:
    client = connect(inputs["site"])
    assert isinstance(client, KubernetesClient)
    return client


class KubernetesRunHandler(RunHandler):
    """It outlives a change of the run, which replaces the objects that it hands out: each job gets a new name."""

    @abstractmethod
    def build(self, generation: Generation) -> list[Object]: ...

    @abstractmethod
    def preflight(self, client: KubernetesClient, generation: Generation, warn: Warn) -> None:
        """Raises if the cluster could never run the job."""

    def check(self, call: Call, olds: Properties, news: Properties) -> Properties:
        checked = super().check(call, olds, news)
        if checked["kinds"] != news["kinds"]:
            raise TrainstackError("A frozen run cannot change to or from a named runtime. Undo that, or unfreeze it.")
        return checked | {key: news[key] for key in ("launcher", "protected")}

    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        found = super().diff(call, state, olds, news)
        moved = olds["name"] != news["name"] or place(olds["site"]) != place(news["site"])
        return Diff(found.changes, replace=moved)

    def can_reach(self, folder: str, news: Properties) -> bool:
        if news["request"] == UNKNOWN:
            return True
        mounts = json.loads(news["request"])["durable"]
        held = [any(PurePosixPath(each).is_relative_to(mount) for mount in mounts) for each in (folder, news["output"])]
        return held[0] or not held[1]

    def preview(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        if not is_known(news):
            return {}
        handle, objects = self._decide(call, state, olds, news, observe(state) if state else None)
        return {"handle": dump_handle(handle, news), "objects": objects}

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        """The run's other jobs and their pods are gone before Pulumi sends the objects."""
        client = _client(news)
        seen = client.observe(Handle.load(state["handle"])).or_recorded(state["status"]) if state else None
        handle, objects = self._decide(call, state, olds, news, seen)
        client.stop_jobs(handle.name, lambda job: handle.suspended or job["metadata"]["name"] != handle.id)
        status = seen if seen and state["handle"]["id"] == handle.id else Status(State.QUEUED)
        if handle.suspended and status.state is not State.COMPLETED:
            status = Status(State.SUSPENDED)
        names = [*(name for name in state.get("names", []) if name != handle.id), handle.id][-50:]
        recorded = {"objects": objects, "names": names, "claim": news["ledger"], "status": status.dump()}
        return {"handle": dump_handle(handle, news), **recorded}

    def _decide(
        self, call: Call, state: Properties, olds: Properties, news: Properties, status: Status | None
    ) -> tuple[Handle, str]:
        """The generation that is to be in force, and its objects."""
        suspend, renews = news["scheduling"]["suspend"], not state or _renews(status, olds, news)
        if state and news["protected"] and (renews or suspend) and not olds["scheduling"]["suspend"]:
            raise TrainstackError(
                "The run is protected, and this change would replace its job. Remove `protect` first."
            )
        if not renews:
            if news["kinds"] != [each["kind"] for each in json.loads(state["objects"])]:
                raise TrainstackError("The run is over, so its runtime cannot change. Undo that, or raise `attempt`.")
            return replace(Handle.load(state["handle"]), site=news["site"], suspended=suspend), state["objects"]
        refuse_rival(news)
        # Pulumi may still have an earlier job to delete, so no name is used twice.
        fresh = replace(handle_of({}, news), suspended=suspend)
        handles = (replace(fresh, generation=number) for number in itertools.count())
        handle = next(each for each in handles if each.id not in state.get("names", []))
        ledger = "" if news["ledger"] == UNKNOWN else news["ledger"]
        generation = Generation(json.loads(news["request"]), handle.id, handle.output, news["launcher"], ledger)
        if not suspend:
            self._check_cluster(call, _client(news), generation)
        return handle, json.dumps(self.build(generation))

    def _check_cluster(self, call: Call, client: KubernetesClient, generation: Generation) -> None:
        def warn(message: str) -> None:
            with _WARNING:
                if message not in _warned:
                    _warned.add(message)
                    call.log("warning", message)

        try:
            check_surroundings(client, generation.request, warn)
            self.preflight(client, generation, warn)
        except Unreachable as error:
            warn(f"{error} Skipped: the checks of its controllers' versions, its queues and its claims.")


def _renews(status: Status | None, olds: Properties, news: Properties) -> bool:
    """A job cannot be changed, so a live run resumes as a new one. One that has ended stays as it is."""
    before, after = olds["scheduling"], news["scheduling"]
    if identity_changes(olds, news):
        return True
    if after["suspend"]:
        return bool(olds["kinds"] != news["kinds"])
    if status is None or status.state.live:
        return bool(before != after)
    return before["suspend"] or should_resume(status, before, after)


class LauncherHandler(Handler):
    """Our runtime. That of a new release is sent only along with a job that changes anyway."""

    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        renewed = launcher_name(news["stack"])
        if olds["runs"] != news["runs"] and state["address"] != renewed:
            return Diff([Change(("runs",), olds["runs"], news["runs"])])
        return Diff()

    def identify(self, news: Properties) -> str:
        return "launcher"

    def preview(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        return {"address": launcher_name(news["stack"])}

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        return {"address": launcher_name(news["stack"]), "content": encoded(runtime_zip())}


class KubernetesSnapshotHandler(SnapshotHandler):
    """An earlier archive stays for as long as a job names it, as a frozen one may."""

    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        # Who reaches the cluster how makes no difference to an archive.
        found = super().diff(call, state, olds | {"site": news["site"]}, news)
        moved = olds.get("bucket") != news.get("bucket")
        return (
            found if found.changes or not moved else Diff([Change(("bucket",), olds.get("bucket"), news.get("bucket"))])
        )

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        content = io.BytesIO()
        if news.get("bucket"):
            with tempfile.TemporaryFile() as file:
                write_archive(news, file)
                file.seek(0)
                bucket.upload(news["bucket"], reveal(news["keys"]), news["address"], file)
        else:
            write_archive(news, content)
        # The last one stays too: until this update has succeeded, Pulumi's state still has its ConfigMap.
        held = [*self._prune(state.get("earlier", []), news), *([_archive(olds)] if olds else [])]
        earlier = [archive for archive in held if archive != _archive(news)]
        return {"address": news["address"], "content": encoded(content.getvalue()), "earlier": earlier}

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:
        self._prune([*state["earlier"], _archive(olds)], olds, everything=True)

    def _prune(self, archives: list[Properties], inputs: Properties, everything: bool = False) -> list[Properties]:
        client = _client(inputs)
        used = (client.files_in_use(inputs["stack"]) if archives else set()) | (
            set() if everything else {inputs["address"]}
        )
        for archive in archives:
            if archive["address"] in used:
                continue
            if not archive["bucket"]:
                client.api.delete(client.path(CONFIG_MAPS, archive["address"]))
            elif archive["bucket"] == inputs.get("bucket"):  # We have keys for no other.
                bucket.delete(archive["bucket"], reveal(inputs["keys"]), archive["address"])
        return [archive for archive in archives if archive["address"] in used]


def _archive(inputs: Properties) -> Properties:
    return {"address": inputs["address"], "bucket": inputs.get("bucket", "")}


SHARED_HANDLERS = {"Launcher": LauncherHandler(), "Snapshot": KubernetesSnapshotHandler()}
