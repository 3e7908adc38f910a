"""An argument list that was written as one string."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from trainstack.common.limits import MAX_RUN_TEXT_BYTES, MAX_WORDS
from trainstack.spec import template

_QUOTED = r"""'[^']*+'|"(?:[^"\\]|\\.)*+\""""
_WORD = re.compile(rf"""(?:{_QUOTED}|\\.|[^ \t\r\n'"\\])++|[^ \t\r\n]""", re.DOTALL)
# YAML folds the line break after a backslash into a space, except in a `|` block.
_CONTINUATION = re.compile(rf"""({_QUOTED})|(?<!\S)\\(?:\s|\Z)|\\\r?\n|(\\.)""", re.DOTALL)
_OPERATOR = re.compile(r"&&?|\|\|?|;|\d?>>?|<|2>&1")


def split_words(value: Any) -> Any:
    """Splits one string as a shell would, but refuses what only a shell could carry out."""
    if isinstance(value, int | float):
        return [value]
    if isinstance(value, str):
        if len(value) > MAX_RUN_TEXT_BYTES:
            raise ValueError(f"this is longer than {MAX_RUN_TEXT_BYTES:,} bytes. Put it in a file in `code`.")
        value = list(_split(template.PLACEHOLDER.sub(lambda found: "${{" + found[1].strip() + "}}", value)))
    if isinstance(value, list | tuple) and len(value) > MAX_WORDS:
        raise ValueError(f"these are more than {MAX_WORDS:,} arguments. Put them in a file in `code`.")
    return value


def _split(text: str) -> Iterator[str]:
    """Each word is judged as it was written, so that quotes make anything an argument."""
    for word in _WORD.findall(_CONTINUATION.sub(lambda found: found[1] or found[2] or "", text)):
        if word in ("'", '"', "\\"):
            raise ValueError("a quote is not closed. Close it, or write a list: [--name, value].")
        if _OPERATOR.fullmatch(word):
            raise ValueError(f"no shell reads this, so `{word}` would be an argument. Write [bash, -c, '...'].")
        if word == "#":
            raise ValueError("this comment would become arguments. Remove it, or write a list.")
        if re.search(r"\\\w", re.sub(rf"{_QUOTED}|\\\W", "", word)):
            raise ValueError("a backslash outside quotes would be lost. Put that word in single quotes.")
        yield shlex.split(word)[0]
