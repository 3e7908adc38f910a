"""What a queue, a storage and a run have in common while their resources are being declared."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import pulumi

from trainstack.common.errors import Problem
from trainstack.common.names import resource_name
from trainstack.components import sdk
from trainstack.components.deployment import Deployment
from trainstack.components.late import Staged
from trainstack.components.problems import report
from trainstack.components.target import DeclaredTarget
from trainstack.planning.target import Target
from trainstack.spec.base import Model

Plan = TypeVar("Plan")
R = TypeVar("R")


class Component(pulumi.ComponentResource):
    """The base of our components. Each registers itself only once its arguments are known to be good."""

    def __init__(self, type_name: str, section: str, name: str, opts: pulumi.ResourceOptions | None) -> None:
        super().__init__(f"trainstack:index:{type_name}", resource_name(name), None, opts)
        if opts and (opts.provider or opts.providers):
            fix = 'To use a cluster that the program makes, give its kubeconfig in `target`, as in {"kubeconfig": ...}.'
            report([Problem((section, name), f"the provider in its `opts` is not used. {fix}", warning=True)])


def given_keys(spec: Model | None, keys: Mapping[str, Any]) -> dict[str, Any]:
    """A component's keywords, on top of the keys that its spec was given."""
    return {key: getattr(spec, key) for key in (spec.model_fields_set if spec else ())} | dict(keys)


class Declaration(Generic[Plan]):
    """It is planned when it is made, and its resources are declared once it has been attached to its component."""

    component: Component
    is_protected: bool
    is_retained: bool
    custom_timeouts: pulumi.CustomTimeouts | None
    target_key: str
    """The key of its target in the ledger."""

    def __init__(self, key: str, deployment: Deployment, target: DeclaredTarget, plan: Staged[Plan]) -> None:
        self.key, self.deployment, self.target, self.plan = key, deployment, target, plan

    def attach(self, component: Component, opts: pulumi.ResourceOptions | None) -> None:
        self.component = component
        self.is_protected = sdk.is_protected(component)
        self.is_retained = bool(opts and opts.retain_on_delete)
        self.custom_timeouts = opts.custom_timeouts if opts else None
        self.target_key = self.deployment.ledger_key(self.target)

    @property
    def is_kept(self) -> bool:
        return self.is_protected or self.is_retained

    def render(self, renderer: Callable[[Any, Plan], R]) -> Staged[R]:
        """Calls the renderer with the target's settings and the plan, now and again when their Outputs are known."""
        settings: Staged[Target] = self.target.settings
        early = renderer(settings.early, self.plan.early)
        if self.plan.late is None:
            return Staged(early)
        return Staged(early, pulumi.Output.all(settings.final, self.plan.late).apply(lambda known: renderer(*known)))

    def options(self, *after: pulumi.Resource, **more: Any) -> pulumi.ResourceOptions:
        """The options of one of the component's own resources, which all come after the ledger."""
        depends_on = [self.deployment.ledger.resource, *after]
        chosen: dict[str, Any] = {"retain_on_delete": self.is_retained or None, **more}
        return pulumi.ResourceOptions(parent=self.component, depends_on=depends_on, **chosen)

    def once_per_target(self, kind: str, name: str, declare: Callable[[str], R]) -> R:
        """A resource that components share. `declare` gets its name, which on a further target says which that is."""
        first = self.deployment.shared((kind, name), lambda: self.target_key)
        unique = name if first == self.target_key else f"{name} ({self.target_key})"
        return self.deployment.shared((kind, name, self.target_key), lambda: declare(unique))
