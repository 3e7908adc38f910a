"""`pulumi preview` with the policy pack against the same preview without it, for one run and for a sweep of 1,000."""

import sys
import tempfile
from pathlib import Path

from benchmarks.comparing import compare, medians
from benchmarks.preview import new_project

_FLAGS = ("--policy-pack", "policy", "--policy-pack-config", "policy/limits.json")


def measure(folder: Path, runs: int, rounds: int) -> bool:
    project = new_project(folder, f"runs-{runs}")
    run = {"queue": "q", "gpus": 1, "time_limit": "1h"}
    config = {
        "target": {"emulate_gpus": 2},
        "queues": {"q": {"gpus": 2}},
        "runs": {"a": run | {"trainer": {"workload": "llama", "seed": "${{ n }}"}, "sweep": {"n": list(range(runs))}}},
    }
    project.write_config(config)
    cases = {f"{runs} with policies": lambda: project.preview(*_FLAGS), "without": project.preview}
    return compare(medians(cases, rounds), *cases, target=1.3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(not all([measure(Path(name), 1, 11), measure(Path(name), 1000, 3)]))
