"""Reads unquoted YAML scalars as Pulumi does.

Pulumi follows YAML 1.2 for text and booleans (`12:00:00` and `yes` are text, `1e-4` is a number), while PyYAML follows
1.1.
"""

import math
import re
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any

import yaml

from trainstack.common.yaml_file import STANDARD_TAG

_WORDS = {
    spelling: value
    for word, value in {"null": None, "true": True, "false": False, "~": None, "": None}.items()
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO]?[0-7]+|0[bB][01]+|0|[1-9][0-9]{0,19})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_CLOCK = r"(\d\d?):(\d\d?):(\d\d?)(\.\d+)?"
_DATE = re.compile(rf"(\d{{4}})-(\d\d?)-(\d\d?)(?:[Tt ]{_CLOCK}(Z|[-+]\d\d:\d\d)?)?", re.ASCII)


@dataclass(frozen=True)
class Typed:
    """An unquoted scalar that Pulumi reads as a number, boolean, null or date, with the text that was written."""

    written: str
    value: Any = field(compare=False)

    def __str__(self) -> str:
        return self.written

    @property
    def text(self) -> str:
        """The value as text, as it would appear in a key or an argument."""
        return "<nil>" if self.value is None else str(self.value).lower() if self.is_switch else str(self.value)

    @property
    def is_switch(self) -> bool:
        return isinstance(self.value, bool)


def read_scalar(event: yaml.ScalarEvent) -> str | Typed:
    written: str = event.value
    if event.tag == f"{STANDARD_TAG}str" or (event.style and not event.tag):
        return written
    if written in _WORDS:
        return Typed(written, _WORDS[written])
    if written[0] not in "+-.0123456789":
        return written
    value = _date(written) or _number(written)
    return written if value is None else Typed(written, value)


def _number(written: str) -> int | float | None:
    digits = written if written.startswith("._") else written.replace("_", "")
    if _NOT_FINITE.fullmatch(written):
        raise ValueError(f"Pulumi cannot pass on {written}. Put it in quotes.")
    if _INTEGER.fullmatch(digits):
        whole = int(digits, 8 if re.fullmatch(r"[-+]?0[0-7]+", digits) else 0)
        if -(2**63) <= whole < 2**63:
            return whole
        if 0 < whole < 2**64:
            raise ValueError("a whole number of 2^63 or more crashes Pulumi. Put it in quotes.")
    if not _FLOAT.fullmatch(digits) or math.isinf(number := float(digits)):
        return None
    return int(Decimal(repr(number))) if number.is_integer() and abs(number) < 1e21 else number


def _date(written: str) -> str | None:
    """A date or time as Go prints it, or None if the text is not one.

    A time after `T` must have a zone, and a time after a space must not.
    """
    found = _DATE.fullmatch(written)
    if not found or bool(found[8]) != ("t" in written.lower()):
        return None
    year, month, day, hour, minute, second = (int(part or 0) for part in found.groups()[:6])
    try:
        moment = datetime(year, month, day, hour, minute, second)
    except ValueError:
        return None
    offset = (found[8] or "Z").replace(":", "").replace("Z", "+0000")
    return f"{moment}{(found[7] or '').rstrip('0').rstrip('.')} {offset} {'UTC' if offset == '+0000' else offset}"


def key_text(key: str | Typed) -> str:
    return key.text if isinstance(key, Typed) else key


def is_secure(value: Any) -> bool:
    return isinstance(value, dict) and set(value) == {"secure"} and isinstance(value["secure"], str)


def plain(value: Any) -> Any:
    """The value as the program gets it from Pulumi, except that each secret is replaced by `[secret]`."""
    if isinstance(value, dict):
        return "[secret]" if is_secure(value) else {key_text(key): plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.value if isinstance(value, Typed) else value
