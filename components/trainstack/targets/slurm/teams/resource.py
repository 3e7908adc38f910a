"""The provider's `Team`: makes a team's QOS, account and associations, and keeps them as the stack says."""

import threading
from collections.abc import Collection, Iterator
from dataclasses import replace

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.runs import adoption
from trainstack.runs.scheduler import Warn
from trainstack.targets.base import ManagedResource
from trainstack.targets.slurm import accounting, holding
from trainstack.targets.slurm.shell import Shell
from trainstack.targets.slurm.site import Site
from trainstack.targets.slurm.teams import enforcement
from trainstack.targets.slurm.teams.members import ASK_ADMINISTRATOR, Members
from trainstack.targets.slurm.teams.model import FLAGS, TeamInputs, TeamOutputs
from trainstack.targets.slurm.teams.view import AccountingView, gpu_limit, max_minutes, named_jobs

_CHANGING = threading.Lock()
"""Teams are changed one at a time, since two of them may add the same new user."""


class SlurmTeam(ManagedResource[TeamInputs, TeamOutputs]):
    inputs, outputs = TeamInputs, TeamOutputs
    setting_keys = (
        *("gpus", "gpu_hours", "max_gpus_per_run", "max_minutes", "state"),
        *("users", "leaving", "cluster", "parent", "confine", "drift"),
    )

    def resolve(self, wanted: TeamInputs, old: TeamInputs | None, warn: Warn) -> TeamInputs:
        wanted = replace(wanted, users=tuple(sorted(set(wanted.members))))
        if not wanted.connection.is_known:
            return replace(wanted, unknown=wanted.unknown | {"users"})
        view = _view(wanted)
        wanted = replace(wanted, users=_users(view.shell, wanted, warn))
        former = {*old.users, *old.leaving} - set(wanted.users) if old else set()
        try:
            if view.cluster and view.every_qos:  # The lack of either is the first thing to tell.
                enforcement.refuse_site_without_quotas(view.site.config)
            for warning in (*enforcement.site_warnings(view.site.config), *enforcement.team_warnings(view, wanted)):
                warn(warning)
            if old and wanted.state not in (None, old.state) and view.jobs:
                effect = "are requeued" if wanted.state == "drain" else "go on"
                warn(f"The team has {named_jobs(view.jobs)}. Those that run {effect}, and no other starts.")
            if old and _is_smaller(wanted, old) and view.jobs:
                effect = "Those that run go on, unless the budget is spent. The others wait until they fit"
                warn(f"The team gets less than it had, and has {named_jobs(view.jobs)}. {effect}.")
            if former and (jobs := [job for job in view.jobs if job.user in former]):
                warn(f"Former members can submit no more, and keep {named_jobs(jobs)}.")
                return replace(wanted, leaving=tuple(sorted({job.user for job in jobs})))
        except Unreachable as error:
            warn(f"{error} Skipped: the checks that the quota holds.")
            return replace(wanted, leaving=old.leaving if old else ())
        return wanted

    def check_change(self, old: TeamInputs, new: TeamInputs) -> None:
        if old.cluster != new.cluster and new.connection.is_known and _view(old).cluster != _view(new).cluster:
            fix = "Remove it in one update, and add it with the other `target.cluster` in the next."
            raise TrainstackError(f"Team {new.name} cannot move to another cluster. {fix}")

    def dry_run(self, wanted: TeamInputs) -> None:
        _check(_view(wanted), wanted)

    def apply(self, wanted: TeamInputs, recorded: TeamOutputs | None, cancelled: threading.Event) -> TeamOutputs:
        """The QOS gets its limits before anyone may use it."""
        with _CHANGING:
            _check(view := _view(wanted), wanted)
            enforcement.refuse_site_without_quotas(view.site.config)
            _make_qos(view, wanted)
            _make_account(view, wanted)
            holding.set_state(view.shell, "qos", wanted.qos, wanted.state, view.site.cluster)
            members = Members(_view(wanted), wanted, recorded)
            members.keep_only(wanted.users)
            return members.outputs()

    def read(self, inputs: TeamInputs, outputs: TeamOutputs) -> TeamInputs | None:
        """A team without its QOS is not gone: its account and what `confine` has changed may still be there."""
        view = _view(inputs)
        if (qos := view.qos) is None:
            return replace(inputs, drift=(f"QOS {inputs.qos} is gone",)) if view.account else None
        gpus, minutes = gpu_limit(qos, "GrpTRES"), gpu_limit(qos, "GrpTRESMins")
        is_ours = view.account_description == inputs.description
        return replace(
            inputs,
            gpus=-1 if gpus is None else gpus,
            gpu_hours=None if minutes is None else minutes / 60,
            max_gpus_per_run=gpu_limit(qos, "MaxTRES"),
            max_minutes=max_minutes(qos),
            state=(inputs.state or "hold") if qos["GrpJobs"] == "0" else None,
            users=tuple(sorted(set(view.by_user if is_ours else view.holders()) - set(inputs.leaving))),
            drift=tuple(_drift(view, inputs, qos["Flags"].split(","))),
        )

    def delete(self, inputs: TeamInputs, outputs: TeamOutputs, keep: Collection[str]) -> None:
        with _CHANGING:
            view = _view(inputs)
            if view.qos and view.qos["Description"] != inputs.description:
                return
            owns_account = view.account_description == inputs.description
            _refuse_team_in_use(view, inputs, owns_account)
            Members(view, inputs, outputs).keep_only(())
            if owns_account:
                _refuse_team_in_use(view, inputs, owns_account)  # A job may have come before the members went.
                _change(view, "delete", "account", f"Name={inputs.name}", f"Cluster={view.cluster}")
                if not view.rows("associations", f"accounts={inputs.name}", fields=["Cluster"]):
                    _change(view, "delete", "account", f"Name={inputs.name}")
            if view.qos:
                _change(view, "delete", "qos", inputs.qos)


