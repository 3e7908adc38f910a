"""How the provider and the command line reach a target, as its settings give it and Pulumi's state keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from trainstack.common.records import SECRET, UNKNOWN, Document, Record, Secret


@dataclass(frozen=True)
class Connection:
    """Which scheduler a run goes to, and how it is reached. Each target reads the values into a record of its own."""

    values: Mapping[str, Any] = field(repr=False)

    @property
    def kind(self) -> str:
        return str(self.values["kind"])

    @property
    def is_known(self) -> bool:
        return UNKNOWN not in self.values.values()

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Self:
        return cls(dict(stored))

    def dump(self) -> Document:
        return {key: Secret(value) if is_file_content(value) else value for key, value in self.values.items()}


def is_file_content(value: object) -> bool:
    """Whether a connection's value is a YAML or JSON file itself, and not a path. It may hold credentials."""
    return isinstance(value, str) and ("\n" in value or value.lstrip().startswith("{"))


@dataclass(frozen=True)
class JournalLocation(Record):
    """Where the journal may be kept, for a scheduler that has no place of its own for it."""

    folder: str | None = None
    """A folder as the nodes see it, which lies on `mount`."""
    mount: str | None = None
    bucket: Mapping[str, Any] | None = None
    prefix: str | None = None
    keys: Mapping[str, str] | None = field(default=None, repr=False, metadata=SECRET)
