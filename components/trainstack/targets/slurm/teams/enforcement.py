"""Finds what would let a team's members hold more GPUs than its quota, in the site's settings or in their accounts."""

from collections.abc import Iterator, Mapping

from trainstack.common.errors import TrainstackError, shorten
from trainstack.runs.occupancy import TEAM_PREFIX
from trainstack.targets.slurm.accounting import GPUS
from trainstack.targets.slurm.site import counts_gpus, enforces
from trainstack.targets.slurm.teams.model import TeamInputs
from trainstack.targets.slurm.teams.view import AccountingView, gpu_limit


def refuse_site_without_quotas(config: Mapping[str, str]) -> None:
    if not counts_gpus(config):
        fix = f"Add `{GPUS}` to AccountingStorageTRES in slurm.conf, and restart slurmctld."
        raise TrainstackError(f"Slurm's accounting does not count GPUs here, so no quota would hold. {fix}")
    if not (enforces(config, "limits") and enforces(config, "qos")):
        cause = f"AccountingStorageEnforce is `{config.get('AccountingStorageEnforce')}`"
        fix = "Add `limits,qos` to it in slurm.conf, and restart slurmctld."
        raise TrainstackError(f"{cause}, so Slurm would not hold a team's jobs to its quota. {fix}")


def site_warnings(config: Mapping[str, str]) -> Iterator[str]:
    if "cgroup" not in config.get("TaskPlugin", "") or config.get("ConstrainDevices") == "no":
        fix = "Set TaskPlugin=task/cgroup in slurm.conf, and ConstrainDevices=yes in cgroup.conf."
        yield f"A job here can use GPUs that it has not asked for, and no quota counts those. {fix}"


def team_warnings(view: AccountingView, team: TeamInputs) -> Iterator[str]:
    if team.gpu_hours is not None and view.site.config.get("PriorityType") == "priority/basic":
        fix = "Set PriorityType=priority/multifactor in slurm.conf."
        yield f"`gpu_hours` is not enforced, since under priority/basic Slurm does not add up what is spent. {fix}"
    if team.gpu_hours and not team.max_minutes and any(each.max_seconds for each in view.site.partitions.values()):
        cause = "A job without a time limit gets the longest that fits `gpu_hours`"
        yield f"{cause}, and never starts if its partition allows less. Set `limits.max_time_limit` too."
    yield from _replaced_limits(view, team)
    if team.users:
        yield from _open_ways(view, team)
    if view.account_description != team.description and (
        others := sorted(view.by_user.keys() - view.holders() - {*team.users})
    ):
        yield f"Account {team.name} has other users too, whom the quota does not hold: {_few(others)}."


def _replaced_limits(view: AccountingView, team: TeamInputs) -> Iterator[str]:
    ours = {"GrpTRES": team.gpus, "GrpTRESMins": team.gpu_hours, "MaxTRES": team.max_gpus_per_run}
    for partition in view.site.partitions.values():
        if row := view.every_qos.get(partition.qos or ""):
            both = [field for field, limit in ours.items() if limit is not None and gpu_limit(row, field) is not None]
            both += ["MaxWall"] if row["MaxWall"] and team.max_minutes else []
            if both:
                theirs = f"{' and '.join(both)} of QOS {partition.qos}"
                yield f"In partition {partition.name} the team's own limits take the place of {theirs}."


def _open_ways(view: AccountingView, team: TeamInputs) -> Iterator[str]:
    """An association is held if all its QOSs are teams', or if it allows no GPU."""
    ways = {
        (each.user, each.account)
        for each in view.associations(f"users={','.join(team.users)}")
        if each.allows_gpus and not (each.qos and all(name.startswith(TEAM_PREFIX) for name in each.qos))
    }
    if outside := sorted((user, account) for user, account in ways if account != team.name):
        user, account = outside[0]
        command = f"sacctmgr modify user {user} where account={account} set MaxTRES={GPUS}=0"
        listed = _few([f"{user} in {account}" for user, account in outside])
        yield f"Members can use GPUs outside the team's quota, in other accounts: {listed}. To close one: `{command}`."
    inside = sorted(user for user, account in ways if account == team.name)
    if inside and view.account_description == team.description:
        yield f"Members were given another QOS in the team's account: {_few(inside)}. `pulumi up --refresh` undoes it."
    elif inside and not team.confine:
        cause = f"Members who were in account {team.name} before the team keep their other QOSs, outside its quota"
        yield f"{cause}: {_few(inside)}. Set `slurm.confine: true` to leave them only the team's."
    defaults = {} if team.confine else view.default_accounts
    if elsewhere := [f"{user} ({defaults[user]})" for user in team.users if defaults.get(user, team.name) != team.name]:
        cause = (
            f"A job that names no account does not join the team for members with another default: {_few(elsewhere)}"
        )
        yield f"{cause}. Set `slurm.confine: true` to make {team.name} their default."


def _few(names: list[str]) -> str:
    return shorten(", ".join(names), 300)
