"""The records of the ledger: the one resource that lists a whole stack.

It is recorded before every job, so the policies see all of the stack before anything starts. It is deleted after them,
so it can stop a job that a killed `up` submitted and never recorded.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trainstack.common.records import Record, stored_as
from trainstack.planning.connection import Connection
from trainstack.planning.resource_request import Capacity, ResourceRequest
from trainstack.runs.model import STATE_FORMAT


@dataclass(frozen=True)
class LedgerTarget(Record):
    connection: Connection = field(metadata=stored_as("site"))
    stack: str
    """The stack's id on that scheduler."""


@dataclass(frozen=True)
class LedgerRun(Record):
    run: str
    target: str = field(metadata=stored_as("site"))
    """A key of `LedgerInputs.targets`."""
    resources: ResourceRequest = field(metadata=stored_as("demand"))
    kept: bool
    """Whether the program has told Pulumi to protect or retain it. A transform can still change that."""
    frozen: bool
    suspended: bool
    queue: str | None = None
    """The key of its queue in the stack."""
    sweep: str | None = None
    point: str | None = None
    """Its values in that sweep, as JSON."""
    after: tuple[str, ...] | None = None
    """For a run behind a gate, which has no resource until that opens: the runs and sweeps that it waits for."""
    nodes: int | None = None


@dataclass(frozen=True)
class LedgerQueue(Record):
    queue: str
    """Its key in the stack."""
    target: str = field(metadata=stored_as("site"))
    name: str
    """Its name on the scheduler."""
    capacity: Capacity
    kept: bool


@dataclass(frozen=True)
class LedgerInputs(Record):
    targets: Mapping[str, LedgerTarget] = field(default_factory=dict, metadata=stored_as("sites"))
    runs: Mapping[str, LedgerRun] = field(default_factory=dict)
    """By their names on the scheduler."""
    queues: Mapping[str, LedgerQueue] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)
    """For each object whose name the user chose, the key of the queue or storage that owns it."""
    complete: bool = True
    """False if the program may have stopped early, so that a run which is missing may not have been removed."""
    format: int = STATE_FORMAT

    def connection_of(self, name: str) -> Connection:
        return self.targets[self.runs[name].target].connection


@dataclass(frozen=True)
class LedgerOutputs(Record):
    id: str | None = field(default=None, metadata=stored_as("mark"))
    """Random, and written on every job. It tells this stack from another of the same name with a state of its own."""
    retained: tuple[str, ...] | None = None
    """The runs and queues that Pulumi dropped from the state without deleting them, and that `destroy` must leave."""
    forces: bool | None = None
    """Whether the stack's queues, claims and Secrets on Kubernetes take over fields that another writer has set.

    A ledger that an earlier release wrote lacks it until it next changes, so that an upgrade alone changes no object.
    """
