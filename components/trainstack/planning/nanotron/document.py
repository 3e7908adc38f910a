"""Nested mappings, addressed by dotted paths."""

from collections.abc import Mapping
from typing import Any

Document = dict[str, Any]


def lookup(document: Any, path: str, default: Any = None) -> Any:
    """A null counts as missing, as it does for nanotron."""
    for key in path.split("."):
        document = document.get(key) if isinstance(document, Mapping) else None
    return default if document is None else document


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> Document:
    result = dict(base)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result


def with_values(base: Mapping[str, Any], values: Mapping[str, Any]) -> Document:
    result = dict(base)
    for path, value in values.items():
        for key in reversed(path.split(".")):
            value = {key: value}
        result = merged(result, value)
    return result


def stages(config: Document) -> list[Any]:
    found = config.get("data_stages")
    return found if isinstance(found, list) else []
