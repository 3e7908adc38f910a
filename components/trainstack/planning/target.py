"""What planning asks of a target."""

import posixpath
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar

from pydantic import Field

from trainstack.common.errors import Problem, suggest
from trainstack.common.files import absolute, home
from trainstack.common.names import PLACEHOLDER, Scope
from trainstack.planning.plan import QueuePlan, RunPlan, StoragePlan
from trainstack.planning.resource_request import ANY_TYPE, Capacity
from trainstack.spec.base import Model, snake_case, value_of
from trainstack.spec.parsing import parse
from trainstack.spec.queue import QueueSpec
from trainstack.spec.roles import Late
from trainstack.spec.storage import StorageSpec
from trainstack.spec.values import Name
from trainstack.targets import TARGETS, load


class Target(Model):
    """A target's settings. Its checks may look at the scheduler, but change nothing."""

    chains: ClassVar[bool] = False
    """Whether the scheduler can hold a run back until others have completed."""

    kind: str
    owner: Name | None = Field(None, description="Keeps apart people who use the same project and stack names.")
    root: Annotated[Name | None, Late(PLACEHOLDER)] = Field(
        None, description="The folder under which new runs get their output folders."
    )

    @abstractmethod
    def site(self) -> dict[str, Any]:
        """What a client needs to reach the scheduler. It is kept in the state, so it holds no credentials."""

    @abstractmethod
    def node_path(self, written: str, scope: Scope) -> str:
        """A path that the user wrote, as a node sees it."""

    @abstractmethod
    def mount_point(self, storage: StorageSpec, scope: Scope) -> str: ...

    @abstractmethod
    def output_root(self, mounts: Sequence[StoragePlan], scope: Scope) -> str: ...

    def queue_name(self, spec: QueueSpec, derived: str) -> str:
        """The scheduler's name for a queue of the stack's own. `derived` is made from its key."""
        return derived

    def storage_name(self, spec: StorageSpec, derived: str) -> str:
        return derived

    def parent_of(self, spec: QueueSpec) -> str | None:
        """The key of the queue above this one, which must be declared first."""
        return None

    def capacity(self, queue: QueuePlan) -> Capacity:
        """The most that a queue of the stack's own lets its runs hold, whatever other stacks may lend it."""
        return Capacity({gpu_type or ANY_TYPE: gpus for gpu_type, gpus in queue.spec.gpus_by_type.items()})

    def borrowable_gpus(self, queue: QueuePlan, others: Iterable[QueuePlan]) -> float:
        return 0

    def price_per_hour(self, run: RunPlan) -> float | None:
        """Of the whole run, if the platform tells."""
        return None

    def has_secrets(self) -> bool:
        return False

    @abstractmethod
    def check_queue(self, queue: QueuePlan) -> Iterator[Problem]: ...

    @abstractmethod
    def check_storage(self, storage: StoragePlan) -> Iterator[Problem]: ...

    @abstractmethod
    def check_run(self, run: RunPlan) -> Iterator[Problem]: ...

    @abstractmethod
    def render(self, queues: Sequence[QueuePlan], storage: Sequence[StoragePlan], runs: Sequence[RunPlan]) -> str:
        """What would be sent to the scheduler, without the values of secrets."""


def parse_target(written: Any) -> tuple[Target | None, list[Problem]]:
    """Reads `target`, which may be missing or just a kind."""
    if isinstance(written, Target):
        return written, []
    keys = written if isinstance(written, Mapping) else {"kind": written}
    kind = str(value_of("kind", keys) or "local").lower()
    if kind not in TARGETS:
        return None, [Problem(("target", "kind"), f"unknown kind. {suggest(kind, TARGETS, 'kinds')}", kind)]
    settings = {key: value for key, value in keys.items() if snake_case(key) != "kind"}
    return parse(load(kind, "target").TARGET, {**settings, "kind": kind}, ("target",))


def host_path(storage: StorageSpec) -> str:
    """Any other kind than `host` must be mounted on the nodes already."""
    if storage.kind == "host":
        return posixpath.normpath(posixpath.join(storage.path or "", storage.sub_path or ""))
    return storage.mount or storage.path or ""


class HostTarget(Target):
    def node_path(self, written: str, scope: Scope) -> str:
        return str(absolute(written, scope.root))

    def mount_point(self, storage: StorageSpec, scope: Scope) -> str:
        return self.node_path(host_path(storage), scope)

    def output_root(self, mounts: Sequence[StoragePlan], scope: Scope) -> str:
        return self.node_path(self.root, scope) if self.root else str(home() / "runs")

    def capacity(self, queue: QueuePlan) -> Capacity:
        """One cap for all types."""
        return Capacity({ANY_TYPE: sum(queue.spec.gpus_by_type.values())})

    def check_storage(self, storage: StoragePlan) -> Iterator[Problem]:
        if storage.spec.mount and storage.spec.mount != storage.mount:
            fix = f"Write ${{{{ storage.{storage.key} }}}} for its place, which is right on every target."
            message = f"the {self.kind} target mounts nothing, so runs find the files at {storage.mount}. {fix}"
            yield Problem(("mount",), message, storage.spec.mount, warning=True)


class ContainerTarget(Target):
    def node_path(self, written: str, scope: Scope) -> str:
        return posixpath.normpath(written)

    def mount_point(self, storage: StorageSpec, scope: Scope) -> str:
        return posixpath.normpath(storage.mount or storage.path or "")

    def output_root(self, mounts: Sequence[StoragePlan], scope: Scope) -> str:
        writable = next((mount.mount for mount in mounts if not mount.spec.read_only), "/tmp")
        return self.root or posixpath.join(writable, "trainstack")

    def check_container(self, run: RunPlan, needs_image: bool) -> Iterator[Problem]:
        if needs_image and not run.spec.image:
            example = "pytorch/pytorch:2.10.0-cuda12.8-cudnn9-runtime"
            yield Problem((), f"it needs an `image` with Python and what the training imports, such as {example}.")
        for key in ("output", "workdir"):
            if (path := getattr(run.spec, key)) and not path.startswith("/"):
                yield Problem((key,), "expected an absolute path inside the container.", path)
                return
        places = [mount.mount for mount in run.mounts]
        if len(set(places)) < len(places):
            yield Problem(("mounts",), "two of these have the same `mount`. Give each its own.", run.spec.mounts)
        holders = [mount for mount in run.mounts if PurePosixPath(run.output).is_relative_to(mount.mount)]
        holder = max(holders, key=lambda mount: len(mount.mount), default=None)
        if holder and holder.spec.read_only:
            yield Problem(("output",), f"storage `{holder.key}` is read-only. Choose another folder.", run.spec.output)
        elif not holder:
            loss = "checkpoints end with the container, and a finished run trains again after `destroy` and `up`"
            yield Problem((), f"its output folder is on no mount, so {loss}. Mount a writable storage.", warning=True)
