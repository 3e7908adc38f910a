"""What the report knows of each run, and which point of a sweep is the best."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainstack.cli.report.chart import thinned
from trainstack.cli.state import Run
from trainstack.common.errors import count
from trainstack.runs.progress import History, Source, number, read_history
from trainstack.runs.status import State, Status
from trainstack.targets import connect

_KEPT_POINTS = 600


@dataclass(frozen=True)
class Result:
    name: str
    run: Run
    status: Status
    history: History
    seconds: float = 0
    """Of all its tries that could be timed."""
    partial: bool = False
    """It has run for longer than that."""

    @property
    def gpu_hours(self) -> float:
        return self.seconds * self.run.handle.gpus / 3600

    def final(self, metric: str) -> float | None:
        return number(self.status.metrics.get(metric))


def gather(name: str, run: Run) -> Result:
    status = run.status()
    history = read_history(connect(run.handle.connection), run.handle) if run.handle.output else History()
    return summarise(name, run, status, history, time.time())


def summarise(name: str, run: Run, status: Status, history: History, now: float) -> Result:
    if not history.losses:
        history.add(status.metrics)
    elif "loss" not in status.metrics:
        step, loss = history.losses[-1]
        status = replace(status, metrics={"step": step, "loss": loss, **status.metrics})
    elif (number(status.metrics.get("step")) or 0) > history.losses[-1][0] and history.source is Source.RELAY:
        history.add(status.metrics)  # The relay misses a run's last seconds.
    times = [each.seconds for each in history.tries]
    if times and times[-1] is None and status.state is State.RUNNING:
        times[-1] = max(0, now - history.tries[-1].started)
    has_run = bool(status.metrics) or status.state in (State.RUNNING, State.COMPLETED, State.FAILED, State.LOST)
    partial = None in times or bool(history.trouble) or (not times and has_run and bool(run.handle.output))
    history = replace(history, losses=thinned(history.losses, _KEPT_POINTS))
    return Result(name, run, status, history, sum(filter(None, times)), partial)


@dataclass(frozen=True)
class Best:
    result: Result
    metric: str
    rule: str


def best(points: Sequence[Result]) -> Best | None:
    """The best point of a sweep. Unfinished points count only while none has completed, as their loss is not final."""
    completed = [each for each in points if each.status.state is State.COMPLETED]
    going = [each for each in points if not each.status.state.unsuccessful]
    for candidates, when, among in ((completed, "final", "completed"), (going, "latest", "unfinished")):
        for metric, sign, extreme in (("loss", 1, "lowest"), ("accuracy", -1, "highest")):
            scored = [(sign * value, each) for each in candidates if (value := each.final(metric)) is not None]
            if scored:
                rule = f"the {extreme} {when} {metric} of {count(len(scored), f'{among} point')}"
                return Best(min(scored, key=lambda pair: pair[0])[1], metric, rule)
    return None
