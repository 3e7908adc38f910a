"""What a key declares about itself, as `Annotated` metadata on its field."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel


@dataclass(frozen=True)
class Late:
    """The key may be a Pulumi Output, whose value is known only later."""

    stand_in: Any = None
    """The value with which the stack is planned until then."""


def stand_ins(model: type[BaseModel]) -> dict[str, Any]:
    """The model's keys that may be Outputs, each with its stand-in."""
    fields = model.model_fields.items()
    return {key: mark.stand_in for key, field in fields for mark in field.metadata if isinstance(mark, Late)}
