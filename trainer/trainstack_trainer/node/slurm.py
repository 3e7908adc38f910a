"""What the launcher does only as a task of our batch script."""

from __future__ import annotations

import contextlib
import os
import time

from . import records
from .manifest import Manifest
from .records import Record


def enter_step() -> str:
    """Returns the path of the file through which the run is told to stop, or "" if this is not such a task."""
    stop_file = os.environ.pop("TRAINSTACK_STOP_FILE", "")
    if stop_file and (cpus := os.environ.get("SLURM_CPUS_ON_NODE")):
        # Scripts size their loaders by this, and Slurm does not set it for a step that takes all of a node's CPUs.
        os.environ.setdefault("SLURM_CPUS_PER_TASK", cpus)
    return stop_file


def await_other_nodes(manifest: Manifest, own: Record) -> None:
    """Lets the other nodes finish saving. `srun` ends them all as soon as one that was stopped exits."""
    deadline = time.monotonic() + manifest.stop_grace_seconds
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            found = records.read_records(manifest.output, manifest.fingerprint)
            states = {record.state for record in found if record.restart == own.restart and record.node != own.node}
            if "running" not in states or "failed" in states:
                return
            time.sleep(0.5)
