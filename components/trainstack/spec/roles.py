"""What a key declares about itself, as `Annotated` metadata on its field.

Planning, the components and the generated types read these marks, so no other file keeps a list of keys.
"""

import functools
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from pydantic import BaseModel


class Role(Enum):
    """What a change of a run's key does. Every key of a run declares a role, and a few have the first two."""

    IDENTITY = auto()
    """The key is in the fingerprint, so a change makes a new run."""
    SCHEDULING = auto()
    """The key is in `RunPlan.scheduling()`, so a change applies to the same run, in the same folder."""
    NEXT_JOB = auto()
    """The key is in `RunPlan.next_job()`. A change is recorded and touches no job, and the run's next job gets it."""
    NEITHER = auto()
    """The key is in none of these. A target may still render it into its request, as it does its own options."""


class Trait(Enum):
    """How a key's value is read."""

    DERIVED = auto()
    """Planning records something computed from the value, such as a folder's digest, and not the value itself.

    Such a key also needs a line in `planning.identity.computation` or in `RunPlan.scheduling`.
    """
    TEXT = auto()
    """The value is passed on as text, so preview warns if YAML has read `3.10` as the number 3.1."""
    PLACEHOLDERS = auto()
    """`${{ name }}` is substituted in the value, so the storages and runs that it names are checked."""
    NO_PLACEHOLDERS = auto()
    """`${{ name }}` is refused, because a user might expect it to be substituted here."""


IDENTITY, SCHEDULING, NEXT_JOB, NEITHER = Role.IDENTITY, Role.SCHEDULING, Role.NEXT_JOB, Role.NEITHER
DERIVED, TEXT = Trait.DERIVED, Trait.TEXT
PLACEHOLDERS, NO_PLACEHOLDERS = Trait.PLACEHOLDERS, Trait.NO_PLACEHOLDERS


@dataclass(frozen=True, eq=False)
class Late:
    """The key may be a Pulumi Output, whose value is known only later."""

    stand_in: Any = None
    """The value with which the stack is planned until then."""
    may_be_secret: bool = False
    """For a setting of a target that only says how it is reached. It then stays a secret in Pulumi's state."""


@dataclass(frozen=True)
class Shorthand:
    """A further type that a validator accepts for a value. `make docs` adds it to the generated TypedDicts."""

    annotation: Any


@functools.cache
def keys_with(model: type[BaseModel], mark: Role | Trait, *, unless: Trait | None = None) -> tuple[str, ...]:
    """The model's keys that have `mark` and do not have `unless`, in the order of its fields."""
    fields = model.model_fields.items()
    return tuple(key for key, field in fields if mark in field.metadata and unless not in field.metadata)


def stand_ins(model: type[BaseModel]) -> dict[str, Any]:
    """The model's keys that may be Outputs, each with its stand-in."""
    fields = model.model_fields.items()
    return {key: mark.stand_in for key, field in fields for mark in field.metadata if isinstance(mark, Late)}


def secret_keys(model: type[BaseModel]) -> list[str]:
    """The model's keys that may be secret Outputs."""
    fields = model.model_fields.items()
    return [key for key, field in fields for mark in field.metadata if isinstance(mark, Late) and mark.may_be_secret]
