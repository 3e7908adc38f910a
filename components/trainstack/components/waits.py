"""Declares runs between what they wait for and what waits for them. The runs of a sweep share both."""

from collections.abc import Sequence
from typing import Any

import pulumi

from trainstack.common.names import digest
from trainstack.components.declared import DeclaredRun
from trainstack.components.plugin import PluginResource, Waiter
from trainstack.components.slots import Handles
from trainstack.components.tuning import LARGE, tune_for_many_runs

# Each dependency is stored with its job, so a sweep after a sweep can have too many for the scheduler to be given.
_MOST_DEPENDENCIES = 10_000


def declare_runs(name: str, runs: Sequence[DeclaredRun]) -> None:
    if len(runs[0].deployment.components["runs"]) >= LARGE:
        tune_for_many_runs()
    few = sum(len(run.upstream) for run in runs) <= _MOST_DEPENDENCIES
    held: dict[tuple[str, ...], list[DeclaredRun]] = {}
    for run in runs:
        run.chained = few and run.target.chains and all(other.site_key == run.site_key for other in run.upstream)
        if run.upstream and not (run.chained or run.planned.early.spec.suspend):
            held.setdefault(run.planned.early.spec.after, []).append(run)
    for after, group in held.items():
        gate = _gate(name if len(held) == 1 else f"{name} {digest(after)[:8]}", group)
        for run in group:
            run.gate = gate
    for run in runs:
        run.declare()
    for gated, submissions in runs[0].deployment.slots.submissions.items():
        submissions.expect(runs[0].owner, [run.last for run in runs if run.gated == gated and not run.awaits_values])
    if waited := [run for run in runs if run.planned.early.spec.wait != "submitted"]:
        waiter = _waiter(name, waited)
        for run in waited:
            run.waiter = waiter


def _gate(name: str, runs: Sequence[DeclaredRun]) -> Waiter:
    first, slots = runs[0], runs[0].deployment.slots
    before = slots.before_gate(has_slot=slots.take())
    jobs: pulumi.Output[Handles] = pulumi.Output.all(first.upstream_handles, _hold(name, runs).urn).apply(
        lambda known: before(known[0])
    )
    inputs = {"jobs": jobs, "run": first.key if len(runs) == 1 else name}
    return Waiter("index:Gate", name, inputs, pulumi.ResourceOptions(parent=first.owner, protect=False))


def _hold(name: str, runs: Sequence[DeclaredRun]) -> PluginResource:
    first, stoppable = runs[0], [run for run in runs if _follows_changes(run)]
    ledger = first.deployment.ledger.resource
    inputs = {
        "jobs": first.upstream_handles,
        "versions": [
            _place(run) | {"fingerprint": late.fingerprint} for run in stoppable if (late := run.planned.late)
        ],
        "later": ledger.urn.apply(lambda _: list(map(_place, _later(stoppable)))),  # Known at the program's end.
        "ledger": ledger.mark,
    }
    return PluginResource("index:Hold", name, inputs, pulumi.ResourceOptions(parent=first.owner, protect=False))


def _follows_changes(run: DeclaredRun) -> bool:
    return not (run.planned.early.spec.frozen or run.kept)


def _place(run: DeclaredRun) -> dict[str, Any]:
    return {"site": run.target.site(), "name": run.planned.early.name}


def _later(runs: Sequence[DeclaredRun]) -> list[DeclaredRun]:
    """All that become new runs when these do."""
    found: dict[str, DeclaredRun] = {}
    pending = list(runs)
    while pending:
        for run in pending.pop().downstream:
            if run.key not in found and _follows_changes(run):
                found[run.key] = run
                pending.append(run)
    return list(found.values())


def _waiter(name: str, runs: Sequence[DeclaredRun]) -> Waiter:
    slots = runs[0].deployment.slots
    jobs: pulumi.Output[Handles] = pulumi.Output.all(*(run.submitted for run in runs)).apply(
        slots.before_wait(has_slot=slots.take())
    )
    inputs = {"jobs": jobs, "until": [run.planned.early.spec.wait for run in runs]}
    return Waiter("index:Wait", name, inputs, pulumi.ResourceOptions(parent=runs[0].owner, protect=False))
