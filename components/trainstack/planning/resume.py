"""Checks that a run's `resume` can find the run's own checkpoints, and no others."""

from collections.abc import Iterator

from trainstack.common.errors import Problem
from trainstack.planning.manifest import known_values
from trainstack.planning.plan import RunPlan
from trainstack.spec.template import names

_PATH = ("resume", "if_exists")


def resume_problems(plan: RunPlan) -> Iterator[Problem]:
    if plan.spec.resume is None:
        return
    glob, known = plan.spec.resume.if_exists, known_values(plan)
    for name in names(glob):
        if isinstance(known.get(name), list):
            yield Problem(_PATH, f"`{name}` stands for all of a sweep's folders. Name one of its points.", glob)
    if plan.workdir and not glob.startswith(("/", "~/", "$")):
        cause = "other runs and versions may save in `workdir` too, and this one would resume from their checkpoints"
        yield Problem(_PATH, f"{cause}. Save under ${{{{ output }}}}, and look there.", glob, warning=True)
