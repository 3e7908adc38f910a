"""The TrainingRun component."""

from collections.abc import Mapping
from typing import Any, Unpack

import pulumi

from trainstack import targets
from trainstack.demand.model import Demand
from trainstack.errors import Problem, suggest
from trainstack.planning.names import PLACEHOLDER
from trainstack.planning.plan import RunPlan
from trainstack.planning.sizing import llama_run
from trainstack.resources import late
from trainstack.resources.arguments import RunArgs
from trainstack.resources.component import Component, TargetInput, given_keys, reported, valid
from trainstack.resources.deployment import Deployment
from trainstack.resources.late import Planned
from trainstack.resources.plugin import Watcher
from trainstack.resources.reporting import report
from trainstack.resources.secrets import passphrase_problems, secret_inputs, without_late_values
from trainstack.spec.run import RunSpec

_BLANKS = dict.fromkeys(("args", "params", "env", "setup", "packages", "trainer", "output", "python")) | {
    "command": [PLACEHOLDER],
    "workdir": PLACEHOLDER,
    "image": PLACEHOLDER,
}


class TrainingRun(Component[RunPlan]):
    """A training run. It takes the keys of `runs` in a stack file, alone or on top of a `RunSpec`."""

    id: pulumi.Output[str]
    """The run's name on the scheduler, with its fingerprint."""
    output: pulumi.Output[str]
    """The folder of its checkpoints, logs and metrics."""
    gpus: pulumi.Output[int]
    state: pulumi.Output[str]
    """As last seen by `up` or `refresh`. With `wait: completed`, this and the two below are known when the run ends."""
    metrics: pulumi.Output[dict[str, Any]]
    checkpoint: pulumi.Output[str | None]

    def __init__(
        self,
        name: str,
        spec: RunSpec | None = None,
        *,
        target: TargetInput = None,
        opts: pulumi.ResourceOptions | None = None,
        **keys: Unpack[RunArgs],
    ) -> None:
        self.key, self.deployment = name, Deployment.current()
        self.deployment.claim_name("runs", name)
        given = given_keys(spec, keys)
        early, known = late.split(_by_name(given), _BLANKS, ("runs", name))
        spec = valid(RunSpec, early, ("runs", name))
        self._resolve_references(spec, target)
        self.planned = self._plan(spec, known)
        if spec.secrets or self.target.has_secrets():
            report(passphrase_problems(("runs", name, "secrets")))
        self.secrets = secret_inputs(given.get("secrets"), spec.secrets)

        protection = pulumi.ResourceOptions(protect=True) if spec.protect else None
        self._register("runs", pulumi.ResourceOptions.merge(opts, protection))
        if spec.nanotron and (sizes := llama_run(self.planned.early.spec, self.planned.early.shipment)):
            pulumi.log.info(sizes.summary(), self)
        job, last = targets.load(self.target.kind, "resources").job(self)
        if self.planned.late is None:
            self.deployment.expect_submission(self, last)
        self._expose(job, job if spec.wait == "submitted" else self._wait(job, last))

    @property
    def prerequisites(self) -> list[pulumi.Resource]:
        """The resources of the run's queue and mounts."""
        return [part for used in (self.queue, *self.mounts) if used for part in used.parts]

    def _resolve_references(self, spec: RunSpec, target: TargetInput) -> None:
        self.queue = self._find("queue", "queues", spec.queue) if spec.queue else None
        self.mounts = [self._find("mounts", "storage", name) for name in dict.fromkeys(spec.mounts)]
        used = [each for each in (self.queue, *self.mounts) if each]
        self.target = used[0].target if used and target is None else self.deployment.target(target)
        for each in used:
            if each.target.site() != self.target.site():
                report([Problem(("runs", self.key), f"`{each.key}` is on another target. Give both the same one.")])

    def _find(self, key: str, section: str, name: str) -> Component[Any]:
        declared: dict[str, Component[Any]] = self.deployment.components[section]
        if name not in declared:
            message = f"nothing of that name is declared before this run. {suggest(name, declared, 'names')}"
            report([Problem(("runs", self.key, key), message, name)])
        return declared[name]

    def _plan(self, spec: RunSpec, known: pulumi.Output[dict[str, Any]] | None) -> Planned[RunPlan]:
        def plan(spec: RunSpec, used: list[Any], check: bool) -> RunPlan:
            return reported(self.deployment.planner.run(self.key, spec, self.target, used[0], used[1:], check))

        def plan_again(values: list[Any]) -> RunPlan:
            return plan(spec if known is None else valid(RunSpec, values[0], ("runs", self.key)), values[1:], True)

        used = [each and each.planned for each in (self.queue, *self.mounts)]
        settled = known is None and all(each.late is None for each in used if each)
        first = plan(spec, [each and each.early for each in used], settled)
        if settled:
            return Planned(first)
        return Planned(first, pulumi.Output.all(known, *(each and each.final for each in used)).apply(plan_again))

    def enter_in_ledger(self, demand: Demand) -> None:
        """Called as the run's own resource is declared, with what that will ask for."""
        plan = self.planned.early
        self.deployment.ledger.entries["runs"][plan.name] = {
            "run": self.key,
            "site": self.site_key,
            "queue": plan.spec.queue,
            "demand": demand.dump(),
            "kept": self.kept,
            "frozen": plan.spec.frozen,
            "suspended": plan.spec.suspend,
        }

    def _wait(self, job: Watcher, last: pulumi.Resource) -> Watcher:
        handle = pulumi.Output.all(job.handle, last.urn).apply(lambda known: known[0])
        inputs = {"job": handle.apply(self.deployment.after_submissions), "until": self.planned.early.spec.wait}
        options = pulumi.ResourceOptions(parent=self, protect=False)
        return Watcher("index:Wait", self.key, inputs, options)

    def _expose(self, job: Watcher, reporter: Watcher) -> None:
        self.id, self.output = job.handle["id"], job.handle["output"]
        self.gpus = job.handle.apply(lambda handle: int(handle["gpus"]))
        self.state, self.metrics = reporter.status["state"], reporter.status["metrics"]
        self.checkpoint = reporter.status.apply(lambda status: status["checkpoint"] or None)
        outputs = {key: getattr(self, key) for key in ("id", "state", "output", "gpus", "metrics", "checkpoint")}
        self.deployment.export("runs", self.key, outputs)
        self.register_outputs({})


def _by_name(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as a stack file would have them."""

    def name(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [name(item) for item in value]
        return value.key if isinstance(value, Component) else value

    changes = {"queue": name, "mounts": name, "secrets": without_late_values}
    return {key: changes[key](value) if key in changes else value for key, value in given.items()}
