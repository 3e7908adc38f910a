"""One run of a program: a TrainingRun, or a point of a Sweep, which is no resource of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pulumi

from trainstack import targets
from trainstack.common.errors import Problem, suggest
from trainstack.common.names import PLACEHOLDER
from trainstack.components import late
from trainstack.components.component import Part, TargetInput, given_keys, reported, valid
from trainstack.components.deployment import Deployment
from trainstack.components.late import Planned
from trainstack.components.plugin import Waiter, Watcher
from trainstack.components.reporting import report
from trainstack.components.secrets import passphrase_problems, secret_inputs, without_late_values
from trainstack.planning.plan import RunPlan, Upstream
from trainstack.planning.resource_request import ResourceRequest
from trainstack.spec.run import RunSpec

_BLANKS = dict.fromkeys(("args", "params", "env", "setup", "packages", "trainer", "output", "python")) | {
    "command": [PLACEHOLDER],
    "workdir": PLACEHOLDER,
    "image": PLACEHOLDER,
}


class DeclaredRun(Part[RunPlan]):
    job: Watcher
    """The resource that reports on the run."""
    last: pulumi.Resource
    """The one whose creation submits it."""
    gate: Waiter | None = None
    waiter: Waiter | None = None
    chained = False
    """Whether the scheduler itself holds the run back until those before it have completed."""
    origin: Mapping[str, Any] = {}
    """For a point: its `sweep`, and its values as `point`."""

    def _plan_run(self, name: str, spec: RunSpec | None, keys: Mapping[str, Any], target: TargetInput) -> None:
        self.key, self.deployment = name, Deployment.current()
        self.deployment.claim_name("runs", name)
        known = None
        if keys or spec is None:
            early, known = late.split(_by_name(given_keys(spec, keys)), _BLANKS, ("runs", name))
            spec = valid(RunSpec, early, ("runs", name))
        if spec.sweep:
            report([Problem(("runs", name, "sweep"), "a TrainingRun is one run. Declare this as a Sweep.")])
        self._resolve_references(spec, target)
        self.planned = self._plan(spec, known)
        self.downstream: list[DeclaredRun] = []
        for run in self.upstream:
            run.downstream.append(self)
        if spec.secrets or self.target.has_secrets():
            report(passphrase_problems(("runs", name, "secrets")))
        self.secrets = secret_inputs(keys.get("secrets"), spec.secrets)

    @cached_property
    def upstream(self) -> list["DeclaredRun"]:
        """The runs that must complete first."""
        return list({run.key: run for runs in self._after.values() for run in runs}.values())

    @property
    def prerequisites(self) -> list[pulumi.Resource]:
        """The resources of the run's queue and mounts, and what it is to come after."""
        parts = [part for used in (self.queue, *self.mounts) if used for part in used.parts]
        return [*parts, *([self.gate] if self.gate else [run.last for run in self.upstream])]

    def _resolve_references(self, spec: RunSpec, target: TargetInput) -> None:
        self.queue = self._find("queue", "queues", spec.queue) if spec.queue else None
        self.mounts = [self._find("mounts", "storage", name) for name in dict.fromkeys(spec.mounts)]
        sweeps = self.deployment.components["sweeps"]
        self._after: dict[str, list[DeclaredRun]] = {
            name: list(sweeps[name].runs.values()) if name in sweeps else [self._find("after", "runs", name)]
            for name in spec.after
        }
        used = [each for each in (self.queue, *self.mounts) if each]
        self.target = used[0].target if used and target is None else self.deployment.target(target)
        for each in used:
            if each.target is not self.target and each.target.site() != self.target.site():
                report([Problem(("runs", self.key), f"`{each.key}` is on another target. Give both the same one.")])

    def _find(self, key: str, section: str, name: str) -> Any:
        declared = self.deployment.components[section]
        if name not in declared:
            message = f"nothing of that name is declared before this run. {suggest(name, declared, 'names')}"
            report([Problem(("runs", self.key, key), message, name)])
        return declared[name]

    def _plan(self, spec: RunSpec, known: pulumi.Output[dict[str, Any]] | None) -> Planned[RunPlan]:
        def plan(spec: RunSpec, used: list[Any], handles: Sequence[Any], check: bool) -> RunPlan:
            # A frozen run, or one that has kept its folder, is not what its plan says.
            real = {each["run"]: {key: each[key] for key in ("fingerprint", "output")} for each in handles}
            after = {
                name: tuple(replace(Upstream.of(run.planned.early), **real.get(run.key, {})) for run in runs)
                for name, runs in self._after.items()
            }
            return reported(self.deployment.planner.run(self.key, spec, self.target, used[0], used[1:], check, after))

        def plan_again(values: list[Any]) -> RunPlan:
            final = spec if known is None else valid(RunSpec, values[0], ("runs", self.key))
            return plan(final, values[2:], values[1], True)

        used = [each and each.planned for each in (self.queue, *self.mounts)]
        settled = known is None and all(each.late is None for each in used if each)
        self.awaits_values: bool = not settled or any(run.awaits_values for run in self.upstream)
        first = plan(spec, [each and each.early for each in used], (), settled)
        if settled and not self.upstream:
            return Planned(first)
        values = pulumi.Output.all(known, self.upstream_handles, *(each and each.final for each in used))
        return Planned(first, values.apply(plan_again))

    @property
    def upstream_handles(self) -> pulumi.Output[list[Any]]:
        def gather() -> pulumi.Output[list[Any]]:
            return (
                pulumi.Output.all(*(run.submitted for run in self.upstream))
                if self.upstream
                else pulumi.Output.from_input([])
            )

        return self.deployment.shared(("handles", *self._after), gather)

    @cached_property
    def submitted(self) -> pulumi.Output[dict[str, Any]]:
        """The job's handle, once the scheduler has it."""
        if self.last is self.job:
            return self.job.handle
        return pulumi.Output.all(self.job.handle, self.last.urn).apply(lambda known: known[0])

    def declare(self) -> None:
        self.job, self.last = targets.load(self.target.kind, "resources").job(self)
        self.gated: bool = self.gate is not None or any(run.gated for run in self.upstream)

    def enter_in_ledger(self, resources: ResourceRequest) -> None:
        """Called as the run's own resource is declared, with what that will ask for."""
        plan = self.planned.early
        self.deployment.ledger.entries["runs"][plan.name] = {
            "run": self.key,
            "site": self.site_key,
            "queue": plan.spec.queue,
            "demand": resources.dump(),
            "kept": self.kept,
            "frozen": plan.spec.frozen,
            "suspended": plan.spec.suspend,
            **self.origin,
            **({"after": list(self._after), "nodes": plan.spec.node_count} if self.gate else {}),
        }

    @cached_property
    def _status(self) -> pulumi.Output[dict[str, Any]]:
        if self.waiter is None:
            return self.job.status
        return pulumi.Output.all(self.waiter.statuses, self.id).apply(lambda known: known[0][known[1]])

    @cached_property
    def id(self) -> pulumi.Output[str]:
        """The run's name on the scheduler, with its fingerprint."""
        return self.job.handle["id"]

    @cached_property
    def output(self) -> pulumi.Output[str]:
        """The folder of its checkpoints, logs and metrics."""
        return self.job.handle["output"]

    @cached_property
    def gpus(self) -> pulumi.Output[int]:
        return self.job.handle.apply(lambda handle: int(handle["gpus"]))

    @cached_property
    def state(self) -> pulumi.Output[str]:
        """As last seen by `up` or `refresh`. With `wait: completed`, this and the two below are known at the end."""
        return self._status["state"]

    @cached_property
    def metrics(self) -> pulumi.Output[dict[str, Any]]:
        return self._status["metrics"]

    @cached_property
    def checkpoint(self) -> pulumi.Output[str | None]:
        return self._status.apply(lambda status: status["checkpoint"] or None)


def _by_name(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as a stack file would have them."""

    def name(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [name(item) for item in value]
        return value.key if isinstance(value, Part) else value

    changes = {"queue": name, "mounts": name, "after": name, "secrets": without_late_values}
    return {key: changes[key](value) if key in changes else value for key, value in given.items()}
