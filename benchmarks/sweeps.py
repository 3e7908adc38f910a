"""Previews of 100 and 1,000 runs against an empty program. With `slurm`, submitting 100 runs to the test bed."""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.comparing import compare, medians
from benchmarks.preview import new_project
from tests.harness.project import Project, isolated_environment
from tests.harness.slurm_bed import SlurmBed, slurm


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


def submissions(folder: Path) -> bool:
    """The jobs are held back, so that they do not take the cores from `up`."""
    with SlurmBed(folder) as bed:
        project = Project(folder / "bench", isolated_environment(folder) | bed.environment, bed)
        project.create()
        project.write({"train": _sweep(100) | {"slurm": {"directives": {"begin": "now+1hour"}}}})
        started = time.perf_counter()
        project.up()
        ours = (time.perf_counter() - started) / len(bed.jobs())
        started = time.perf_counter()
        plain = [slurm("sbatch", "--parsable", "--begin=now+1hour", "--wrap=true").strip() for _ in range(100)]
        bare = (time.perf_counter() - started) / len(plain)
        slurm("scancel", *plain)
    verdict = "met" if ours <= 0.2 else "MISSED"
    print(f"a run: {ours:.3f} s; bare sbatch: {bare:.3f} s; {ours / bare:.1f}x (0.2 s: {verdict})")
    return ours <= 0.2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(not (submissions if "slurm" in sys.argv else previews)(Path(name)))
