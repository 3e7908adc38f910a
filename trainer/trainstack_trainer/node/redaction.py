"""Keeping the values of secrets out of everything that the launcher writes."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

_MASK = b"[secret]"
# Shorter lines of a secret, such as a JSON key file's braces, would mask innocent output.
_SHORTEST_LINE = 8
_SHORTEST_SECRET_NUMBER = 5
"""A shorter number that equals a secret is taken to be chance, as when the step passes it."""


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {os.fsencode(form) for secret in secrets for form in _forms(secret) if form}
        self._forms = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms))) if forms else None

    def text(self, text: str) -> str:
        return self.whole(text.encode("utf-8", "backslashreplace")).decode("utf-8", "replace")

    def is_secret_number(self, text: str) -> bool:
        """Whether a number, written out, is a secret."""
        return len(text) >= _SHORTEST_SECRET_NUMBER and self.text(text) == "[secret]"

    def value(self, value: Any) -> Any:
        """A JSON value with every text in it redacted."""
        if isinstance(value, Mapping):
            return {self.text(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def whole(self, data: bytes) -> bytes:
        return self._pattern.sub(_MASK, data) if self._pattern else data

    def partial(self, data: bytes) -> tuple[bytes, bytes]:
        """Split a stream's bytes into a redacted part, and a tail to hold back because a secret may begin in it."""
        if self._pattern is None:
            return data, b""
        cut = min(_unfinished_start(data, form) for form in self._forms)
        for match in self._pattern.finditer(data):
            if match.start() < cut < match.end():
                cut = match.start()
        return self.whole(data[:cut]), data[cut:]


def _forms(secret: str) -> list[str]:
    """The ways in which programs commonly print a value: as it is, escaped, or a line at a time."""
    value = secret.strip()
    lines = [line.strip() for line in value.splitlines()]
    escaped = [json.dumps(value)[1:-1], repr(value)[1:-1], value.replace("\n", "\r\n")]
    return [value, *escaped, *(line for line in lines if len(line) >= _SHORTEST_LINE)]


def _unfinished_start(data: bytes, form: bytes) -> int:
    """The index of the longest suffix of `data` that is a prefix of `form`, or `len(data)` if there is none."""
    start = data.find(form[:1], max(0, len(data) - len(form) + 1))
    while start >= 0 and not form.startswith(data[start:]):
        start = data.find(form[:1], start + 1)
    return start if start >= 0 else len(data)
