"""The Queue component."""

from typing import Unpack

import pulumi

from trainstack import targets
from trainstack.common.names import PLACEHOLDER
from trainstack.components.arguments import QueueArgs
from trainstack.components.component import Component, TargetInput, given_keys, plan_twice
from trainstack.components.deployment import Deployment
from trainstack.planning.plan import QueuePlan
from trainstack.spec.queue import QueueSpec


class Queue(Component[QueuePlan]):
    """A share of a target's capacity. It takes the keys of `queues` in a stack file."""

    name: pulumi.Output[str]
    """The scheduler's name for the queue, which another stack can give as `existing`."""

    def __init__(
        self,
        name: str,
        spec: QueueSpec | None = None,
        *,
        target: TargetInput = None,
        opts: pulumi.ResourceOptions | None = None,
        **keys: Unpack[QueueArgs],
    ) -> None:
        self.key, self.deployment = name, Deployment.current()
        self.deployment.claim_name("queues", name)
        self.target = self.deployment.target(target)
        self.planned = plan_twice(
            QueueSpec,
            given_keys(spec, keys),
            {"existing": PLACEHOLDER},
            ("queues", name),
            lambda spec, check: self.deployment.planner.queue(name, spec, self.target, check),
        )
        self._register("queues", opts)
        plan = self.planned.early
        if not plan.spec.existing:
            entry = {"queue": name, "site": self.site_key, "capacity": self.target.capacity(plan).dump()}
            self.deployment.ledger.entries["queues"][self.deployment.planner.scope.name(self.target.owner, name)] = (
                entry | {"name": plan.name, "kept": self.kept}
            )
        self.parts = targets.load(self.target.kind, "resources").queue(self)
        created = [part.urn for part in self.parts]
        self.name = pulumi.Output.all(self.planned.final, *created).apply(lambda known: known[0].name)
        self.deployment.export("queues", name, {"name": self.name})
        self.register_outputs({"name": self.name})
