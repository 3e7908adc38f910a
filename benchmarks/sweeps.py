"""Previews of 100 and 1,000 runs against an empty program."""

import sys
import tempfile
from pathlib import Path

from benchmarks.comparing import compare, medians
from benchmarks.preview import new_project


def _sweep(runs: int) -> dict[str, object]:
    keys = {"code": "src", "script": "probe.py", "args": ["--seed", "${{ seed }}"], "gpus": 1, "time_limit": "1h"}
    return keys | {"sweep": {"seed": list(range(runs))}}


def previews(folder: Path) -> bool:
    projects = {name: new_project(folder, name) for name in ("empty", "100 runs", "1000 runs")}
    projects["empty"].write_program("")
    for runs in (100, 1000):
        config = {"target": {"emulate_gpus": 2}, "queues": {"q": {"gpus": 2}}}
        projects[f"{runs} runs"].write_config(config | {"runs": {"train": _sweep(runs) | {"queue": "q"}}})
    seconds = medians({name: project.preview for name, project in projects.items()}, rounds=3)
    return all([compare(seconds, "1000 runs", "empty", 8), compare(seconds, "1000 runs", "100 runs", 10)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(not previews(Path(name)))
