"""What planning asks of a target."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import Field

from trainstack.demand.model import ANY_TYPE, Capacity
from trainstack.errors import Problem, suggest
from trainstack.planning.names import Scope
from trainstack.planning.plan import QueuePlan, RunPlan, StoragePlan
from trainstack.spec.base import Model, snake_case, value_of
from trainstack.spec.parsing import parse
from trainstack.spec.queue import QueueSpec
from trainstack.spec.storage import StorageSpec
from trainstack.spec.values import Name
from trainstack.targets import TARGETS, load


class Target(Model):
    """A target's settings. Its checks may look at the scheduler, but change nothing."""

    chains: ClassVar[bool] = False
    """Whether the scheduler can hold a run back until others have completed."""

    kind: str
    owner: Name | None = Field(None, description="Keeps apart people who use the same project and stack names.")
    root: Name | None = Field(None, description="The folder under which new runs get their output folders.")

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
