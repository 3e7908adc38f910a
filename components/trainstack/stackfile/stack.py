"""Plans a whole stack, and gathers every problem on the way."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from trainstack.errors import Problem, suggest
from trainstack.planner import Planner
from trainstack.planning.plan import QueuePlan, RunPlan, StoragePlan
from trainstack.spec.defaults import is_written, with_defaults
from trainstack.spec.parsing import parse
from trainstack.spec.queue import QueueSpec
from trainstack.spec.run import RunSpec
from trainstack.spec.storage import StorageSpec
from trainstack.stackfile.document import SECTIONS
from trainstack.targets.base import Target, parse_target

MAX_RUNS = 10_000


@dataclass
class StackPlan:
    """Whole only if none of the problems is an error."""

    target: Target | None
    problems: list[Problem]
    queues: dict[str, QueuePlan] = field(default_factory=dict)
    storage: dict[str, StoragePlan] = field(default_factory=dict)
    runs: dict[str, RunPlan] = field(default_factory=dict)


def plan_stack(config: Mapping[str, Any], planner: Planner) -> StackPlan:
    stack = StackPlan(*parse_target(config.get("target")))
    sections = _sections(config, stack.problems)
    _plan_queues(sections["queues"], stack, planner)
    for key, written in sections["storage"].items():
        storage, problems = parse(StorageSpec, written, ("storage", key))
        if storage and stack.target and not problems:
            stack.storage[key], problems = planner.storage(key, storage, stack.target)
        stack.problems += problems
    for key, written in sections["runs"].items():
        problems = _plan_run(key, written or {}, sections, stack, planner)
        stack.problems += [_blame(problem, written or {}, sections["defaults"]) for problem in problems]
    return stack


def _sections(config: Mapping[str, Any], problems: list[Problem]) -> dict[str, Mapping[str, Any]]:
    for key in config:
        if key not in SECTIONS:
            problems.append(Problem((key,), f"unknown key. {suggest(key, SECTIONS, 'keys')}"))
    if not {"runs", "queues", "storage"} & config.keys():
        problems.append(Problem((), "It declares nothing. Add `runs`, `queues` or `storage` under `config`."))
    sections: dict[str, Mapping[str, Any]] = {}
    for name in SECTIONS[1:]:
        sections[name] = config.get(name) or {}
        if not isinstance(sections[name], Mapping):
            problems.append(Problem((name,), "expected names with their keys, as in {name: {...}}, without dashes."))
            sections[name] = {}
        elif "" in sections[name]:
            problems.append(Problem((name,), "a name is empty. Give it some text."))
    if len(sections["runs"]) > MAX_RUNS:
        problems.append(Problem(("runs",), f"a stack holds at most {MAX_RUNS} runs. Split it."))
        sections["runs"] = {}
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


def _plan_run(
    key: str, written: Any, sections: Mapping[str, Mapping[str, Any]], stack: StackPlan, planner: Planner
) -> list[Problem]:
    merged = with_defaults(written, sections["defaults"]) if isinstance(written, Mapping) else written
    spec, problems = parse(RunSpec, merged, ("runs", key))
    if spec is None:
        return problems
    references = [("queue", "queues", spec.queue)] if spec.queue else []
    for place, section, name in references + [("mounts", "storage", name) for name in spec.mounts]:
        if name not in sections[section]:
            hint = suggest(name, sections[section], f"keys of `{section}`")
            problems.append(Problem(("runs", key, place), f"`{section}` has no such key. {hint}", name))
    if stack.target:
        mounts = [stack.storage[name] for name in dict.fromkeys(spec.mounts) if name in stack.storage]
        stack.runs[key], found = planner.run(key, spec, stack.target, stack.queues.get(spec.queue or ""), mounts)
        problems += found
    return problems


def _blame(problem: Problem, run: Any, defaults: Mapping[str, Any]) -> Problem:
    """Points at `defaults` if that is where the value was written."""
    inner = problem.path[2:]
    if not is_written(inner, run) and is_written(inner, defaults):
        return replace(problem, path=("defaults", *inner))
    return problem
