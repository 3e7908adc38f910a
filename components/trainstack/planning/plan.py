"""Specs with everything settled that a renderer needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainstack.archives.run_files import RunFiles
from trainstack.common.names import digest, job_id
from trainstack.common.units import format_size
from trainstack.spec.queue import QueueSpec
from trainstack.spec.roles import DERIVED, SCHEDULING, keys_with
from trainstack.spec.run import RunSpec
from trainstack.spec.storage import StorageSpec


@dataclass(frozen=True)
class QueuePlan:
    key: str
    name: str
    """On the scheduler."""
    stack_id: str
    spec: QueueSpec
    parent: "QueuePlan | None" = None
    has_children: bool = False


@dataclass(frozen=True)
class StoragePlan:
    key: str
    name: str
    stack_id: str
    spec: StorageSpec
    mount: str
    """Where the workers find the files."""


@dataclass(frozen=True)
class Upstream:
    """A run that another comes after."""

    key: str
    fingerprint: str
    output: str
    output_as_written: str | None
    suspended: bool

    @classmethod
    def of(cls, run: "RunPlan") -> "Upstream":
        return cls(run.key, run.fingerprint, run.output, run.spec.output, run.spec.suspend)


After = Mapping[str, tuple[Upstream, ...]]
"""By the names in `after`: one run, or the points of a sweep."""


def versions(after: After) -> dict[str, str]:
    """What a run's fingerprint has of those before it."""
    told = {
        name: sorted([run.key, run.fingerprint, run.output_as_written] for run in runs) for name, runs in after.items()
    }
    return {name: digest(runs)[:16] for name, runs in told.items()}


@dataclass(frozen=True)
class RunPlan:
    key: str
    name: str
    """On the scheduler. It stays the same when the run is changed."""
    stack_id: str
    spec: RunSpec
    run_files: RunFiles
    fingerprint: str
    queue: QueuePlan | None
    mounts: tuple[StoragePlan, ...]
    output: str
    workdir: str | None
    paths: Mapping[str, str]
    """The node's view of `python` and the trainer's paths, where that differs from what was written."""
    after: After = field(default_factory=dict)

    @property
    def storage(self) -> dict[str, StorageSpec]:
        return {mount.key: mount.spec for mount in self.mounts}

    @property
    def id(self) -> str:
        return job_id(self.name, self.fingerprint)

    @property
    def in_own_queue(self) -> bool:
        """Whether the stack makes the run's queue, which may then not be there yet."""
        return self.queue is not None and not self.queue.spec.existing

    @property
    def limit_seconds(self) -> int | None:
        return int(self.spec.time_limit.total_seconds()) if self.spec.time_limit else None

    @property
    def snapshot_name(self) -> str:
        """Empty without code. Two folders with the same files have an archive each, so that either can be deleted."""
        code = self.run_files.code
        return f"{self.stack_id}-{digest(code.label)[:8]}-{code.digest[:32]}.tar.gz" if code else ""

    @property
    def gpu_type(self) -> str | None:
        if not self.spec.gpu_count:
            return None
        types = list(self.queue.spec.gpus_by_type) if self.queue else []
        return self.spec.gpu_type or (types[0] if len(types) == 1 else None)

    @property
    def priority(self) -> int | str | None:
        """A number, unless it is a name that the run's queue does not define."""
        named = self.queue.spec.priorities if self.queue else {}
        return (
            named.get(self.spec.priority, self.spec.priority)
            if isinstance(self.spec.priority, str)
            else self.spec.priority
        )

    def scheduling(self) -> dict[str, Any]:
        """How the run is scheduled, in the user's terms. None of it is in the fingerprint."""
        spec = self.spec
        terms = spec.model_dump(mode="json", include=set(keys_with(RunSpec, SCHEDULING, unless=DERIVED)))
        terms |= {
            "priority": self.priority,
            "queue": self.queue and self.queue.name,
            "gpus_per_node": spec.node_gpus,
            "gpu_type": self.gpu_type,
            "memory_per_node": spec.memory_per_node and format_size(spec.memory_per_node),
            "mounts": {
                each.key: each.spec.model_dump(exclude_defaults=True, exclude={"size", "volcengine"})
                for each in self.mounts
            }
            or None,
        }
        return {key: value for key, value in terms.items() if value is not None}
