"""python -m benchmarks.soak local|slurm|kubeflow [--kills N] [--seed S]"""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.soak import processes
from benchmarks.soak.faults import VICTIMS, Faults
from benchmarks.soak.scenarios import Changes, Findings, Training
from benchmarks.soak.stages import STAGES

_KILLS = {"local": 50, "slurm": 30, "kubeflow": 24}


def play(scenario: type[Changes | Training], target: str, faults: Faults, findings: Findings) -> None:
    """The folder of a scenario that finds something is kept."""
    folder, before = Path(tempfile.mkdtemp(prefix="trainstack-soak-")), Counter(findings.faults())
    stage = STAGES[target](folder)
    print(f"{scenario.__name__} in {folder}, after {faults.kills.total()} kills", flush=True)
    with stage.disk.mounted(), stage.bed:
        try:
            scenario(stage, faults, findings).play()
        finally:
            for process in processes.marked(stage.mark):
                processes.kill(process)
        if found := Counter(findings.faults()) - before:
            print(*found, sep="\n", flush=True)
            shutil.copytree(stage.disk.path, folder / "disk")
            return
    shutil.rmtree(folder)


def report(faults: Faults, findings: Findings) -> None:
    each = ", ".join(f"{victim} {faults.kills[victim]}" for victim in VICTIMS)
    print(f"kills: {faults.kills.total()} ({each}); full disks: {faults.fills}; ranks resumed: {findings.resumes}")
    print(f"Pulumi's own plugins that outlived it: {findings.plugins_left}")
    for title in ("duplicates", "orphans", "lost_checkpoints", "stuck"):
        found = getattr(findings, title)
        print(f"{title.replace('_', ' ')}: {len(found)}", *found, sep="\n  ")


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak")
    parser.add_argument("target", choices=STAGES)
    parser.add_argument("--kills", type=int, help=f"at least so many; default: {_KILLS}")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    faults, findings = Faults(arguments.seed, arguments.kills or _KILLS[arguments.target]), Findings()
    started = time.monotonic()
    play(Training, arguments.target, faults, findings)
    while faults.kills.total() < faults.wanted and not findings.stuck:
        play(Changes, arguments.target, faults, findings)
    print(f"{arguments.target}, seed {arguments.seed}, {time.monotonic() - started:.0f} s")
    report(faults, findings)
    return not findings.faults() and faults.kills.total() >= faults.wanted


if __name__ == "__main__":
    sys.exit(not main())
