"""What the components of one Pulumi program share."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import pulumi

from trainstack.common.errors import Problem
from trainstack.common.files import find_project_file
from trainstack.common.names import Scope, digest
from trainstack.common.table import table
from trainstack.components.ledger import Ledger, is_mocked
from trainstack.components.reporting import report
from trainstack.components.slots import Slots
from trainstack.planning import cost_table
from trainstack.planning.planner import Planner
from trainstack.planning.target import Target, parse_target

T = TypeVar("T")


def read_config(key: str) -> Any:
    """A key of the stack's config, with its secrets in the clear."""
    text = pulumi.runtime.config.get_config(f"{pulumi.get_project()}:{key}")
    try:
        return json.loads(text) if text else None
    except ValueError:
        return text


class Deployment:
    _current: ClassVar["Deployment | None"] = None

    def __init__(self) -> None:
        project_file = find_project_file(Path.cwd())
        root = project_file.parent if project_file else Path.cwd()
        self.planner = Planner(Scope(pulumi.get_project(), pulumi.get_stack(), root))
        self.components: dict[str, dict[str, Any]] = {"runs": {}, "sweeps": {}, "queues": {}, "storage": {}}
        self._stack = pulumi.runtime.get_root_resource()
        self._ledger: Ledger | None = None
        self._shared: dict[Any, Any] = {}
        self.slots = Slots()

    @classmethod
    def current(cls) -> "Deployment":
        now = cls._current
        if now is None or now._stack is not pulumi.runtime.get_root_resource() or (now.ended and is_mocked()):
            now = cls._current = cls()
        return now

    @property
    def ended(self) -> bool:
        return self._ledger is not None and self._ledger.closed

    @property
    def ledger(self) -> Ledger:
        """Made on first use, so that a program which fails its checks declares nothing."""
        if self._ledger is None:
            self._ledger = Ledger(self._show_plan if pulumi.runtime.is_dry_run() else lambda: None)
        return self._ledger

    def target(self, written: Any) -> Target:
        """The given target, or else that of the stack's config."""
        target, problems = parse_target(read_config("target") if written is None else written)
        report(problems)
        assert target is not None
        return target

    def claim_name(self, section: str, key: str) -> None:
        if self.ended:
            fix = "Declare it in the program's body, and pass it the Outputs that it needs."
            report([Problem((section, key), f"it is declared inside `apply`, where a preview may not see it. {fix}")])
        if not isinstance(key, str) or not key:
            report([Problem((section,), "a name must be some text.", key)])
        if key in self.components[section] or (section == "runs" and key in self.components["sweeps"]):
            report([Problem((section, key), "this name is already in use in this stack. Choose another.")])

    def record_site(self, target: Target) -> str:
        """Lists the target's scheduler in the ledger, and returns its key there."""

        def record() -> tuple[str, Target]:
            entry = {"site": target.site(), "stack": self.planner.scope.stack_id(target.owner)}
            key = f"{target.kind}-{digest(entry)[:8]}"
            self.ledger.entries["sites"][key] = entry
            return key, target  # Kept, so that its id stays its own.

        return self.shared(("site", id(target)), record)[0]

    def shared(self, key: Any, make: Callable[[], T]) -> T:
        """Makes a thing once for the whole program."""
        if key not in self._shared:
            self._shared[key] = make()
        made: T = self._shared[key]
        return made

    def export(self, section: str, key: str, value: Any) -> None:
        """Adds to the stack output `section`, unless the program has an output of that name itself."""
        entries: dict[str, Any] = self.shared(("output", section), dict)
        if section not in getattr(self._stack, "outputs", {}):
            pulumi.export(section, entries)
        entries[key] = value

    def _show_plan(self) -> None:
        runs = self.components["runs"].values()
        rows = {
            run.key: cost_table.row(run.planned.early, run.target.price_per_hour(run.planned.early)) for run in runs
        }
        if rows:
            sweeps = {name: list(sweep.runs) for name, sweep in self.components["sweeps"].items()}
            lines = [table(cost_table.cells(rows, sweeps)), cost_table.sentence(cost_table.totals(rows.values()))]
            pulumi.log.info("\n".join(["The plan:", *lines]))
