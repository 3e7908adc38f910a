"""Plans a whole stack, and gathers every problem on the way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from trainstack.common.errors import Problem, suggest
from trainstack.common.limits import MAX_RUNS
from trainstack.planning.plan import QueuePlan, RunPlan, StoragePlan, Upstream
from trainstack.planning.planner import Planner
from trainstack.planning.stack_file import SECTIONS
from trainstack.planning.target import Target
from trainstack.spec.defaults import is_written, with_defaults
from trainstack.spec.parsing import parse
from trainstack.spec.queue import QueueSpec
from trainstack.spec.run import RunSpec
from trainstack.spec.storage import StorageSpec
from trainstack.spec.sweep import Point, expand, filled, run_count, sweep_of

Sections = Mapping[str, Mapping[str, Any]]
ParseTarget = Callable[[Any], tuple[Target | None, list[Problem]]]
"""Reads the `target` section. The targets depend on planning, so their registry is passed in."""
_MOST_ALIKE = 10
DECLARES_NOTHING = Problem((), "It declares nothing. Add `runs`, `queues` or `storage` under `config`, or `runs: {}`.")


@dataclass
class StackPlan:
    """A stack file's plans. They are complete only if none of the problems is an error."""

    target: Target | None
    problems: list[Problem]
    queues: dict[str, QueuePlan] = field(default_factory=dict)
    storage: dict[str, StoragePlan] = field(default_factory=dict)
    runs: dict[str, RunPlan] = field(default_factory=dict)
    """With the points of sweeps."""
    sweeps: dict[str, dict[str, Point]] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    """The keys of `runs`, each behind those that it comes after."""
    incomplete: set[str] = field(default_factory=set)
    """Of a program: the runs that are planned with a stand-in for a value that only `up` would know."""


def plan_stack(config: Mapping[str, Any], planner: Planner, parse_target: ParseTarget) -> StackPlan:
    stack = StackPlan(*parse_target(config.get("target")))
    sections = _sections(config, stack.problems)
    _plan_queues(sections["queues"], stack, planner)
    for key, written in sections["storage"].items():
        storage, problems = parse(StorageSpec, written, ("storage", key))
        if storage and stack.target and not problems:
            stack.storage[key], problems = planner.storage(key, storage, stack.target)
        stack.problems += problems
    _plan_runs(sections, stack, planner)
    return stack


def _sections(config: Mapping[str, Any], problems: list[Problem]) -> dict[str, Mapping[str, Any]]:
    for key in config:
        if key not in SECTIONS and not key.startswith(("x-", ".")):  # Where Compose and GitLab keep anchors.
            problems.append(Problem((key,), f"unknown key. {suggest(key, SECTIONS, 'keys')}"))
    if all(config.get(name) in (None, "") for name in ("runs", "queues", "storage")):
        problems.append(DECLARES_NOTHING)
    sections: dict[str, Mapping[str, Any]] = {}
    for name in SECTIONS[1:]:
        sections[name] = config.get(name) or {}
        if not isinstance(sections[name], Mapping):
            problems.append(Problem((name,), "expected names with their keys, as in {name: {...}}, without dashes."))
            sections[name] = {}
        elif "" in sections[name]:
            problems.append(Problem((name,), "a name is empty. Give it some text."))
    return sections


def _plan_queues(written: Mapping[str, Any], stack: StackPlan, planner: Planner) -> None:
    """Parents come before their children."""
    parsed = {key: parse(QueueSpec, keys, ("queues", key)) for key, keys in written.items()}
    stack.problems += [problem for _, problems in parsed.values() for problem in problems]
    if stack.target is None:
        return
    specs = {key: spec for key, (spec, problems) in parsed.items() if spec and not problems}
    parents = {key: {stack.target.parent_of(spec) or ""} & specs.keys() for key, spec in specs.items()}
    try:
        for key in TopologicalSorter(parents).static_order():
            stack.queues[key], problems = planner.queue(key, specs[key], stack.target)
            stack.problems += problems
    except CycleError as cycle:
        stack.problems.append(Problem(("queues",), f"these are each other's parents: {' -> '.join(cycle.args[1])}."))


