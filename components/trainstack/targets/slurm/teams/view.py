"""What Slurm's accounting and controller have about a team at one moment."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from trainstack.common.errors import TrainstackError, Unreachable, count, shorten
from trainstack.common.units import parse_duration
from trainstack.targets.slurm import accounting
from trainstack.targets.slurm.accounting import GPUS
from trainstack.targets.slurm.agent import on
from trainstack.targets.slurm.site import Site
from trainstack.targets.slurm.teams.model import qos_of

Row = dict[str, str]


@dataclass(frozen=True)
class Association:
    """An association, with the settings that it inherits. The account's own association has no user."""

    account: str
    user: str
    partition: str
    parent: str
    qos: tuple[str, ...]
    default_qos: str
    is_closed: bool
    allows_gpus: bool

    def has_only(self, qos: str) -> bool:
        return self.qos == (qos,) and self.default_qos == qos


@dataclass(frozen=True)
class TeamJob:
    id: str
    user: str
    state: str


class AccountingView:
    """Each fact is asked for once and then kept. To see a later change, make a new view."""

    def __init__(self, site: Site, team: str = "") -> None:
        self.shell, self.site, self.team = site.shell, site, team

    def rows(self, *words: str, fields: Sequence[str]) -> list[Row]:
        if (found := accounting.rows(self.shell, *words, fields=fields)) is None:
            raise TrainstackError(
                "A team is an account and a QOS, and this cluster has no accounting. Set up slurmdbd."
            )
        return found

    @functools.cached_property
    def cluster(self) -> str:
        if not (name := self.site.config.get("ClusterName")):
            raise Unreachable("Slurm's controller does not tell its settings. Check `target.cluster`, or try later.")
        return name

    @functools.cached_property
    def every_qos(self) -> dict[str, Row]:
        fields = ["Name", "Description", "GrpTRES", "GrpTRESMins", "MaxTRES", "MaxWall", "GrpJobs", "Flags"]
        return {row["Name"]: row for row in self.rows("qos", fields=fields)}

    @property
    def qos(self) -> Row | None:
        return self.every_qos.get(qos_of(self.team))

    @functools.cached_property
    def account_description(self) -> str | None:
        """None if no cluster has the account."""
        found = self.rows("account", f"names={self.team}", fields=["Description"])
        return found[0]["Description"] if found else None

    def associations(self, *where: str) -> list[Association]:
        fields = ["Account", "User", "Partition", "ParentName", "QOS", "DefaultQOS", "GrpSubmitJobs", "MaxTRES"]
        return [
            Association(
                account=row["Account"],
                user=row["User"],
                partition=row["Partition"],
                parent=row["ParentName"],
                allows_gpus=gpu_limit(row, "MaxTRES") != 0,
                qos=tuple(filter(None, row["QOS"].split(","))),
                default_qos=row["DefaultQOS"],
                is_closed=row["GrpSubmitJobs"] == "0",
            )
            for row in self.rows("associations", f"cluster={self.cluster}", *where, fields=fields)
        ]

    @functools.cached_property
    def in_account(self) -> list[Association]:
        return self.associations(f"accounts={self.team}")

    @property
    def account(self) -> Association | None:
        return next((each for each in self.in_account if not each.user), None)

    @functools.cached_property
    def by_user(self) -> dict[str, list[Association]]:
        """The associations in the team's account. A user may have one for each partition."""
        found: dict[str, list[Association]] = {}
        for each in self.in_account:
            if each.user:
                found.setdefault(each.user, []).append(each)
        return found

    def holders(self) -> set[str]:
        """The users who have the team's QOS in its account."""
        return {each.user for each in self.in_account if each.user and qos_of(self.team) in each.qos}

    def is_confined(self, user: str) -> bool:
        return all(each.has_only(qos_of(self.team)) for each in self.by_user[user])

    @functools.cached_property
    def default_accounts(self) -> dict[str, str]:
        found = self.rows("associations", f"cluster={self.cluster}", "onlydefaults", fields=["User", "Account"])
        return {row["User"]: row["Account"] for row in found}

    @functools.cached_property
    def jobs(self) -> list[TeamJob]:
        """The live jobs in the team's QOS, whoever submitted them."""
        return self.live_jobs(f"--qos={qos_of(self.team)}") if self.qos else []

    def live_jobs(self, selection: str) -> list[TeamJob]:
        words = ("squeue", *on(self.site.cluster), "--all", "--noheader", selection, "--format=%i|%u|%T")
        code, listing, errors = self.shell.run(*words)
        if code:
            raise self.shell.no_answer(errors)
        return [TeamJob(*line.split("|")) for line in listing.splitlines() if line.count("|") == 2]

    def spent_gpu_minutes(self) -> int | None:
        """The controller counts them, and the accounting does not."""
        words = ("scontrol", *on(self.site.cluster), "show", "assoc_mgr", "flags=qos", f"qos={qos_of(self.team)}")
        found = re.search(rf"GrpTRESMins=\S*\b{GPUS}=\w+\((\d+)\)", self.shell.run(*words)[1])
        return int(found[1]) if found else None


def max_minutes(row: Row) -> int | None:
    """The longest time limit that a QOS allows a job, if it sets one."""
    return parse_duration(row["MaxWall"]) // 60 if row["MaxWall"].strip("0:") else None


def gpu_limit(row: Row, field: str) -> int | None:
    """Slurm writes a multiple of 1024 with a unit in some versions."""
    found = re.fullmatch(r"(\d+)([KM]?)", accounting.tres(row[field]).get(GPUS, ""))
    return int(found[1]) * {"": 1, "K": 2**10, "M": 2**20}[found[2]] if found else None


def named_jobs(jobs: Sequence[TeamJob]) -> str:
    listed = ", ".join(f"{job.id} of {job.user} ({job.state.lower()})" for job in jobs)
    return f"{count(len(jobs), 'live job')}: {shorten(listed, 400)}"
