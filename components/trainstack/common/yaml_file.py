"""Reads a YAML file's structure, with limits on its size. The caller interprets scalars, since dialects differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from trainstack.common.errors import TrainstackError
from trainstack.common.limits import MAX_FILE_BYTES, MAX_FILE_DEPTH, MAX_FILE_VALUES

STANDARD_TAG = "tag:yaml.org,2002:"
Scalar = Callable[[yaml.ScalarEvent], Any]
_FIXES = {
    "\t": "Indent with spaces, not tabs.",
    "\u00a0": "Replace the no-break space in or above that line with a plain one.",
    "\uff1a": "Replace the full-width colon in or above that line with a plain one and a space.",
    "```": "Remove the ``` around the text.",
    "{{": "Put text that holds ${{ }} in quotes.",
    "\\": "Put text that holds a backslash in single quotes.",
}
"""The fix to suggest for a syntax error, by a character found in its line or in the line before."""


@dataclass
class YamlFile:
    content: Any = None
    anchors: dict[str, Any] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    """Messages about parts of the file that were ignored, each with its line number and a fix."""


def read_yaml(path: Path, scalar: Scalar) -> YamlFile:
    """Parses the file. An alias yields the same object as its anchor. Errors leave naming the file to the caller."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise TrainstackError(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB. Check that it is the right file.")
    data = path.read_bytes()
    try:
        return _Reader(yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), scalar).read()
    except yaml.MarkedYAMLError as error:
        raise TrainstackError(f"this is not valid YAML: {_explain(error, data)}") from None
    except yaml.YAMLError:
        raise TrainstackError("this is not valid YAML: it holds bytes that are no text. Save it as UTF-8.") from None


def _explain(error: yaml.MarkedYAMLError, data: bytes) -> str:
    """A syntax error's line number, cause and likely fix. The line itself is not shown, since it may hold a secret."""
    number = error.problem_mark.line if error.problem_mark else 0
    lines = data.decode(errors="replace").splitlines()[max(number - 1, 0) : number + 1]
    fixes = (fix for line in reversed(lines) for sign, fix in _FIXES.items() if sign in line)
    fix = next(fixes, "Check the indentation there, and put text that holds `: ` or brackets in quotes.")
    return f"line {number + 1}: {error.problem}. {fix}"


def _at(event: Any, message: str) -> str:
    return f"line {event.start_mark.line + 1}: {message}"


class _Reader:
    """Builds values from parser events.

    It counts values as if aliases were written out, because nested anchors let a small file expand without bound.
    """

    def __init__(self, events: Iterator[Any], scalar: Scalar) -> None:
        self._events, self._scalar, self._file = events, scalar, YamlFile()
        self._sizes: dict[str, int] = {}
        self._values = 0

    def read(self) -> YamlFile:
        starts = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        if first := next(starts, None):
            self._file.content = self._value(first, 0)
        if further := next((event for event in starts if getattr(event, "value", None) != ""), None):
            self._file.ignored.append(_at(further, "what follows a second `---` is not read. Remove the `---`."))
        return self._file

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if depth > MAX_FILE_DEPTH:
            raise TrainstackError(_at(event, f"this lies more than {MAX_FILE_DEPTH} levels deep. Flatten it."))
        if event.tag and event.tag.removeprefix(STANDARD_TAG) not in ("str", "int", "float", "bool", "map", "seq"):
            self._file.ignored.append(_at(event, "a tag (`!`) is not understood. Remove it, or put text in quotes."))
            event.tag = None
        before = self._values
        self._count(event, 1)
        value = self._content(event, depth + 1)
        if event.anchor:
            self._file.anchors[event.anchor], self._sizes[event.anchor] = value, self._values - before
        return value

    def _content(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.MappingStartEvent):
            return self._mapping(depth)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self._value(item, depth) for item in self._members()]
        try:
            return self._scalar(event)
        except ValueError as error:
            raise TrainstackError(_at(event, str(error))) from None

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._sizes:
            fix = "Define it further up, or put text that starts with `*` in quotes."
            raise TrainstackError(_at(event, f"no anchor of that name is complete here. {fix}"))
        self._count(event, self._sizes[event.anchor])
        return self._file.anchors[event.anchor]

    def _count(self, event: Any, values: int) -> None:
        self._values += values
        if self._values > MAX_FILE_VALUES:
            cause = f"with its aliases written out, the file has more than {MAX_FILE_VALUES:,} keys and values"
            raise TrainstackError(_at(event, f"{cause}. Nest fewer anchors, or split it."))

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        for event in self._members():
            key = self._value(event, depth)
            if isinstance(key, dict | list):
                raise TrainstackError(_at(event, "a key is a mapping or a list. Put text with {{ }} in quotes."))
            if key in own:
                fix = "Write `<<: [*a, *b]`." if key == "<<" else "Keep one."
                raise TrainstackError(_at(event, f"the key `{key}` is there twice. {fix}"))
            own[key] = self._value(next(self._events), depth)
            if key == "<<" and not all(isinstance(each, dict) for each in _listed(own[key])):
                raise TrainstackError(_at(event, "`<<` merges mappings. Write `<<: *name`, or `<<: [*a, *b]`."))
        merged = reversed(_listed(own.pop("<<", [])))
        return {key: value for each in (*merged, own) for key, value in each.items()}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
