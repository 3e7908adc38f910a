"""The base class of every model, and the wording of its validation errors.

Keys may be written in snake_case, camelCase or kebab-case. Unknown keys are errors.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, ValidationError, ValidationInfo, model_validator
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from trainstack.common.errors import Location, suggest

_WORDING = {
    "missing": "this key is needed. Add it.",
    "int_parsing": "expected a whole number.",
    "int_type": "expected a whole number.",
    "int_from_float": "expected a whole number.",
    "float_parsing": "expected a number.",
    "float_type": "expected a number.",
    "finite_number": "expected a finite number.",
    "bool_parsing": "expected true or false.",
    "bool_type": "expected true or false.",
    "dict_type": "expected keys with values, as in {{key: value}}.",
    "model_type": "expected keys with values, as in {{key: value}}.",
    "tuple_type": "expected a list, as in [a, b].",
    "string_type": "expected text. Put it in quotes.",
    "string_too_short": "this is empty. Give it a value, or remove the key.",
    "greater_than": "expected more than {gt:g}.",
    "greater_than_equal": "expected {ge:g} or more.",
    "less_than_equal": "expected at most {le:,.0f}.",
}


def explain(error: ErrorDetails) -> tuple[Location, str, Any]:
    """Rewords one of pydantic's errors for a stack file's author. Returns its path, message and value to show."""
    kind, context = error["type"], error.get("ctx", {})
    location = tuple(part for part in error["loc"] if part != "[key]")
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        message = f"unknown choice. {suggest(str(error['input']), choices, 'choices')}"
    elif kind == "string_type" and error["input"] is None:
        message = 'this is empty. Remove it, or write "" for empty text.'
    elif kind == "value_error":
        message = str(context["error"])
    else:
        message = _WORDING[kind].format(**context) if kind in _WORDING else error["msg"]
    # A mapping is not shown: there may be secrets somewhere inside it.
    return location, message, None if _holds_mapping(error["input"]) else error["input"]


def _holds_mapping(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list | tuple) and any(map(_holds_mapping, value)))


class Conflict(NamedTuple):
    """A violation of a rule that involves several keys. It is reported at the first of `keys` that the user gave."""

    keys: tuple[str, ...]
    message: str


def snake_case(key: object) -> str:
    return _snake_case(str(key))


@functools.lru_cache(maxsize=4096)  # Every point of a sweep has the same keys.
def _snake_case(text: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", text).replace("-", "_").lower()


def value_of(key: str, keys: Mapping[Any, Any]) -> Any:
    """The value of a key, in whichever spelling the user wrote it. None if it is missing."""
    return next((value for written, value in keys.items() if snake_case(written) == key), None)


def _error(location: Location, message: str, value: Any) -> InitErrorDetails:
    return {"type": PydanticCustomError("spec", "{text}", {"text": message}), "loc": location, "input": value}


class Model(BaseModel):
    """Reports unknown keys, bad values and conflicts between keys in one pass. An empty value is a missing key."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)

    example: ClassVar[str | None] = None
    """What to show someone who gave a single value in place of the keys, as in `resume: true`."""

    def conflicts(self) -> Iterator[Conflict]:
        """Yields the violations of rules that involve several keys. Subclasses override it."""
        yield from ()

    @classmethod
    def place_of(cls, key: str, beside: Mapping[Any, Any]) -> str | None:
        """Where a key that is unknown here belongs, if that is the section above or below. Subclasses override it."""
        return None

    @model_validator(mode="wrap")
    @classmethod
    def _report_everything(cls, data: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        if not isinstance(data, Mapping):
            if cls.example and not isinstance(data, cls):
                raise ValueError(f"expected keys with values, as in {cls.example}.")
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
        """Returns the known keys in snake_case, without those set to None, and errors for the other keys."""
        known: dict[str, Any] = {}
        errors = []
        for written, value in data.items():
            key = snake_case(written)
            if key not in cls.model_fields:
                place = cls.place_of(key, data)
                hint = f"It belongs {place}." if place else suggest(key, cls.model_fields, "keys")
                # The value is withheld: under a misspelt `secrets` it would be a secret.
                errors.append(_error((str(written),), f"unknown key. {hint}", None))
            elif key in known:
                errors.append(_error((str(written),), f"`{key}` is given twice, in two spellings. Keep one.", None))
            elif value is not None:
                known[key] = value
        return known, errors


def _attempt(handler: ModelWrapValidatorHandler[Any], data: dict[str, Any]) -> Any:
    """Validates the data, and returns None if it is invalid."""
    try:
        return handler(data)
    except ValidationError:
        return None