def _view(team: TeamInputs) -> AccountingView:
    return AccountingView(Site(Shell(team.connection), team.cluster or ""), team.name)


def _change(view: AccountingView, *words: str) -> None:
    accounting.change(view.shell, *words, if_denied=ASK_ADMINISTRATOR)


def _users(shell: Shell, team: TeamInputs, warn: Warn) -> tuple[str, ...]:
    """A member whom the login node does not know stays one, since its directory may only be away."""
    found = shell.call("people", users=list(team.members), groups=list(team.groups))
    if missing := [group for group in team.groups if group not in found["groups"]]:
        fix = "`groups` are Unix groups, as `getent group` shows them."
        raise TrainstackError(f"The login node has no group {', '.join(missing)}. {fix}")
    if found["unknown"]:
        warn(f"The login node has no user {', '.join(found['unknown'])}. Check `members`.")
    users = {*team.members, *(user for each in found["groups"].values() for user in each)}
    if not users:
        warn("The team has no users, so nobody can submit to it. Give `members` or `groups`.")
    return tuple(sorted({user.lower() for user in users}))  # As the accounting keeps them.


def _is_smaller(new: TeamInputs, old: TeamInputs) -> bool:
    pairs = [(getattr(new, key), getattr(old, key)) for key in ("gpus", "gpu_hours", "max_gpus_per_run", "max_minutes")]
    return any(now is not None and (before is None or now < before) for now, before in pairs)


