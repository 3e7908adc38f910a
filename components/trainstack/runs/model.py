"""What the provider and the command line ask of a scheduler."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from trainstack.common.errors import TrainstackError
from trainstack.common.names import job_id
from trainstack.targets import load
from trainstack_trainer.node import records


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUSPENDED = "suspended"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"

    @property
    def live(self) -> bool:
        return self in (State.QUEUED, State.RUNNING)

    @property
    def unsuccessful(self) -> bool:
        return self in (State.FAILED, State.CANCELLED, State.LOST)

    @property
    def ending(self) -> str:
        """For a sentence that starts with the run."""
        return {State.FAILED: "failed", State.CANCELLED: "was cancelled"}.get(self, f"is {self}")


@dataclass(frozen=True)
class Handle:
    """Finds a job, and the evidence that outlives it. It is kept in the state."""

    site: dict[str, Any]
    name: str
    run: str
    fingerprint: str
    output: str
    nodes: int
    gpus: int
    origin: str = ""
    """Which instance of the scheduler took the job, where the site alone does not tell."""
    generation: int = 0
    """Where a job cannot be changed: how often the run has been submitted anew."""
    suspended: bool = False
    """Where a suspended run has no job."""

    @property
    def id(self) -> str:
        return job_id(self.name, self.fingerprint, self.generation)

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{key.name: stored[key.name] for key in fields(cls) if key.name in stored})


@dataclass(frozen=True)
class Status:
    state: State
    reason: str = ""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    withdrawn: bool = False
    """Stopped by an update that did not finish, so that the run goes on if the stack still wants it."""
    stuck: bool = False
    """Queued for a reason that waiting is not likely to cure."""

    def or_recorded(self, recorded: Mapping[str, Any] | None) -> "Status":
        """An end that was once seen stays true when the scheduler and the folder no longer show it."""
        ended = recorded["state"] if recorded else None
        forgotten = self.state is State.LOST and ended in (State.COMPLETED, State.FAILED)
        bare = ended == State.COMPLETED and self.state in (State.SUSPENDED, State.COMPLETED) and not self.metrics
        if recorded and (forgotten or bare):
            metrics = recorded["metrics"] | ({"checkpoint": recorded["checkpoint"]} if recorded["checkpoint"] else {})
            return Status(State(recorded["state"]), recorded["reason"], metrics)
        return self

    def dump(self) -> dict[str, Any]:
        """For the state, where text that a run wrote does not belong: it could hold a secret."""
        metrics = {key: value for key, value in self.metrics.items() if _is_numeric(value)}
        checkpoint = str(self.metrics.get("checkpoint") or "")
        return {"state": self.state.value, "reason": self.reason, "metrics": metrics, "checkpoint": checkpoint}

    def summary(self) -> str:
        return ": ".join(filter(None, [self.state, self.detail()]))

    def detail(self) -> str:
        """The run's progress, and the first line of the reason for its state."""
        return "; ".join(filter(None, [self.progress(), self.reason.partition("\n")[0]]))

    def progress(self) -> str:
        """One line, such as `step 40/100, loss 2.31`."""
        numbers = {key: value for key, value in self.metrics.items() if isinstance(value, int | float)}
        parts = []
        if "step" in numbers:
            total = f"/{numbers.pop('steps')}" if "steps" in numbers else ""
            parts.append(f"step {numbers.pop('step')}{total}")
        shown = [key for key in ("loss", "accuracy") if key in numbers] or list(numbers)[:3]
        return ", ".join(parts + [f"{key} {numbers[key]:.4g}" for key in shown])


INTERRUPTED = Status(State.CANCELLED, "an update that did not finish had stopped it", withdrawn=True)


def held_back(before: Mapping[str, Status]) -> Status | None:
    """The status of a run that comes after these, unless all have completed."""
    for name, status in before.items():
        if status.state.unsuccessful:
            return Status(State.CANCELLED, f"it does not start, since `{name}` {status.state.ending}")
    waiting = [name for name, status in before.items() if status.state is not State.COMPLETED]
    more = f" and {len(waiting) - 1} more" * (len(waiting) > 1)
    return Status(State.QUEUED, f"waiting for `{waiting[0]}`{more}") if waiting else None


