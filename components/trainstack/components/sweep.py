"""The Sweep component."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

import pulumi

from trainstack.components.component import Component, TargetInput, given_keys
from trainstack.components.declared import DeclaredRun
from trainstack.components.deployment import Deployment
from trainstack.components.reporting import report
from trainstack.components.waits import declare_runs
from trainstack.spec.run import RunSpec
from trainstack.spec.sweep import Point, expand, filled

if TYPE_CHECKING:
    from trainstack.components.arguments import SweepArgs


class Sweep(Component[None]):
    """A run for each point of `sweep`. It takes the keys of a run, in which `${{ name }}` is a point's value."""

    runs: dict[str, DeclaredRun]
    """By their names. Each has the outputs of a TrainingRun, and can be named in `after`."""

    def __init__(
        self,
        name: str,
        spec: RunSpec | None = None,
        *,
        target: TargetInput = None,
        opts: pulumi.ResourceOptions | None = None,
        **keys: "Unpack[SweepArgs]",
    ) -> None:
        given, deployment = given_keys(spec, keys), Deployment.current()
        points, problems = expand(name, given, len(deployment.components["runs"]))
        report([problem.under("runs", name) for problem in problems])
        if target is None and not (given.get("queue") or given.get("mounts")):
            target = deployment.target(None)
        self._declare(name, {key: (point, None, filled(given, point)) for key, point in points.items()}, target, opts)

    @classmethod
    def of_specs(cls, name: str, points: Mapping[str, tuple[Point, RunSpec]], target: TargetInput) -> "Sweep":
        """For points that have been expanded and checked already."""
        sweep = cls.__new__(cls)
        sweep._declare(name, {key: (point, spec, {}) for key, (point, spec) in points.items()}, target, None)
        return sweep

    def _declare(
        self,
        name: str,
        points: Mapping[str, tuple[Point, RunSpec | None, Mapping[str, Any]]],
        target: TargetInput,
        opts: pulumi.ResourceOptions | None,
    ) -> None:
        self.key, self.deployment = name, Deployment.current()
        self.deployment.claim_name("runs", name)
        self.runs = {key: DeclaredRun() for key in points}
        for key, (point, spec, keys) in points.items():
            self.runs[key]._plan_run(key, spec, keys, target)
            self.runs[key].origin = {"sweep": name, "point": json.dumps(point, sort_keys=True)}
        runs = list(self.runs.values())
        self.target = runs[0].target
        protection = (
            pulumi.ResourceOptions(protect=True) if any(run.planned.early.spec.protect for run in runs) else None
        )
        self._register("sweeps", pulumi.ResourceOptions.merge(opts, protection))
        for run in runs:
            run._join("runs", self)
        declare_runs(name, runs)
        for key, run in self.runs.items():
            self.deployment.export("runs", key, pulumi.Output.from_input(_summary(run)))
        self.register_outputs({})


async def _summary(run: DeclaredRun) -> Any:
    """What a TrainingRun exports. Six Outputs for each of a thousand points would take seconds."""
    handle = await run.job.handle.future()
    status = await (run.waiter.statuses if run.waiter else run.job.status).future()
    if not (handle and status):
        return pulumi.UNKNOWN
    status = status[handle["id"]] if run.waiter else status
    known = {"id": handle["id"], "output": handle["output"], "gpus": int(handle["gpus"])}
    return known | {"state": status["state"], "metrics": status["metrics"], "checkpoint": status["checkpoint"] or None}
