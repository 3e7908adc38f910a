"""The provider's resource types for Slurm."""

import contextlib
import tempfile

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.provider.changes import changes
from trainstack.provider.handler import Call, Diff, Handler
from trainstack.provider.job import JobHandler
from trainstack.provider.run import rival_queue
from trainstack.provider.snapshot import SnapshotHandler, write_archive
from trainstack.provider.wire import Properties
from trainstack.targets.slurm import accounting
from trainstack.targets.slurm.scheduler import SlurmScheduler
from trainstack.targets.slurm.shell import Shell

_TRES = {"gpus": "gres/gpu", "cpus": "cpu", "memory_mib": "mem"}


class QueueHandler(Handler):
    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        moved = changes(olds, news, ("name", "kind"))
        return Diff(moved + changes(olds, news, (*_TRES, "users", "parent", "site")), replace=bool(moved))

    def preview(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        with contextlib.suppress(Unreachable):
            _is_there(Shell(news["site"]), news)
        return state

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        shell, kind, name = Shell(news["site"]), news["kind"], news["name"]
        parent = [f"Parent={news['parent']}"] if kind == "account" and "parent" in news else []
        if not _is_there(shell, news):
            accounting.change(shell, "add", kind, name, f"Description=trainstack-{news['ledger']}", *parent)
        limits = ",".join(f"{resource}={news.get(key, -1)}" for key, resource in _TRES.items())
        accounting.change(shell, "modify", kind, name, "set", f"GrpTRES={limits}", *(parent if olds else []))
        users = news["users"] or [shell.call("user")]
        for user in users:
            granting = (
                ("modify", "user", user, "set", f"qos+={name}")
                if kind == "qos"
                else ("add", "user", user, f"Account={name}")
            )
            accounting.change(shell, *granting)
        _revoke(shell, news, set(state.get("granted", [])) - set(users))
        return {"granted": users}

    def read(self, call: Call, state: Properties, olds: Properties) -> tuple[Properties, Properties] | None:
        words = ("qos", olds["name"]) if olds["kind"] == "qos" else ("associations", f"accounts={olds['name']}")
        found = accounting.rows(Shell(olds["site"]), *words, fields=["GrpTRES"])
        if found is None:
            raise Unreachable("Slurm's accounting does not answer. Try again later.")
        return (
            (state, olds | {"gpus": int(accounting.tres(found[0]["GrpTRES"]).get("gres/gpu", -1))}) if found else None
        )

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:
        client = SlurmScheduler(olds["site"])
        client.empty_queue(olds["name"], olds["ledger"])
        if _owner(client.shell, olds) == olds["ledger"]:
            _revoke(client.shell, olds, set(state["granted"]) if olds["kind"] == "qos" else set())
            accounting.change(client.shell, "delete", olds["kind"], olds["name"])


def _owner(shell: Shell, queue: Properties) -> str | None:
    """The ledger of the stack that made it, or None if there is no such queue."""
    found = accounting.rows(shell, queue["kind"], queue["name"], fields=["Description"])
    if found is None:
        raise TrainstackError("A queue is a QOS or an account, and this cluster has no accounting. Remove the queue.")
    return found[0]["Description"].removeprefix("trainstack-") if found else None


def _is_there(shell: Shell, queue: Properties) -> bool:
    if (owner := _owner(shell, queue)) not in (None, queue["ledger"]):
        raise rival_queue(queue["name"])
    return owner is not None


def _revoke(shell: Shell, queue: Properties, users: set[str]) -> None:
    for user in sorted(users):
        if queue["kind"] == "qos":
            accounting.change(shell, "modify", "user", user, "set", f"qos-={queue['name']}")
        else:
            accounting.change(shell, "delete", "user", user, f"Account={queue['name']}")


class SlurmSnapshotHandler(SnapshotHandler):
    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        with tempfile.TemporaryFile() as file:
            write_archive(news, file)
            size = file.tell()
            file.seek(0)
            Shell(news["site"]).call("store", file, path=news["address"], size=size)
        if olds and olds["address"] != news["address"]:
            self.delete(call, state, olds | {"site": news["site"]})
        return {"address": news["address"]}

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:
        Shell(olds["site"]).call("write", path=olds["address"], text=None)


HANDLERS = {"Job": JobHandler(), "Queue": QueueHandler(), "Snapshot": SlurmSnapshotHandler()}
