"""Reads a stack's runs from Pulumi's state, with commands that take no lock."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainstack.errors import TrainstackError, suggest
from trainstack.files import require_project_file
from trainstack.formats import STATE_FORMAT, refuse_newer
from trainstack.targets.client import Handle, State, Status, connect


@dataclass(frozen=True)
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

    def status(self) -> Status:
        seen = connect(self.handle.site).observe(self.handle).or_recorded(self.recorded)
        return (
            Status(State.QUEUED, "`pulumi up` has not submitted it yet")
            if self.unsent and seen.state is State.LOST
            else seen
        )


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
    resources = exported["deployment"].get("resources") or []
    ours = [each for each in resources if each["type"].startswith("trainstack:") and each.get("custom")]
    for resource in ours:
        refuse_newer(resource["inputs"], STATE_FORMAT, "The stack's state")
    waited = {each["inputs"]["job"]["id"]: each["outputs"]["status"] for each in ours if "until" in each["inputs"]}
    jobs = {each["id"].rpartition("/")[2] for each in resources if each["type"].endswith("Job") and "id" in each}
    runs: dict[str, Run] = {}
    for inputs, outputs in ((each["inputs"], each.get("outputs", {})) for each in ours if not each.get("delete")):
        if outputs.get("handle"):
            handle = Handle.load(outputs["handle"])
            unsent = "objects" in outputs and outputs["status"]["state"] == State.QUEUED and handle.id not in jobs
            runs.setdefault(handle.run, Run(handle, waited.get(handle.id, outputs["status"]), unsent, inputs))
    for ledger in (each["inputs"] for each in ours if each["type"] == "trainstack:index:Ledger"):
        for name, entry in ledger["runs"].items():
            # Submitted by an `up` that is still at work, or was killed.
            if entry["run"] not in runs and (found := connect(ledger["sites"][entry["site"]]["site"]).find(name)):
                runs[entry["run"]] = Run(replace(found, run=entry["run"]))
    return dict(sorted(runs.items()))


def choose(runs: dict[str, Any], name: str | None) -> dict[str, Any]:
    if name is not None and name not in runs:
        raise TrainstackError(f"The stack has no run `{name}`. {suggest(name, runs, 'runs')}")
    return runs if name is None else {name: runs[name]}