def _is_numeric(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_numeric, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) or value in ("nan", "inf", "-inf")


@dataclass(frozen=True)
class Occupant:
    """The job that is live under a run's name."""

    fingerprint: str
    ledger: str
    """Of the stack that submitted it. Two stacks of the same name, with a state each, differ in this alone."""


class Client(ABC):
    """Every method raises `Unreachable` if the scheduler does not answer, and may be repeated without harm."""

    poll_seconds = 0.05
    access: tuple[str, ...] = ()
    """Keys of the site that say how the scheduler is reached. A change in them moves no run."""

    def __init__(self, site: Mapping[str, Any]) -> None:
        self.site = site

    @abstractmethod
    def prepare(self) -> None:
        """Called when a stack first uses this site."""

    def origin(self) -> str:
        """Which instance of the scheduler this client reaches, if the site does not say. The scheduler is not asked."""
        return ""

    @abstractmethod
    def restarts(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
        """Whether a running job must stop and resume for this change of scheduling."""

    @abstractmethod
    def remove(self, handle: Handle, claim: str) -> None:
        """Stops the job, and returns when its resources are free."""

    @abstractmethod
    def observe(self, handle: Handle) -> Status: ...

    @abstractmethod
    def find(self, name: str) -> Handle | None:
        """The job of that name, for a run that the state does not know yet."""

    @abstractmethod
    def occupant(self, name: str) -> Occupant | None: ...

    @abstractmethod
    def withdraw(self, name: str, ledger: str) -> None:
        """Stops a run that has left the stack, and returns when its resources are free."""

    @abstractmethod
    def clear_stack(self, stack_id: str, ledger: str, keep: Collection[str]) -> None:
        """Removes whatever of the stack is still there, except the names in `keep`. Data is never removed."""

    def logs(self, handle: Handle, node: int, follow: bool) -> Iterator[bytes]:
        """Reads the node's log from the output folder."""
        path, position = records.log_path(handle.output, node), 0
        while True:
            more = follow and self.observe(handle).state.live
            while chunk := self.read_log(handle, path, position):
                position += len(chunk)
                yield chunk
            if chunk is None and not more:
                raise TrainstackError(self.no_log(handle, path))
            if not more:
                return
            time.sleep(max(0.25, self.poll_seconds))

    def relayed_log(self, handle: Handle) -> Iterator[bytes]:
        """What the scheduler has kept of node 0's output, with the metrics that the launcher relays in it."""
        return iter(())

    def read_log(self, handle: Handle, path: Path, start: int) -> bytes | None:
        """The next part, or None if there is no such file."""
        try:
            with path.open("rb") as stream:
                stream.seek(start)
                return stream.read(1 << 20)
        except FileNotFoundError:
            return None

    def no_log(self, handle: Handle, path: Path) -> str:
        status = self.observe(handle)
        last_lines = status.reason.splitlines()[1:]
        return "\n".join([f"There is no log at {path}. The run is {status.summary().rstrip('.')}.", *last_lines])


def connect(site: Mapping[str, Any]) -> Client:
    client: Client = load(site["kind"], "scheduler").CLIENT(site)
    return client


def place(site: Mapping[str, Any]) -> dict[str, Any]:
    """Which scheduler a site is, apart from the way to it."""
    return {key: value for key, value in site.items() if key not in connect(site).access}


def evidence(handle: Handle) -> Status:
    """What the output folder says of a job that no scheduler knows."""
    return with_metrics(judge_records(records.read_records(handle.output, handle.fingerprint)), handle)


def judge_records(found: Sequence[records.Record]) -> Status:
    if records.is_completed(found):
        return Status(State.COMPLETED)
    if failure := records.first_failure(found):
        return Status(State.FAILED, records.describe_failure(failure))
    return Status(State.LOST, "the job is gone, and left no result in its output folder")


def with_metrics(status: Status, handle: Handle) -> Status:
    return replace(status, metrics=records.latest_metrics(handle.output, handle.fingerprint))
