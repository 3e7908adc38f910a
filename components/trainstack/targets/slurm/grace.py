"""How long a job's workers have to save, and how that fits with `continuations` and the site's settings."""

import re
from collections.abc import Iterator

from trainstack.common.errors import Problem
from trainstack.common.units import format_duration
from trainstack.planning.plan import RunPlan
from trainstack.targets.slurm.options import RunOptions

_REQUEUE_SECONDS = 10
_USUAL_WARNING_SECONDS = 120
_LONGEST_WARNING_SECONDS = 65535


def warning_seconds(run: RunPlan, chosen: RunOptions) -> int:
    """How long before its time limit a job with `continuations` is told to save."""
    if chosen.checkpoint_before:
        return int(chosen.checkpoint_before.total_seconds())
    return run.grace_seconds + _REQUEUE_SECONDS if run.spec.stop_grace else _USUAL_WARNING_SECONDS


def grace_seconds(run: RunPlan, chosen: RunOptions) -> int:
    """With `continuations` the workers must be gone before the time limit, or the job could not requeue itself."""
    if not chosen.continuations:
        return run.grace_seconds
    longest = max(1, warning_seconds(run, chosen) - _REQUEUE_SECONDS)
    return min(run.grace_seconds, longest) if run.spec.stop_grace else longest


def grace_problems(run: RunPlan, chosen: RunOptions) -> Iterator[Problem]:
    before = warning_seconds(run, chosen)
    if chosen.continuations and not (before < (run.limit_seconds or 0) and before <= _LONGEST_WARNING_SECONDS):
        follows_grace = run.spec.stop_grace and not chosen.checkpoint_before
        key = f"`stop_grace` and {_REQUEUE_SECONDS} s" if follows_grace else "`checkpoint_before`"
        yield Problem(("slurm", "continuations"), f"this needs a `time_limit` that is longer than {key}.")
    if run.spec.stop_grace and (given := grace_seconds(run, chosen)) < run.grace_seconds:
        fix = f"Raise that to {format_duration(run.grace_seconds + _REQUEUE_SECONDS)}, or remove it."
        yield Problem(("stop_grace",), f"`slurm.checkpoint_before` leaves only {given} s. {fix}", warning=True)


def kill_wait_warning(seconds: float, continues: bool, kill_wait: str) -> str | None:
    """A warning if Slurm's own stops leave less time than the run asks for. `kill_wait` is as `scontrol` shows it."""
    if not (found := re.match(r"\d+", kill_wait)) or seconds <= int(found[0]):
        return None
    limit = "the last allocation's time limit" if continues else "the time limit"
    cause = f"At {limit} and on `scancel`, Slurm kills the workers after {found[0]} s (KillWait)"
    rest = "A preemption leaves them that and the partition's GraceTime"
    fix = "" if continues else " To have all of it before a time limit, set `slurm.continuations`."
    return f"{cause}, which is less than `stop_grace`. {rest}.{fix}"
