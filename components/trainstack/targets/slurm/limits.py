"""`sbatch --test-only` passes a job that alone exceeds a limit of its QOS or account, and it would wait for ever."""

import re
from collections.abc import Iterator, Mapping

from trainstack.common.errors import TrainstackError, count
from trainstack.common.units import format_duration, format_size, parse_duration
from trainstack.targets.slurm.accounting import rows, tres
from trainstack.targets.slurm.resource_request import gpus_of
from trainstack.targets.slurm.shell import Shell

_FIELDS = ("GrpTRES", "MaxTRES", "MaxTRESPerNode", "MaxWall")
_UNITS = {"K": 2**10, "": 2**20, "M": 2**20, "G": 2**30, "T": 2**40, "P": 2**50}
Row = Mapping[str, str]


def check_limits(shell: Shell, asked: Mapping[str, str], own_queue: str | None) -> None:
    """Raises if the job alone exceeds a limit.

    `own_queue` is `qos` or `account` if the stack makes that one, whose size planning has checked already.
    """
    overridden = {("GrpTRES", "gres/gpu")} if own_queue == "qos" else set()
    for holder, row in _holders(shell, asked, own_queue):
        limits = {(field, name): limit for field, text in row.items() for name, limit in _limits(field, text).items()}
        for (field, name), limit in limits.items():
            if (field, name) not in overridden and (needed := _excess(asked, field, name, limit)):
                cause = f"The run needs {needed} and could never start: {holder} allows {limit} ({field})."
                raise TrainstackError(f"{cause} Ask for less, or for a higher limit.")
        # The first limit of a kind is the one that counts, but a group's limit holds at each level of accounts.
        overridden |= {key for key in limits if holder.startswith("QOS") or key[0] != "GrpTRES"}


def _holders(shell: Shell, asked: Mapping[str, str], own_queue: str | None) -> Iterator[tuple[str, Row]]:
    """The QOS, the user's association, its account and the accounts above that."""
    user = shell.call("user")
    if not (own := rows(shell, "user", user, fields=["DefaultAccount"])):
        return
    account = "" if own_queue == "account" else asked.get("account", own[0]["DefaultAccount"])
    chain: list[Row] = []
    while account:
        fields = ["Account", "User", "ParentName", "DefaultQOS", *_FIELDS]
        found = rows(shell, "associations", f"accounts={account}", fields=fields) or []
        chain += [row for row in found if row["User"] == user and not chain]
        chain += (plain := [row for row in found if not row["User"]])
        account = plain[0]["ParentName"] if plain else ""
    qos = asked.get("qos") or next((row["DefaultQOS"] for row in chain if row["DefaultQOS"]), "normal")
    if own_queue != "qos":
        for row in rows(shell, "qos", qos, fields=[*_FIELDS, "MaxTRESPU", "MaxTRESPA"]) or []:
            yield f"QOS {qos}", row
    yield from ((f"account {row['Account']}", row) for row in chain)


def _limits(field: str, text: str) -> dict[str, str]:
    if field == "MaxWall":
        return {"time": text} if text.strip("0:") else {}
    return tres(text) if "TRES" in field else {}


def _excess(asked: Mapping[str, str], field: str, name: str, limit: str) -> str:
    """What the job needs, in words, if that is more than the limit."""
    if name == "time":
        seconds = parse_duration(asked["time"]) if "time" in asked else 0
        return format_duration(seconds) if seconds > parse_duration(limit) else ""
    nodes, each = (1, " on each node") if field == "MaxTRESPerNode" else (int(asked["nodes"]), "")
    if name == "mem":
        memory = nodes * _bytes(asked.get("mem", "0"))
        return f"{format_size(memory)} of memory{each}" if memory > _bytes(limit) else ""
    gpus, gpu_type = gpus_of(asked)
    needs = {"cpu": (nodes * int(asked["cpus-per-task"]), "CPU"), "node": (nodes, "node")}
    needs |= dict.fromkeys(("gres/gpu", f"gres/gpu:{gpu_type}"), (gpus * nodes // int(asked["nodes"]), "GPU"))
    return count(*needs[name]) + each if name in needs and limit.isdigit() and needs[name][0] > int(limit) else ""


def _bytes(text: str) -> int:
    found = re.fullmatch(r"([\d.]+)([KMGTP]?)B?", text.upper())
    return int(float(found[1]) * _UNITS[found[2]]) if found else 0
