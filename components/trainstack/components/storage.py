"""The Storage component."""

from typing import Unpack

import pulumi

from trainstack import targets
from trainstack.common.names import PLACEHOLDER
from trainstack.components.arguments import StorageArgs
from trainstack.components.component import Component, TargetInput, given_keys, plan_twice
from trainstack.components.deployment import Deployment
from trainstack.planning.plan import StoragePlan
from trainstack.spec.storage import StorageSpec


class Storage(Component[StoragePlan]):
    """Files that runs can mount. It takes the keys of `storage` in a stack file."""

    name: pulumi.Output[str]
    """On Kubernetes, the name of its claim, which another stack can give as `existing`."""
    mount: pulumi.Output[str]
    """Where a run that mounts it finds the files."""

    def __init__(
        self,
        name: str,
        spec: StorageSpec | None = None,
        *,
        target: TargetInput = None,
        opts: pulumi.ResourceOptions | None = None,
        **keys: Unpack[StorageArgs],
    ) -> None:
        self.key, self.deployment = name, Deployment.current()
        self.deployment.claim_name("storage", name)
        self.target = self.deployment.target(target)
        self.planned = plan_twice(
            StorageSpec,
            given_keys(spec, keys),
            dict.fromkeys(("path", "server", "existing", "id", "bucket"), PLACEHOLDER) | {"sub_path": None},
            ("storage", name),
            lambda spec, check: self.deployment.planner.storage(name, spec, self.target, check),
        )
        self._register("storage", opts)
        declare = getattr(targets.load(self.target.kind, "resources"), "storage", None)
        self.parts = declare(self) if declare else []
        self.mount = pulumi.Output.all(self.planned.final).apply(lambda known: known[0].mount)
        made = [part.urn for part in self.parts]
        self.name = pulumi.Output.all(self.planned.final, *made).apply(lambda known: known[0].name)
        if self.parts:
            self.deployment.export("storage", name, {"name": self.name, "mount": self.mount})
        self.register_outputs({"name": self.name, "mount": self.mount})
