"""What only a stack file's own text can show to be wrong, since Pulumi changes it before the program sees it."""

import re
from collections.abc import Iterator
from typing import Any

from trainstack.errors import Location, Problem, holds_secret
from trainstack.spec.base import snake_case
from trainstack.stackfile.scalars import Typed, is_secure, key_text

_TEXT_KEYS = {"args", "command", "env", "python", "image", "packages", "code", "workdir", "output", "owner"}


def pitfalls(value: Any, path: Location) -> Iterator[Problem]:
    """`path` starts with the section."""
    key = snake_case(path[2] if path[0] == "runs" and len(path) > 2 else path[1] if len(path) > 1 else "")
    takes_secret = key == "secrets" or (path[0] == "target" and holds_secret(path))
    if is_secure(value):
        if not takes_secret:
            yield Problem(path, "a secret here would be shown and stored in the clear. Move it to `secrets`.")
    elif isinstance(value, dict):
        yield from _keys(value, path)
        for name, item in value.items():
            yield from pitfalls(item, (*path, key_text(name)))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from pitfalls(item, (*path, index))
    elif (isinstance(value, Typed) and value.value is None) or (path[-1] == "name" and isinstance(path[-2], int)):
        return
    elif takes_secret:
        message = "this secret stands in the file in the clear. Set it with `pulumi config set --secret --path`."
        yield Problem(path, message, warning=True)
    elif isinstance(value, Typed) and _changes_meaning(value, key):
        read = value.text if value.is_switch else f"the number {value.text}"
        yield Problem(path, f"Pulumi reads {value} as {read}. To pass it as typed, put it in quotes.", warning=True)


def _keys(mapping: dict[Any, Any], path: Location) -> Iterator[Problem]:
    seen: dict[str, Any] = {}
    for key in mapping:
        text = key_text(key)
        if (other := seen.setdefault(text, key)) != key:
            yield Problem(path, f"Pulumi reads both {other} and {key} as `{text}`, and drops one. Put them in quotes.")
        elif text != str(key):
            yield Problem(path, f"Pulumi reads the name {key} as `{text}`. To keep it, put it in quotes.", warning=True)


def _changes_meaning(typed: Typed, key: str) -> bool:
    """As text, 1e-4 and 0.0001 mean the same to a program that wants a number. 3.10 and 007 may not be numbers."""
    if typed.text == typed.written or isinstance(typed.value, str):  # A date is refused where it is used.
        return False
    if key in _TEXT_KEYS:
        return not re.fullmatch(r"-?([\d.]+[eE][-+]|\d(\.\d*)?[eE])\d{1,2}|-?0?\.\d+", typed.written)
    is_octal = re.fullmatch(r"0\d+", typed.written) and typed.written.lstrip("0") != typed.text and typed.value
    return bool(is_octal or (key in ("sweep", "params") and re.fullmatch(r"[1-9]\d*\.[1-9]0", typed.written)))
