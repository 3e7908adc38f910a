"""Turns what the user wrote into a model and a list of problems."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from trainstack.common.errors import Location, Problem
from trainstack.spec.base import Model, explain

M = TypeVar("M", bound=Model)


def parse(model: type[M], data: Any, path: Location) -> tuple[M | None, list[Problem]]:
    """With problems, the model holds only the keys that were right, so that later checks can still look at those."""
    salvaged: dict[type[Model], Any] = {}
    try:
        return model.model_validate({} if data is None else data, context=salvaged), []
    except ValidationError as failure:
        return salvaged.get(model), [Problem(*explain(error)).under(*path) for error in failure.errors()]


def options(model: type[M], written: Mapping[str, Any]) -> M:
    """As much of a scheduler's options as is right. The target's checks report the rest."""
    return parse(model, written, ())[0] or model()
