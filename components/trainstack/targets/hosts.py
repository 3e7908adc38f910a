"""What targets have in common whose runs start on a machine as it is, where we can mount nothing."""

import posixpath
from collections.abc import Iterator, Sequence

from trainstack.demand.model import ANY_TYPE, Capacity
from trainstack.errors import Problem
from trainstack.files import absolute, home
from trainstack.planning.names import Scope
from trainstack.planning.plan import QueuePlan, StoragePlan
from trainstack.spec.storage import StorageSpec
from trainstack.targets.base import Target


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
