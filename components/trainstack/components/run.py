"""The TrainingRun component."""

from typing import Unpack

import pulumi

from trainstack.components.arguments import RunArgs
from trainstack.components.component import Component, TargetInput
from trainstack.components.declared import DeclaredRun
from trainstack.components.waits import declare_runs
from trainstack.planning.plan import RunPlan
from trainstack.planning.sizing import llama_run
from trainstack.spec.run import RunSpec


class TrainingRun(DeclaredRun, Component[RunPlan]):
    """A training run. It takes the keys of `runs` in a stack file, alone or on top of a `RunSpec`."""

    def __init__(
        self,
        name: str,
        spec: RunSpec | None = None,
        *,
        target: TargetInput = None,
        opts: pulumi.ResourceOptions | None = None,
        **keys: Unpack[RunArgs],
    ) -> None:
        self._plan_run(name, spec, keys, target)
        plan = self.planned.early
        protection = pulumi.ResourceOptions(protect=True) if plan.spec.protect else None
        self._register("runs", pulumi.ResourceOptions.merge(opts, protection))
        vars(self).pop("id", None)  # Pulumi gives every component an `id` of None, which would hide ours.
        if plan.spec.nanotron and (sizes := llama_run(plan.spec, plan.run_files)):
            pulumi.log.info(sizes.summary(), self)
        declare_runs(name, [self])
        outputs = {key: getattr(self, key) for key in ("id", "state", "output", "gpus", "metrics", "checkpoint")}
        self.deployment.export("runs", name, outputs)
        self.register_outputs({})
