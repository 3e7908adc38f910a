"""Reads a stack's runs from Pulumi's state, with commands that take no lock."""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainstack.common.errors import TrainstackError, suggest
from trainstack.common.files import require_project_file
from trainstack.common.formats import STATE_FORMAT, refuse_newer
from trainstack.runs.model import Handle, State, Status, connect, held_back

_UNSENT = Status(State.QUEUED, "it is left for `pulumi up` to submit. If none is running, run it")


@dataclass
class Run:
    handle: Handle
    recorded: dict[str, Any] | None = None
    unsent: bool = False
    """Its job is another resource, which the state does not have yet."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """Those of its resource, among them `spec` and `scheduling`."""
    sweep: str | None = None
    point: dict[str, Any] = field(default_factory=dict)
    """Its values in that sweep."""
    queue: str | None = None
    """Its key in the stack."""
    after: Sequence["Run"] = ()
    """The runs for which `pulumi up` holds it back."""
    _recent: dict[str, Any] = field(default_factory=dict, compare=False)

    def status(self) -> Status:
        held = held_back({run.handle.run: run.recent_status() for run in self.after})
        if not self.handle.fingerprint:
            return held or _UNSENT
        seen = connect(self.handle.site).observe(self.handle).or_recorded(self.recorded)
        if held:
            return (
                replace(seen, reason=f"an earlier version; the new one is {held.summary()}")
                if seen.state.live
                else held
            )
        return _UNSENT if (self.unsent and seen.state is State.LOST) or (self.after and seen.withdrawn) else seen

    def recent_status(self) -> Status:
        """Each point of a sweep asks about the same runs."""
        if time.monotonic() - self._recent.get("at", -math.inf) > 1:
            self._recent.update(status=self.status(), at=time.monotonic())
        found: Status = self._recent["status"]
        return found


def pulumi(*arguments: str) -> str:
    program = shutil.which("pulumi") or shutil.which("pulumi", path=os.path.dirname(sys.executable))
    if program is None:
        raise TrainstackError("There is no `pulumi` on PATH. Install it with `trainstack install-pulumi`.")
    done = subprocess.run(
        [program, *arguments, "--non-interactive"],
        cwd=require_project_file(Path.cwd()).parent,
        env=os.environ | {"PULUMI_SKIP_UPDATE_CHECK": "true"},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise TrainstackError(f"Pulumi could not read the stack: {done.stderr.strip().removeprefix('error: ')}")
    return done.stdout


def deployed_runs(stack: str | None) -> dict[str, Run]:
    exported = json.loads(pulumi("stack", "export", *(["--stack", stack] if stack else [])))
    resources = (exported["deployment"] or {}).get("resources") or []
    ours = [each for each in resources if each["type"].startswith("trainstack:") and each.get("custom")]
    for resource in ours:
        refuse_newer(resource["inputs"], STATE_FORMAT, "The stack's state")
    waits = [each.get("outputs", {}).get("statuses", {}) for each in ours if "jobs" in each["inputs"]]
    waited = {job: status for statuses in waits for job, status in statuses.items()}
    jobs = {each["id"].rpartition("/")[2] for each in resources if each["type"].endswith("Job") and "id" in each}
    runs: dict[str, Run] = {}
    for inputs, outputs in ((each["inputs"], each.get("outputs", {})) for each in ours if not each.get("delete")):
        if outputs.get("handle"):
            handle = Handle.load(outputs["handle"])
            unsent = "objects" in outputs and outputs["status"]["state"] == State.QUEUED and handle.id not in jobs
            runs.setdefault(handle.run, Run(handle, waited.get(handle.id, outputs["status"]), unsent, inputs))
    for ledger in (each["inputs"] for each in ours if each["type"] == "trainstack:index:Ledger"):
        _add_from_ledger(runs, ledger)
    return dict(sorted(runs.items()))


def _add_from_ledger(runs: dict[str, Run], ledger: dict[str, Any]) -> None:
    named: dict[str, list[Run]] = {}
    for name, entry in ledger["runs"].items():
        key, site = entry["run"], ledger["sites"][entry["site"]]["site"]
        # Submitted by an `up` that is still at work, or was killed.
        if key not in runs and (found := connect(site).find(name)):
            runs[key] = Run(replace(found, run=key))
        if key not in runs and "after" in entry:
            runs[key] = Run(Handle(site, name, key, "", "", entry["nodes"], entry["demand"].get("gpus", 0)))
        if run := runs.get(key):
            run.sweep, run.point = entry.get("sweep"), json.loads(entry.get("point", "{}"))
            run.queue = entry.get("queue")
            for alias in filter(None, [key, run.sweep]):
                named.setdefault(alias, []).append(run)
    for entry in ledger["runs"].values():
        if "after" in entry and not entry["frozen"]:
            runs[entry["run"]].after = [run for name in entry["after"] for run in named.get(name, [])]


def choose(runs: dict[str, Any], name: str | None) -> dict[str, Any]:
    """A sweep's name chooses its points."""
    if name is None or name in runs:
        return runs if name is None else {name: runs[name]}
    if points := {key: run for key, run in runs.items() if key.startswith(f"{name}/")}:
        return points
    raise TrainstackError(f"The stack has no run `{name}`. {suggest(name, runs, 'runs')}")
