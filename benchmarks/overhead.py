"""What trainstack takes from a training run: the tiny Llama on two ranks, with a line of log for each step.

The run, with a `pulumi up` that waits for it, takes turns with the same two ranks started bare. The side that rests is
stopped, with all its processes.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.preview import new_project
from benchmarks.training import rank_environments
from tests.harness.local_bed import LocalBed
from tests.harness.waiting import eventually

_OPTIONS = {"workload": "llama", "steps": 1_000_000, "log_every": 1, "checkpoint_every": 0}
_TURNS, _TURN_SECONDS = 40, 1.0


class Side:
    def __init__(self, log: Path, processes: Sequence[psutil.Process]) -> None:
        self.log, self.processes = log, processes
        self._each(psutil.Process.suspend)

    def turn(self) -> None:
        self._each(psutil.Process.resume)
        time.sleep(_TURN_SECONDS)
        self._each(psutil.Process.suspend)

    def _each(self, step: Callable[[psutil.Process], None]) -> None:
        for process in self.processes:
            step(process)


def steps(log: Path) -> int:
    return log.read_text().count("step ") if log.exists() else 0


def cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    """From the scheduler's own nanoseconds, since ticks are too coarse."""
    threads = (path for each in processes for path in Path(f"/proc/{each.pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


@contextlib.contextmanager
def bare(folder: Path) -> Iterator[Side]:
    log, command = folder / "bare.log", [sys.executable, "-m", "trainstack_trainer", json.dumps(_OPTIONS)]
    with log.open("w") as stream, contextlib.ExitStack() as stack:
        ranks = [subprocess.Popen(command, env=env, stdout=stream) for env in rank_environments(str(folder / "bare"))]
        for rank in ranks:
            stack.callback(rank.kill)
        eventually(lambda: steps(log) > 50, "the bare ranks to warm up")
        yield Side(log, [psutil.Process(rank.pid) for rank in ranks])


def main(folder: Path) -> bool:
    project = new_project(folder, "bench")
    run = {"trainer": _OPTIONS, "processes_per_node": 2, "launcher": "direct", "wait": "completed"}
    project.write_config({"runs": {"a": run | {"output": str(folder / "out"), "env": {"OMP_NUM_THREADS": "1"}}}})
    with bare(folder) as plain, LocalBed(folder) as bed, contextlib.closing(project):
        up, log = psutil.Process(project.start_up().pid), folder / "out" / "logs" / "node-0.log"
        eventually(lambda: steps(log) > 50, "the run to warm up")
        (launcher,) = bed.processes("manifest.json")
        workers, attached = launcher.children(), [up, *up.children(recursive=True)]
        groups = {"workers": workers, "detached": [launcher, launcher.parent()], "attached": attached}
        ours = Side(log, [process for group in groups.values() for process in group])
        began = {name: cpu_seconds(group) for name, group in groups.items()}
        before = steps(ours.log), steps(plain.log)
        for turn in range(_TURNS):
            for side in (ours, plain) if turn % 2 else (plain, ours):
                side.turn()
        used = {name: cpu_seconds(group) - began[name] for name, group in groups.items()}
        peak = int(Path(f"/proc/{launcher.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
        ratio = (steps(ours.log) - before[0]) / (steps(plain.log) - before[1])
        for process in attached:
            process.resume()
    detached, waiting = (used[name] / used["workers"] for name in ("detached", "attached"))
    met = detached + waiting < 0.01 and peak < 30
    print(f"steps, of the bare ranks' on {os.cpu_count()} cores: {ratio:.1%}")
    print(f"CPU time, of the workers': {detached:.2%}, and {waiting:.2%} more while `up` waits")
    print(f"the node launcher's peak memory: {peak:.1f} MB (1% and 30 MB: {'met' if met else 'MISSED'})")
    return met


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(not main(Path(name)))
