"""QOSs and accounts, through `sacctmgr`. Its commands fail when repeated, so each looks first."""

from collections.abc import Mapping, Sequence

from trainstack.errors import TrainstackError, count
from trainstack.targets.slurm.demand import gpus_of
from trainstack.targets.slurm.shell import Shell
from trainstack.units import format_duration, parse_duration


def rows(shell: Shell, *words: str, fields: Sequence[str]) -> list[dict[str, str]] | None:
    """None on a cluster without accounting."""
    code, listing, _ = shell.run("sacctmgr", "-nP", "show", *words, f"format={','.join(fields)}")
    return None if code else [dict(zip(fields, line.split("|"), strict=False)) for line in listing.splitlines()]


def tres(text: str) -> dict[str, str]:
    return dict(item.partition("=")[::2] for item in text.split(",") if item)


def change(shell: Shell, *words: str) -> None:
    code, printed, errors = shell.run("sacctmgr", "--immediate", *words)
    said = " ".join(f"{errors} {printed}".split())
    if any(sign in said.lower() for sign in ("permission denied", "only admins", "not authorized")):
        fix = "Ask an administrator for one, and name it with `existing`."
        raise TrainstackError(f"Only Slurm's administrators may create or change a QOS or an account. {fix}")
    if code and "Nothing" not in said and "Already existing" not in said:
        raise TrainstackError(f"`sacctmgr {' '.join(words)}` failed: {said}")


def check_limits(shell: Shell, asked: Mapping[str, str]) -> None:
    """`sbatch --test-only` passes a job that alone exceeds a limit, and that job would wait for ever."""
    user = shell.call("user")
    own = rows(shell, "user", user, fields=["DefaultAccount"])
    if not own:
        return
    account = asked.get("account", own[0]["DefaultAccount"])
    fields = ["User", "DefaultQOS", "GrpTRES", "MaxTRES", "MaxWall"]
    associations = rows(shell, "associations", f"accounts={account}", fields=fields) or []
    holders = [(f"account {account}", row) for row in associations if row["User"] in ("", user)]
    qos = asked.get("qos") or next((row["DefaultQOS"] for _, row in holders if row["DefaultQOS"]), "normal")
    holders += [
        (f"QOS {qos}", row)
        for row in rows(shell, "qos", qos, fields=["GrpTRES", "MaxTRES", "MaxTRESPU", "MaxWall"]) or []
    ]
    nodes = int(asked["nodes"])
    needs = {
        "gres/gpu": (gpus_of(asked)[0], "GPU"),
        "cpu": (nodes * int(asked["cpus-per-task"]), "CPU"),
        "node": (nodes, "node"),
    }
    for holder, row in holders:
        for field in ("GrpTRES", "MaxTRES", "MaxTRESPU"):
            for name, limit in tres(row.get(field, "")).items():
                if name in needs and limit.isdigit() and needs[name][0] > int(limit):
                    raise _never(count(*needs[name]), f"{holder} allows {limit} ({field})")
        if (
            row["MaxWall"].strip("0:")
            and "time" in asked
            and parse_duration(asked["time"]) > parse_duration(row["MaxWall"])
        ):
            raise _never(format_duration(parse_duration(asked["time"])), f"{holder} allows {row['MaxWall']} (MaxWall)")


def _never(needed: str, limit: str) -> TrainstackError:
    return TrainstackError(
        f"The run needs {needed} and could never start: {limit}. Ask for less, or for a higher limit."
    )