def _plan_runs(sections: Sections, stack: StackPlan, planner: Planner) -> None:
    merged = {
        name: with_defaults(written or {}, sections["defaults"]) if isinstance(written or {}, Mapping) else written
        for name, written in sections["runs"].items()
    }
    if (total := sum(map(run_count, merged.values()))) > MAX_RUNS:
        stack.problems.append(Problem(("runs",), f"these {total:,} runs are more than {MAX_RUNS:,}. Split the stack."))
        return
    found: dict[str, list[Problem]] = {name: [] for name in merged}
    owners = {name: name for name in merged}
    for name, keys in merged.items():
        if isinstance(keys, Mapping) and sweep_of(keys) is not None:
            stack.sweeps[name], problems = expand(name, keys)
            taken = sorted(stack.sweeps[name].keys() & owners.keys())
            problems += [Problem(("sweep",), f"`{key}` is the name of another run. Rename that.") for key in taken]
            found[name] += [problem.under("runs", name) for problem in problems]
            owners |= dict.fromkeys(stack.sweeps[name], name)
    specs = {name: _parse_runs(name, keys, stack, found[name]) for name, keys in merged.items()}
    stack.order = _order(specs, owners, stack.problems)
    for name in stack.order:
        for key, spec in specs[name].items():
            problems = _plan_run(key, spec, sections, owners, stack, planner)
            found[name] += [replace(problem, path=("runs", name, *problem.path[2:])) for problem in problems]
    for name, problems in found.items():
        written = sections["runs"][name] or {}
        stack.problems += [_blame(problem, written, sections["defaults"]) for problem in _few(problems)]


def _parse_runs(name: str, keys: Any, stack: StackPlan, problems: list[Problem]) -> dict[str, RunSpec]:
    specs: dict[str, RunSpec] = {}
    for key, point in stack.sweeps.get(name, {name: {}}).items():
        spec, found = parse(RunSpec, filled(keys, point) if point else keys, ("runs", name))
        problems += found
        specs |= {key: spec} if spec else {}
    return specs


def _order(specs: Mapping[str, Mapping[str, RunSpec]], owners: Mapping[str, str], problems: list[Problem]) -> list[str]:
    before = {
        name: sorted({owners[other] for spec in runs.values() for other in spec.after if other in owners})
        for name, runs in specs.items()
    }
    try:
        return list(TopologicalSorter(before).static_order())
    except CycleError as cycle:
        circle = " -> ".join(reversed(cycle.args[1]))
        problems.append(Problem(("runs",), f"each of these comes after the next: {circle}. Remove one `after`."))
        return list(specs)


def _plan_run(
    key: str, spec: RunSpec, sections: Sections, owners: Mapping[str, str], stack: StackPlan, planner: Planner
) -> list[Problem]:
    problems = []
    references = [("queue", "queues", spec.queue)] if spec.queue else []
    references += [("mounts", "storage", name) for name in spec.mounts]
    for place, section, name in references + [("after", "runs", name) for name in spec.after]:
        if name not in (known := owners if section == "runs" else sections[section]):
            hint = suggest(name, known, f"keys of `{section}`") if known else f"Declare it there, or remove `{place}`."
            problems.append(Problem(("runs", key, place), f"`{section}` has no such key. {hint}", name))
    if stack.target:
        mounts = [stack.storage[name] for name in dict.fromkeys(spec.mounts) if name in stack.storage]
        after = {
            name: runs
            for name in spec.after
            if (runs := tuple(Upstream.of(stack.runs[k]) for k in stack.sweeps.get(name, [name]) if k in stack.runs))
        }
        queue = stack.queues.get(spec.queue or "")
        stack.runs[key], found = planner.run(key, spec, stack.target, queue, mounts, after=after)
        problems += found
    return problems


def _few(problems: list[Problem]) -> list[Problem]:
    """The first few of each problem, since the points of a sweep may all have the same one with values of their own."""
    alike: dict[object, dict[str, Problem]] = {}
    for problem in problems:
        alike.setdefault((problem.path, problem.warning), {}).setdefault(str(problem), problem)
    return [problem for group in alike.values() for problem in list(group.values())[:_MOST_ALIKE]]


def _blame(problem: Problem, run: Any, defaults: Mapping[str, Any]) -> Problem:
    """Points at `defaults` if that is where the value was written."""
    inner = problem.path[2:]
    if not is_written(inner, run) and is_written(inner, defaults):
        return replace(problem, path=("defaults", *inner))
    return problem
