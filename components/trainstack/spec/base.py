"""The base of every model: forgiving about the spelling of keys, strict about their meaning."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, ValidationError, ValidationInfo, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from trainstack.common.errors import Location, suggest
from trainstack.spec.messages import explain


class Conflict(NamedTuple):
    """A rule that several keys break together. It is reported at the first of them that was given."""

    keys: tuple[str, ...]
    message: str


def snake_case(key: object) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", str(key)).replace("-", "_").lower()


def value_of(key: str, keys: Mapping[Any, Any]) -> Any:
    """In whichever spelling it was written."""
    return next((value for written, value in keys.items() if snake_case(written) == key), None)


def _error(location: Location, message: str, value: Any) -> InitErrorDetails:
    return {"type": PydanticCustomError("spec", "{text}", {"text": message}), "loc": location, "input": value}


class Model(BaseModel):
    """Reports unknown keys, bad values and conflicts between keys in one pass. An empty value is a missing key."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)

    def conflicts(self) -> Iterator[Conflict]:
        yield from ()

    @model_validator(mode="wrap")
    @classmethod
    def _report_everything(cls, data: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        if not isinstance(data, Mapping):
            return handler(data)
        known, errors = cls._sort_keys(data)
        bad: set[str | int] = set()
        try:
            model: Self | None = handler(known)
        except ValidationError as failure:
            errors += [_error(*explain(error)) for error in failure.errors()]
            bad = {error["loc"][0] for error in failure.errors() if error["loc"]}
            model = _attempt(handler, {key: value for key, value in known.items() if key not in bad})
        for keys, message in model.conflicts() if model else ():
            if bad.isdisjoint(keys):
                key = next((key for key in keys if key in known), None)
                errors.append(_error((key,), message, known[key]) if key else _error((), message, None))
        if info.context is not None:
            info.context[cls] = model
        if errors or model is None:
            raise ValidationError.from_exception_data(cls.__name__, errors, hide_input=True)
        return model

    @classmethod
    def _sort_keys(cls, data: Mapping[Any, Any]) -> tuple[dict[str, Any], list[InitErrorDetails]]:
        known: dict[str, Any] = {}
        errors = []
        for written, value in data.items():
            key = snake_case(written)
            if key not in cls.model_fields:
                # The value is withheld: under a misspelt `secrets` it would be a secret.
                errors.append(_error((str(written),), f"unknown key. {suggest(key, cls.model_fields, 'keys')}", None))
            elif key in known:
                errors.append(_error((str(written),), f"`{key}` is given twice, in two spellings. Keep one.", None))
            elif value is not None:
                known[key] = value
        return known, errors


def _attempt(handler: ModelWrapValidatorHandler[Any], data: dict[str, Any]) -> Any:
    try:
        return handler(data)
    except ValidationError:
        return None
