"""Declares runs between what they wait for and what waits for them. The runs of a sweep share both."""

from collections.abc import Sequence
from typing import Any

import pulumi

from trainstack.planning.names import digest
from trainstack.resources.declared import DeclaredRun
from trainstack.resources.plugin import Waiter


def declare_runs(name: str, runs: Sequence[DeclaredRun]) -> None:
    held: dict[tuple[str, ...], list[DeclaredRun]] = {}
    for run in runs:
        if run.upstream and not (run.chained or run.planned.early.spec.suspend):
            held.setdefault(run.planned.early.spec.after, []).append(run)
    for after, group in held.items():
        gate = _gate(name if len(held) == 1 else f"{name} {digest(after)[:8]}", group)
        for run in group:
            run.gate = gate
    for run in runs:
        run.declare()
    for gated, submissions in runs[0].deployment.submissions.items():
        submissions.expect(runs[0].owner, [run.last for run in runs if run.gated == gated and not run.awaits_values])
    if waited := [run for run in runs if run.planned.early.spec.wait != "submitted"]:
        waiter = _waiter(name, waited)
        for run in waited:
            run.waiter = waiter


def _gate(name: str, runs: Sequence[DeclaredRun]) -> Waiter:
    first = runs[0]
    # Their earlier versions are stopped now, or they would hold GPUs for as long as the wait lasts.
    versions = [
        {"site": run.target.site(), "name": run.planned.early.name, "fingerprint": run.planned.late.fingerprint}
        for run in runs
        if run.planned.late is not None and not (run.planned.early.spec.frozen or run.kept)
    ]
    inputs = {
        "jobs": first.upstream_handles.apply(first.deployment.submissions[False].then),
        "run": first.key if len(runs) == 1 else name,
        "versions": versions,
        "ledger": first.deployment.ledger.resource.mark,
    }
    return Waiter("index:Gate", name, inputs, pulumi.ResourceOptions(parent=first.owner, protect=False))


def _waiter(name: str, runs: Sequence[DeclaredRun]) -> Waiter:
    async def after_all(handles: list[Any]) -> list[Any]:
        for submissions in runs[0].deployment.submissions.values():
            await submissions.then(None)
        return handles

    jobs: pulumi.Output[list[Any]] = pulumi.Output.all(*(run.submitted for run in runs)).apply(after_all)
    inputs = {"jobs": jobs, "until": [run.planned.early.spec.wait for run in runs]}
    return Waiter("index:Wait", name, inputs, pulumi.ResourceOptions(parent=runs[0].owner, protect=False))
