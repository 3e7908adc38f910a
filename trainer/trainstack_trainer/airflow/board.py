"""How the nodes of a DAG run communicate. Each writes only its own XCom, so no update can be lost."""

from __future__ import annotations

import json
from typing import Any

Entry = dict[str, Any]
ENTRY_KEY, STOP_KEY = "node", "stop"


def task_id(node: int) -> str:
    return f"node_{node}"


def secrets_key(dag_id: str, run_id: str) -> str:
    """Airflow hides the value of a Variable whose name says `secret`."""
    return f"{dag_id}.{run_id}.secrets"


class XComs:
    """One node's access to the entries and task states of all nodes."""

    def __init__(self, task: Any, nodes: int) -> None:
        self.nodes = nodes
        self._task = task
        self._own: Entry = {}

    def post(self, **changes: Any) -> None:
        """Merge the changes into this node's entry, and push it if it changed."""
        if (entry := {**self._own, **changes}) != self._own:
            self._task.xcom_push(key=ENTRY_KEY, value=json.dumps(entry))
            self._own = entry

    def read(self, node: int) -> Entry:
        return dict(json.loads(self._task.xcom_pull(task_ids=task_id(node), key=ENTRY_KEY) or "{}"))

    def states(self) -> list[str | None]:
        """The state of each node's task according to Airflow, which knows it even if the worker is gone."""
        task = self._task
        found = task.get_task_states(dag_id=task.dag_id, run_ids=[task.run_id])[task.run_id]
        return [found.get(task_id(node)) for node in range(self.nodes)]

    def stop_requested(self) -> bool:
        """The API of Airflow 3.1 encodes the flag as JSON twice over, so it may arrive in quotes."""
        return STOP_KEY in str(self._task.xcom_pull(task_ids="prepare", key=STOP_KEY))
