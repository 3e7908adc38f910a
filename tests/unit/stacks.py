"""Plans stacks for any target, in this process and without a scheduler."""

import json
from pathlib import Path

from trainstack.common.names import Scope
from trainstack.planning.planner import Planner
from trainstack.planning.stack import plan_stack
from trainstack.planning.stack_file import Project
from trainstack.runs.model import JobDefinition, Scheduling
from trainstack.targets import parse_target

SETTINGS = {
    "local": {"emulate_gpus": 8},
    "slurm": {},
    "airflow": {"url": "http://airflow.invalid", "dags_folder": "/dags"},
    "kubeflow": {},
    "volcano": {},
    "volcengine": {"queue": "shared", "resource_group": "group"},
}
NAMES = [
    *("Baseline", "baseline", "BASELINE", "base_line", "base-line", "base.line", "base line", "a::b", "a%3A:b", "a:"),
    *("café", "cafe\u0301", "CAFÉ", "cafe", "训练", "评估", "7b", "..", "a/b", 'it\'s "x" $y #z', "x" * 300, "x" * 301),
]


def plan(root, config, stack="s"):
    return plan_stack(config, Planner(Scope("p", stack, root)), parse_target)


def plan_run(root, kind, run, name="a", **settings):
    config = {"target": {"kind": kind, **SETTINGS[kind], **settings}, "runs": {name: {"image": "a:1", **run}}}
    stack = plan(root, config)
    assert errors(stack) == []
    return stack.target, stack.runs[name]


def definition_of(target, run, root=Path("/"), **more):
    """A planned run as the program hands it to the provider."""
    rendered = target.render_job(run, Scope("p", "s", root))
    identity = target.connection(), run.stack_id, run.name, run.key, run.fingerprint, run.output
    return JobDefinition(
        *identity,
        nodes=run.spec.node_count,
        gpus=run.spec.gpu_count,
        scheduling=Scheduling({**run.scheduling(), **rendered.scheduling}),
        next_job=run.next_job() or None,
        request=json.dumps(rendered.request),
        script=rendered.script,
        **more,
    )


def plan_file(root, content, project="name: p\n"):
    """As `trainstack render` does."""
    (root / "Pulumi.yaml").write_text(project)
    (root / "Pulumi.s.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    config, pitfalls = Project.find(root).read("s")
    stack = plan(root, config)
    stack.problems += pitfalls
    return stack


def errors(stack):
    return [str(problem) for problem in stack.problems if not problem.warning]


def render(stack):
    assert errors(stack) == []
    return stack.target.render(*(list(each.values()) for each in (stack.queues, stack.storage, stack.runs)))
