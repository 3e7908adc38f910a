"""Rewords pydantic's errors for someone who is looking at a stack file."""

import re
from typing import Any

from pydantic_core import ErrorDetails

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
    """The error's place, its message, and the value to show with it."""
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
