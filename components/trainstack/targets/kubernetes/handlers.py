"""The provider's resource types on Kubernetes: a run's own resource, and those that pack its files."""

import itertools
import json
from abc import abstractmethod
from dataclasses import replace

from trainstack.archives.runtime import runtime_zip
from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.provider.carried import CarriedSnapshotHandler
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
from trainstack.provider.wire import UNKNOWN, Properties
from trainstack.runs.model import Handle, State, Status, connect, place
from trainstack.targets.kubernetes.names import Object
from trainstack.targets.kubernetes.objects import Generation, encoded, launcher_name
from trainstack.targets.kubernetes.preflight import Warn, check_surroundings
from trainstack.targets.kubernetes.scheduler import CONFIG_MAPS, KubernetesScheduler
from trainstack.targets.submission import should_resume


def _client(inputs: Properties) -> KubernetesScheduler:
    client = connect(inputs["site"])
    assert isinstance(client, KubernetesScheduler)
    return client


class KubernetesRunHandler(RunHandler):
    """It outlives a change of the run, which replaces the objects that it hands out: each job gets a new name."""

    @abstractmethod
    def build(self, generation: Generation) -> list[Object]: ...

    @abstractmethod
    def preflight(self, client: KubernetesScheduler, generation: Generation, warn: Warn) -> None:
        """Raises if the cluster could never run the job."""

    def check(self, call: Call, olds: Properties, news: Properties) -> Properties:
        checked = super().check(call, olds, news)
        if checked["kinds"] != news["kinds"]:
            raise TrainstackError("A frozen run cannot change to or from a named runtime. Undo that, or unfreeze it.")
        if (lost := set(checked["needs"]) - set(news["needs"])) and not _is_over(news):
            raise TrainstackError(f"The frozen run still needs its {min(lost)}. Keep that, or unfreeze the run.")
        return checked | {key: news[key] for key in ("launcher", "protected")}

    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        found = super().diff(call, state, olds, news)
        moved = olds["name"] != news["name"] or place(olds["site"]) != place(news["site"])
        return Diff(found.changes, replace=moved)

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
        if state and any(need.startswith("claim") for need in set(olds["needs"]) - set(news["needs"])):
            client.release_claims(handle)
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
        refuse_rival(news["site"], news["name"], news["fingerprint"], news["ledger"])
        # Pulumi may still have an earlier job to delete, so no name is used twice.
        fresh = handle_of({}, news)
        handles = (replace(fresh, generation=number) for number in itertools.count())
        handle = next(each for each in handles if each.id not in state.get("names", []))
        ledger = "" if news["ledger"] == UNKNOWN else news["ledger"]
        generation = Generation(json.loads(news["request"]), handle.id, handle.output, news["launcher"], ledger)
        if not suspend:
            self._check_cluster(call, _client(news), generation)
        return handle, json.dumps(self.build(generation))

    def _check_cluster(self, call: Call, client: KubernetesScheduler, generation: Generation) -> None:
        warn = call.warn_once
        try:
            check_surroundings(client, generation.request, warn)
            self.preflight(client, generation, warn)
        except Unreachable as error:
            warn(f"{error} Skipped: the checks of its controllers' versions, its queues and its claims.")


def _is_over(news: Properties) -> bool:
    try:
        return not news["scheduling"]["suspend"] and _client(news).occupant(news["name"]) is None
    except Unreachable:
        return False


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


class KubernetesSnapshotHandler(CarriedSnapshotHandler):
    def in_use(self, inputs: Properties) -> set[str]:
        return _client(inputs).files_in_use(inputs["stack"])

    def discard(self, inputs: Properties, address: str) -> None:
        client = _client(inputs)
        client.api.delete(client.path(CONFIG_MAPS, address))


SHARED_HANDLERS = {"Launcher": LauncherHandler(), "Snapshot": KubernetesSnapshotHandler()}
