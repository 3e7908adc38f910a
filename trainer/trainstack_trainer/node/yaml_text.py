"""Writes JSON values as YAML. JSON itself will not do: PyYAML reads its `1e-08` as text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

_SPECIAL_WORDS = {"yes", "no", "on", "off", "true", "false", "null"}


def yaml_text(document: Mapping[str, Any]) -> str:
    return "".join(f"{line}\n" for line in _lines(document))


def _lines(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        items = [(f"{_text(key)}:", item) for key, item in value.items()]
    else:
        items = [("-", item) for item in value]
    for lead, item in items:
        if isinstance(item, (Mapping, list)) and item:
            yield lead
            yield from (f"  {line}" for line in _lines(item))
        else:
            yield f"{lead} {_scalar(item)}"


def _scalar(value: Any) -> str:
    if isinstance(value, str):
        return _text(value)
    text = json.dumps(value)
    return text.replace("e", ".0e") if isinstance(value, float) and "." not in text else text


def _text(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text) and text.lower() not in _SPECIAL_WORDS:
        return text
    # Python's escapes are all YAML's too, and unlike JSON's they keep a character beyond U+FFFF whole.
    return '"' + text.encode("unicode_escape").decode("ascii").replace('"', '\\"') + '"'
