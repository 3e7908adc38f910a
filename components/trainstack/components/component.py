"""What the components have in common."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import pulumi

from trainstack.common.errors import Location, Problem
from trainstack.common.names import resource_name
from trainstack.components import late
from trainstack.components.deployment import Deployment
from trainstack.components.late import Planned
from trainstack.components.reporting import report
from trainstack.planning.target import Target
from trainstack.spec.base import Model
from trainstack.spec.parsing import parse

if TYPE_CHECKING:
    from trainstack.components.arguments import TargetArgs

M = TypeVar("M", bound=Model)
P = TypeVar("P")
R = TypeVar("R")
TargetInput: TypeAlias = "Target | TargetArgs | str | None"


class Part(Generic[P]):
    """`target`, `planned`, `deployment` and `options` are what a target's resources are declared from."""

    key: str
    target: Target
    planned: Planned[P]
    deployment: Deployment
    owner: "Component[Any]"
    """The parent of its resources."""

    def _join(self, section: str, owner: "Component[Any]") -> None:
        self.owner = owner
        self.protected = bool(getattr(owner, "_protect", False))  # Its own option, or a parent's.
        self.kept = owner.retained or self.protected
        self.site_key = self.deployment.record_site(self.target)
        self.deployment.components[section][self.key] = self

    def options(self, *after: pulumi.Resource, **more: Any) -> pulumi.ResourceOptions:
        """Options for a child, which comes after the ledger."""
        depends_on = [self.deployment.ledger.resource, *after]
        chosen: dict[str, Any] = {"retain_on_delete": self.owner.retained or None, **more}
        return pulumi.ResourceOptions(parent=self.owner, depends_on=depends_on, **chosen)

    def once_per_site(self, kind: str, name: str, declare: Callable[[str], R]) -> R:
        """A resource that components share. `declare` gets its name, which on a further site says so."""
        first = self.deployment.shared((kind, name), lambda: self.site_key)
        unique = name if first == self.site_key else f"{name} ({self.site_key})"
        return self.deployment.shared((kind, name, self.site_key), lambda: declare(unique))


class Component(Part[P], pulumi.ComponentResource):
    parts: list[pulumi.Resource]
    """The resources that must be there before a run that uses this one is submitted."""

    def _register(self, section: str, opts: pulumi.ResourceOptions | None) -> None:
        """Called once the arguments are known to be good."""
        token = {"runs": "TrainingRun", "sweeps": "Sweep", "queues": "Queue", "storage": "Storage"}[section]
        pulumi.ComponentResource.__init__(self, f"trainstack:index:{token}", resource_name(self.key), None, opts)
        self.retained = bool(opts and opts.retain_on_delete)
        self._join(section, self)


def given_keys(spec: Model | None, keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: getattr(spec, key) for key in (spec.model_fields_set if spec else ())} | dict(keys)


def valid(model: type[M], keys: Mapping[str, Any] | M, path: Location) -> M:
    spec, problems = parse(model, keys, path)
    report(problems)
    assert spec is not None
    return spec


def reported(outcome: tuple[P, list[Problem]]) -> P:
    report(outcome[1])
    return outcome[0]


def plan_twice(
    model: type[M],
    keys: Mapping[str, Any],
    blanks: Mapping[str, Any],
    path: Location,
    plan: Callable[[M, bool], tuple[P, list[Problem]]],
) -> Planned[P]:
    """Plans now, and again when the Outputs among `keys` are known. The target checks only the last plan."""
    early, known = late.split(keys, blanks, path)
    first = reported(plan(valid(model, early, path), known is None))
    if known is None:
        return Planned(first)
    return Planned(first, known.apply(lambda values: reported(plan(valid(model, values, path), True))))
