"""What a DAG run's tasks say of a run."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from trainstack.common.errors import count
from trainstack.runs.status import State, Status
from trainstack.targets.airflow.api import Api, path
from trainstack_trainer.airflow.board import ENTRY_KEY, Entry, task_id
from trainstack_trainer.airflow.launch import LOGGER, METRICS_LOGGER
from trainstack_trainer.node import records


class DagRun:
    """One job of ours: a DAG run, read through its tasks and the entries that they publish as XComs."""

    def __init__(self, api: Api, dag_id: str, run_id: str) -> None:
        self.dag_id, self.run_id = dag_id, run_id
        self.route = path("dags", dag_id, "dagRuns", run_id)
        self._api = api

    def tasks(self) -> dict[str, Any]:
        return {each["task_id"]: each for each in self._api.items(f"{self.route}/taskInstances", "task_instances")}

    def entry(self, node: int) -> Entry:
        route = f"{self.route}/taskInstances/{task_id(node)}/xcomEntries/{ENTRY_KEY}"
        value = (self._api.call("GET", route, allow=[404]) or {}).get("value", {})
        while isinstance(value, str):  # Some versions encode it once more.
            value = json.loads(value)
        return dict(value)

    def has_running_nodes(self) -> bool:
        return any(name.startswith("node") and task["state"] == "running" for name, task in self.tasks().items())

    def describe(self, status: Status, nodes: int) -> Status:
        """Adds what the tasks say to the DAG run's own status."""
        first = self.entry(0)
        if status.state is State.RUNNING:
            status = self._progress(self.tasks(), first)
        elif status.state is State.FAILED:
            status = self._failure([first, *map(self.entry, range(1, nodes))])
        return replace(status, metrics=first.get("metrics", {}))

    def _progress(self, tasks: Mapping[str, Any], first: Entry) -> Status:
        leader = tasks.get(task_id(0), {})
        state = leader.get("state")
        if state in ("success", "failed", "upstream_failed") or (state == "running" and "go" in first):
            return Status(State.RUNNING)
        if state == "scheduled" and leader["pool"] != "default_pool":
            pool = self._api.call("GET", path("pools", leader["pool"]), allow=[404]) or {}
            wanted = f"waiting for {count(leader['pool_slots'], 'GPU')} in pool {leader['pool']}"
            has = f"{pool['occupied_slots']} of {pool['slots']} are in use" if pool else "there is no such pool"
            return Status(State.QUEUED, f"{wanted}: {has}", stuck=0 <= pool.get("slots", 0) < leader["pool_slots"])
        reasons = {
            "running": "waiting for the other nodes",
            "up_for_retry": f"waiting to retry: {first.get('error', 'a task was killed')}",
            "up_for_reschedule": "waiting for GPUs on a worker, which other runs hold",
        }
        return Status(State.QUEUED, reasons.get(str(state), f"waiting for a worker of queue {leader.get('queue')}"))

    def _failure(self, entries: list[Entry]) -> Status:
        found = [records.Record.load(entry["record"]) for entry in entries if entry.get("record")]
        if failure := records.first_failure(found):
            return Status(State.FAILED, records.describe_failure(failure))
        for node, entry in enumerate(entries):
            if "error" in entry and not _follows_peer(entry):
                return Status(State.FAILED, f"node {node}: {entry['error']}")
        failed = [name for name, task in sorted(self.tasks().items()) if task["state"] == "failed"]
        first = "prepare" if "prepare" in failed else next(iter(failed), "summary")
        return Status(State.FAILED, f"task {first} of DAG {self.dag_id} failed or was stopped; see its log in Airflow")

    def log(self, node: int, positions: dict[int, tuple[str | None, int]], *, metrics: bool = False) -> Iterator[str]:
        """The launcher's lines that are new since the last call.

        `positions` is updated. It has, for each try, Airflow's continuation token and the lines seen since that token.
        """
        loggers = (LOGGER, METRICS_LOGGER) if metrics else (LOGGER,)
        tries = self.tasks().get(task_id(node), {}).get("try_number", 0)
        for number in range(max(positions, default=1), tries + 1):
            token, seen = positions.get(number, (None, 0))
            route = f"{self.route}/taskInstances/{task_id(node)}/logs/{number}"
            page = self._api.call("GET", route, allow=[404], **({"token": token} if token else {})) or {}
            lines = [each["event"] for each in page.get("content", []) if each.get("logger") in loggers]
            further = page.get("continuation_token")
            positions[number] = (further, 0) if further else (token, max(seen, len(lines)))
            yield from lines[seen:]


def _follows_peer(entry: Entry) -> bool:
    """Whether a node only gave up because of another. The tasks of release 0.1.0 say so only in their fixed words."""
    return bool(entry.get("follows_peer", entry["error"].endswith((" is failed", " has stopped"))))
