"""`render`: plans a stack from its file, without Pulumi's engine or any plugin."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from trainstack.cli.standalone import standalone_script
from trainstack.cli.state import choose, pulumi
from trainstack.common.errors import TrainstackError, raise_errors, suggest
from trainstack.common.names import Scope
from trainstack.planning.planner import Planner
from trainstack.planning.stack import StackPlan, plan_stack
from trainstack.planning.stack_file import Project


def plan_from_file(stack_name: str | None) -> StackPlan:
    project = Project.find(Path.cwd())
    name = (stack_name or pulumi("stack", "--show-name").strip()).rpartition("/")[2]
    path = project.stack_file(name)
    if not path.exists():
        names = [other.stem.removeprefix("Pulumi.") for other in path.parent.glob(f"Pulumi.*{project.suffix}")]
        raise TrainstackError(f"There is no stack file {path}. {suggest(name, names, 'stacks')}")
    config, pitfalls = project.read(name)
    stack = plan_stack(config, Planner(Scope(project.name, name, project.root)))
    raise_errors([*pitfalls, *stack.problems], os.path.relpath(path, project.root))
    for warning in dict.fromkeys(map(str, [*pitfalls, *stack.problems])):
        print(f"warning: {warning}", file=sys.stderr)
    return stack


def render(arguments: Namespace) -> None:
    stack = plan_from_file(arguments.stack)
    assert stack.target is not None
    runs = list(choose(stack.runs, arguments.run).values())
    if arguments.standalone:
        if len(runs) != 1:
            raise TrainstackError(f"A script runs one run. Name one of: {', '.join(stack.runs)}.")
        sys.stdout.write(standalone_script(runs[0]))
        return
    queues, storage = list(stack.queues.values()), list(stack.storage.values())
    if arguments.run:
        queues, storage = [runs[0].queue] if runs[0].queue else [], list(runs[0].mounts)
    sys.stdout.write(stack.target.render(queues, storage, runs))