def _check(view: AccountingView, team: TeamInputs) -> None:
    if view.qos and (found := view.qos["Description"]) != team.description:
        if not found.startswith(accounting.DESCRIPTION_PREFIX):
            raise TrainstackError(f"QOS {team.qos} is there already, and no stack made it. Rename it, or the team.")
        if not adoption.is_asked_for():
            raise TrainstackError(f"Team {team.name} belongs to another stack. Choose another name. {adoption.HOW}")
    user = view.site.user
    if user not in ("root", view.site.config.get("SlurmUser", "").partition("(")[0]):
        levels = [row["AdminLevel"] for row in view.rows("user", f"names={user}", fields=["AdminLevel"])]
        if "Administrator" not in levels:
            cause = f"Only Slurm's administrators may make or change a team, and {user} is none"
            raise TrainstackError(f"{cause}. {ASK_ADMINISTRATOR}")
    if team.parent and not view.associations(f"accounts={team.parent}"):
        raise TrainstackError(f"Cluster {view.cluster} has no account {team.parent}. Mend `slurm.parent`.")
    if team.parent and view.account and view.account.parent != team.parent and not _owns_account(view, team):
        cause = f"Account {team.name} was there before the team, under {view.account.parent}, and is not moved"
        raise TrainstackError(f"{cause}. Remove `slurm.parent`, or move it with `sacctmgr`.")


def _owns_account(view: AccountingView, team: TeamInputs) -> bool:
    """A stack that adopts a team finds the description that the earlier stack wrote."""
    return view.account_description in (team.description, view.qos["Description"] if view.qos else team.description)


def _make_qos(view: AccountingView, team: TeamInputs) -> None:
    settings, flags = [f"Description={team.description}", *team.qos_settings()], ",".join(FLAGS)
    if view.account_description not in (None, team.description) and _owns_account(view, team):
        _change(view, "modify", "account", "where", f"Name={team.name}", "set", f"Description={team.description}")
    if view.qos:
        _change(view, "modify", "qos", team.qos, "set", *settings, f"Flags+={flags}")
    else:
        _change(view, "add", "qos", team.qos, *settings, f"Flags={flags}")


def _make_account(view: AccountingView, team: TeamInputs) -> None:
    here, parent = f"Cluster={view.cluster}", team.parent or "root"
    is_ours = view.account_description is None or _owns_account(view, team)
    if view.account is None:
        own = [f"Description={team.description}", *team.only_its_qos()] if is_ours else []
        _change(view, "add", "account", team.name, here, f"Parent={parent}", *own)
    elif is_ours:
        modify = "modify", "account", "where", f"Name={team.name}", here, "set"
        if not view.account.has_only(team.qos):
            _change(view, *modify, *team.only_its_qos())
        if view.account.parent != parent:
            _change(view, *modify, f"Parent={parent}")


def _drift(view: AccountingView, team: TeamInputs, flags: list[str]) -> Iterator[str]:
    yield from (f"QOS {team.qos} lacks {flag}" for flag in FLAGS if flag not in flags)
    is_ours = view.account_description == team.description
    if view.account is None:
        yield f"account {team.name} is gone"
    elif is_ours and not (view.account.has_only(team.qos) and view.account.parent == (team.parent or "root")):
        yield f"account {team.name} has another QOS or parent"
    for user in sorted(view.by_user.keys() & set(team.users)):
        if (is_ours or team.confine) and not view.is_confined(user):
            yield f"{user} has another QOS"
        if is_ours and any(each.is_closed for each in view.by_user[user]):
            yield f"{user} may not submit"
        if team.confine and view.default_accounts.get(user) != team.name:
            yield f"{user} has another default account"


def _refuse_team_in_use(view: AccountingView, team: TeamInputs, owns_account: bool) -> None:
    """The jobs are other people's, so they are never cancelled for this."""
    selection = f"--account={team.name}" if owns_account else f"--qos={team.qos}"
    if (owns_account or view.qos) and (jobs := view.live_jobs(selection)):
        fix = f"Let them end, or stop them with `scancel {selection}`, and then try again."
        raise TrainstackError(f"Team {team.name} is not removed, since it has {named_jobs(jobs)}. {fix}")
    if owns_account and (below := [each.account for each in view.associations(f"parent={team.name}") if not each.user]):
        cause = f"Slurm would delete the accounts under it too: {', '.join(below)}"
        raise TrainstackError(f"Team {team.name} is not removed, since {cause}. Give them another parent first.")
