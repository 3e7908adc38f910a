"""What a member's stack reads from Slurm about its team."""

import math
from collections.abc import Mapping

from trainstack.common.errors import TrainstackError, suggest
from trainstack.common.units import format_duration, parse_duration
from trainstack.runs.occupancy import TEAM_PREFIX
from trainstack.runs.scheduler import Warn
from trainstack.targets.slurm.resource_request import gpus_of
from trainstack.targets.slurm.site import counts_gpus, enforces
from trainstack.targets.slurm.teams.model import qos_of
from trainstack.targets.slurm.teams.view import AccountingView, gpu_limit, max_minutes


def team_named_by(asked: Mapping[str, str]) -> str | None:
    """The team whose account and QOS a job asks for."""
    return asked["account"] if "account" in asked and asked.get("qos") == qos_of(asked["account"]) else None


def refuse_outsider(view: AccountingView) -> None:
    if view.qos is None:
        teams = [name.removeprefix(TEAM_PREFIX) for name in view.every_qos if name.startswith(TEAM_PREFIX)]
        hint = suggest(view.team, teams, "teams") if teams else "An administrator makes one with `teams`."
        raise TrainstackError(f"Slurm has no team {view.team}. Mend `target.team`. {hint}")
    user = view.site.user.lower()
    if not any(qos_of(view.team) in each.qos and not each.is_closed for each in view.by_user.get(user, ())):
        raise TrainstackError(f"{user} is no member of team {view.team}. Ask to be added to its `members`.")


def check_budget(view: AccountingView, asked: Mapping[str, str], warn: Warn) -> None:
    """Under `safe` Slurm starts a job only if its whole time limit fits. Otherwise it ends it when all is spent."""
    gpus, budget = gpus_of(asked)[0], gpu_limit(view.qos, "GrpTRESMins") if view.qos else None
    if budget is None or not gpus:
        return
    needed = gpus * parse_duration(asked["time"]) // 60 if "time" in asked else 0
    left, is_safe = max(0, budget - (view.spent_gpu_minutes() or 0)), enforces(view.site.config, "safe")
    has = f"Team {view.team} has {_hours(left)} of its {_hours(budget)} GPU-hours left"
    if needed > budget:
        cause = f"The run needs {_hours(needed)} GPU-hours and could never start"
        raise TrainstackError(f"{cause}. {has}. Lower `time_limit`, or ask for more `gpu_hours`.")
    if not left:
        warn(f"{has}, so the run waits until an administrator renews the budget.")
    elif needed > left:
        effect = "It waits until the budget is renewed" if is_safe else "Slurm stops it when the budget is spent"
        warn(f"{has}, and the run may need {_hours(needed)}. {effect}.")
    elif not needed and (fault := _time_beyond_partition(view, asked, budget // gpus)):
        warn(fault)
    elif is_safe and not needed:
        warn(f"{has}, and Slurm starts a run only if the longest time that it may take fits. Set `time_limit`.")


def _time_beyond_partition(view: AccountingView, asked: Mapping[str, str], budget_minutes: int) -> str | None:
    """Slurm gives a job without a time limit the longest that the QOS allows, even if its partition allows less."""
    wall_minutes = max_minutes(view.qos) if view.qos else None
    seconds = 60 * min(budget_minutes, wall_minutes or math.inf)
    most = max(each.max_seconds or math.inf for each in view.site.chosen_partitions(asked.get("partition")))
    if seconds <= most:
        return None
    cause = f"Slurm gives it the {format_duration(seconds)} that team {view.team} allows"
    return (
        f"The run has no time limit and may never start: {cause}, and its partition allows less. "
        f"Set `time_limit: {format_duration(most)}` or less."
    )


def qos_quota(view: AccountingView, name: str) -> int | None:
    """The GPUs to which Slurm holds all the jobs of a QOS, if it does in every partition."""
    config, row = view.site.config, view.every_qos.get(name.lower())
    if row is None or not (enforces(config, "limits") and counts_gpus(config)):
        return None
    before = [] if "OverPartQOS" in row["Flags"] else [each.qos or "" for each in view.site.partitions.values()]
    if any(other != name.lower() and _has_quota(view, other) for other in before):
        return None
    return gpu_limit(row, "GrpTRES")


def account_quota(view: AccountingView) -> int | None:
    """The same for an account. The quota of a job's QOS or of its partition's would take the place of this one."""
    if not (enforces(view.site.config, "limits") and enforces(view.site.config, "qos")):
        return None
    usable = {name for each in view.in_account for name in each.qos}
    if any(_has_quota(view, name) for name in usable | {each.qos or "" for each in view.site.partitions.values()}):
        return None
    found = view.rows("associations", f"cluster={view.cluster}", f"accounts={view.team}", fields=["User", "GrpTRES"])
    return next((gpu_limit(row, "GrpTRES") for row in found if not row["User"]), None)


def _has_quota(view: AccountingView, qos: str) -> bool:
    return qos in view.every_qos and gpu_limit(view.every_qos[qos], "GrpTRES") is not None


def _hours(minutes: int) -> str:
    return f"{minutes / 60:,.1f}".removesuffix(".0")
