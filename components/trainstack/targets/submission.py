"""Jobs that our own provider submits, and the rule for when one is started again."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from trainstack.common.units import parse_duration
from trainstack.runs.model import Client, Handle, State, Status


@dataclass(frozen=True)
class Submission:
    handle: Handle
    ledger: str
    claim: str
    """The resource that answers for the job. When another adopts it, deleting the first leaves the job alone."""
    scheduling: Mapping[str, Any]
    request: str
    """What the target's renderer made."""
    secrets: Mapping[str, str] = field(repr=False)
    extras: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What other resources hand to the job, such as its snapshot. A change in these changes no job."""


class SubmittingClient(Client):
    def rehearse(self, job: Submission, warn: Callable[[str], None], previewing: bool) -> None:
        """Raises if the scheduler says that the job could never start. It changes nothing."""

    @abstractmethod
    def apply(self, job: Submission, previous: Submission | None) -> None:
        """Submits, adopts, changes, suspends or resumes the job. `previous` is what the state has, if anything."""


def time_limit(scheduling: Mapping[str, Any]) -> float:
    return parse_duration(scheduling["time_limit"]) if "time_limit" in scheduling else float("inf")


def continuations(scheduling: Mapping[str, Any]) -> int:
    return int(scheduling.get("slurm", {}).get("continuations", 0))


def should_resume(status: Status, before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """A run that ended badly stays so until it is given more to work with."""
    if status.withdrawn or status.state is State.SUSPENDED or (before["suspend"] and status.state.unsuccessful):
        return True
    more = any(measure(after) > measure(before) for measure in (itemgetter("retries"), time_limit, continuations))
    return status.state.unsuccessful and more
