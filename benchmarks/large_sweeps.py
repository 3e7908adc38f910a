"""How `up`, an unchanged `up`, `status` and `destroy` grow with a sweep's size, and how much memory they take.

The argument is `local`, `slurm` or `kubeflow`, and any further ones are the sizes. Each command is the one that a user
types, with its preview. On Slurm, `up` is also compared with a loop of bare `sbatch`.
"""

import contextlib
import itertools
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.comparing import compare
from tests.harness.beds import BEDS
from tests.harness.project import Project, isolated_environment
from tests.harness.slurm_bed import slurm

_SIZES = {"local": (100, 1000, 10_000), "slurm": (100, 1000), "kubeflow": (25, 50, 100)}
_COMMANDS = ("up", "unchanged up", "status", "destroy")
_AGAINST_SBATCH = 400
_HELD_BACK = "now+1hour"


@dataclass
class Figures:
    seconds: dict[str, float] = field(default_factory=dict)
    peak_mb: float = 0
    """Of trainstack's processes together: the program, the provider, the command line and the local scheduler's."""
    peak_with_pulumi_mb: float = 0
    after_up_mb: float = 0


class Meter:
    """Adds up the resident memory of the processes that have a project's TRAINSTACK_HOME, but for the workers."""

    def __init__(self, project: Project) -> None:
        self._home = project.environment["TRAINSTACK_HOME"]
        self._belongs: dict[psutil.Process, bool] = {}

    def megabytes(self) -> tuple[float, float]:
        """Ours, and Pulumi's own."""
        ours = pulumis = 0.0
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process not in self._belongs and time.time() - process.create_time() > 0.2:
                    self._belongs[process] = process.environ().get("TRAINSTACK_HOME") == self._home
                if self._belongs.get(process):
                    size = process.memory_info().rss / 1e6
                    ours += size if process.name().startswith(("python", "trainstack")) else 0
                    pulumis += size if process.name().startswith("pulumi") else 0
        return ours, pulumis

    @contextlib.contextmanager
    def watching(self, figures: Figures) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.25):
                ours, pulumis = self.megabytes()
                figures.peak_mb = max(figures.peak_mb, ours)
                figures.peak_with_pulumi_mb = max(figures.peak_with_pulumi_mb, ours + pulumis)

        (thread := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _timed(command: Callable[[], object]) -> float:
    started = time.perf_counter()
    command()
    return time.perf_counter() - started


def measure(kind: str, points: int) -> Figures:
    """One point runs and the others wait, so that the jobs do not take the cores from the commands."""
    with tempfile.TemporaryDirectory() as name, BEDS[kind](Path(name)) as bed:
        project = Project(bed.folder / "bench", isolated_environment(bed.folder) | bed.environment, bed)
        project.create()
        run = {"code": "src", "command": ["sleep", "1h", "${{ n }}"], "gpus": 1, "sweep": {"n": list(range(points))}}
        if kind == "slurm":
            project.write({"train": run | {"slurm": {"directives": {"begin": _HELD_BACK}}}})
        else:
            project.write({"train": run | {"queue": "q"}}, queues={"q": {"gpus": 1}})
        figures, meter = Figures(), Meter(project)
        with meter.watching(figures):
            figures.seconds["up"] = _timed(lambda: project.pulumi("up", "--yes"))
            time.sleep(1)
            figures.after_up_mb = meter.megabytes()[0]
            figures.seconds["unchanged up"] = _timed(lambda: project.pulumi("up", "--yes", "--expect-no-changes"))
            figures.seconds["status"] = _timed(lambda: project.trainstack("status"))
            states = [each["state"] for each in project.status().values()]
            figures.seconds["destroy"] = _timed(lambda: project.pulumi("destroy", "--yes"))
        if len(states) != points or set(states) - {"queued", "running"} or bed.objects():
            sys.exit(f"The {points} points were not all live, or not all removed.")
    times = "; ".join(f"{command} {seconds:.1f} s" for command, seconds in figures.seconds.items())
    memory = f"{figures.peak_mb:.0f} MB at most, {figures.peak_with_pulumi_mb:.0f} MB with Pulumi"
    print(f"{points} points: {times}; {memory}, {figures.after_up_mb:.0f} MB after `up`", flush=True)
    return figures


def against_sbatch() -> bool:
    jobs: list[str] = []
    words = "sbatch", "--parsable", f"--begin={_HELD_BACK}", "--wrap=true"
    seconds = {"up": measure("slurm", _AGAINST_SBATCH).seconds["up"]}
    seconds["bare sbatch"] = _timed(lambda: jobs.extend(slurm(*words).strip() for _ in range(_AGAINST_SBATCH)))
    slurm("scancel", *jobs)
    return compare(seconds, "up", "bare sbatch", 5)


def main(kind: str, *chosen: str) -> bool:
    figures = {points: measure(kind, points) for points in tuple(map(int, chosen)) or _SIZES[kind]}
    if kind == "kubeflow":  # Its growth is only reported.
        return True
    met = []
    for (few, many), command in itertools.product(itertools.pairwise(figures), _COMMANDS):
        seconds = {f"{command} of {points}": figures[points].seconds[command] for points in (many, few)}
        met.append(compare(seconds, *seconds, target=1.2 * many / few))
    if kind == "slurm":
        return against_sbatch() and all(met)
    largest = figures[max(figures)]
    is_small = largest.peak_mb < 1000 and largest.after_up_mb < 100
    print(f"Under 1 GB, and under 100 MB after `up`: {'met' if is_small else 'MISSED'}")
    return is_small and all(met)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:] or ["local"]))
