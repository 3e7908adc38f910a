"""Turns what the user wrote into a model and a list of problems."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from trainstack.common.errors import Location, Problem
from trainstack.spec.base import Model, explain

M = TypeVar("M", bound=Model)


def parse(model: type[M], data: Any, path: Location) -> tuple[M | None, list[Problem]]:
    """Validates `data`, and returns the model and the problems, located under `path`.

    If there are problems, the model has only the valid keys, so that later checks can still report on those. It is None
    if no model can be made from them.
    """
    salvaged: dict[type[Model], Any] = {}
    try:
        return model.model_validate({} if data is None else data, context=salvaged), []
    except ValidationError as failure:
        return salvaged.get(model), [Problem(*explain(error)).under(*path) for error in failure.errors()]


def options(model: type[M], written: Mapping[str, Any]) -> M:
    """Parses a scheduler's options, and drops the invalid ones. The target's own checks report those."""
    return parse(model, written, ())[0] or model()
