"""The settings that every target on Kubernetes has."""

from typing import Annotated, Any, Literal

from pydantic import Field

from trainstack.archives.location import ArchiveTransport
from trainstack.common.names import PLACEHOLDER, PLACEHOLDER_NAME
from trainstack.planning.target import Target
from trainstack.spec.code_store import CodeStore
from trainstack.spec.roles import Late
from trainstack.spec.values import Name
from trainstack.targets.kubernetes.options import Key, Nodes, ObjectName
from trainstack_trainer.node.gpu_types import same_gpu_type


class Cluster(Target):
    namespace: Annotated[ObjectName, Late(PLACEHOLDER_NAME)] = Field(
        "default", description="It must exist. The context's own namespace is not used."
    )
    context: Annotated[Name | None, Late(PLACEHOLDER_NAME)] = Field(
        None, description="Of the kubeconfig. Default: its current one."
    )
    kubeconfig: Annotated[Name | None, Late(PLACEHOLDER)] = Field(
        None, description="Its path. Default: KUBECONFIG, else ~/.kube/config."
    )
    scheduler: Literal["kueue", "volcano"] = Field("kueue", description="kubeflow: what queues its TrainJobs.")
    gpu_resource: Key = Field("nvidia.com/gpu", description="The resource name of a GPU.")
    gpu_types: dict[Name, Nodes] = Field({}, description="For each `gpu_type`, the nodes that have it.")
    code_store: CodeStore | None = Field(None, description="A bucket for snapshots that do not fit a ConfigMap.")

    def site(self) -> dict[str, Any]:
        access = {"context": self.context or "", "kubeconfig": self.kubeconfig or ""}
        return {"kind": self.kind, "namespace": self.namespace, **access}

    def has_secrets(self) -> bool:
        return bool(self.code_store and self.code_store.secret_key)

    @property
    def transport(self) -> ArchiveTransport:
        return ArchiveTransport(self.code_store, 900 * 1024, self.namespace)  # A ConfigMap holds 1 MiB.

    def nodes_with(self, gpu_type: str | None) -> Nodes:
        exact = [nodes for name, nodes in self.gpu_types.items() if name.lower() == (gpu_type or "").lower()]
        alike = [nodes for name, nodes in self.gpu_types.items() if gpu_type and same_gpu_type(gpu_type, name)]
        return next(iter(exact + alike), None) or Nodes()

    def resource_of(self, gpu_type: str | None) -> str:
        return self.nodes_with(gpu_type).resource or self.gpu_resource
