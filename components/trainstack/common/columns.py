"""Stores many documents that are much alike, such as the points of a sweep, as one template and a table.

The parts are JSON texts, since Pulumi copies a text far faster than a tree of values, and keeps its order and its
numbers exactly.
"""

import base64
import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from trainstack.common.errors import count
from trainstack.common.records import Document, Record
from trainstack.common.table import MAX_LISTED_POINTS

_Path = Sequence[str | int]


@dataclass(frozen=True)
class Columns(Record):
    shared: str = "null"
    """What the documents have in common, with null where they differ."""
    columns: str = "[]"
    """The paths at which they differ."""
    rows: str = "{}"
    """For each document's key, its values at those paths. A long table is compressed with zlib and given as base64,
    which keeps the state small, and `--diff` from printing a line for each value."""
    summary: str = ""
    """Their number and a digest. This is what is compared, since zlib's output differs between machines."""

    @classmethod
    def of(cls, documents: Mapping[str, Document]) -> Self:
        values = list(documents.values())
        columns = list(_differences(values, ())) if values else []
        rows = {key: [column[index] for _, column in columns] for index, key in enumerate(documents)}
        paths = [path for path, _ in columns]
        shared = _filled(values[0], paths, [None] * len(paths)) if values else None
        texts = [json.dumps(each, separators=(",", ":")) for each in (shared, paths, rows)]
        summary = f"{count(len(rows), 'point')} ({hashlib.sha256(''.join(texts).encode()).hexdigest()[:16]})"
        if len(rows) > MAX_LISTED_POINTS:
            texts[2] = base64.b64encode(zlib.compress(texts[2].encode())).decode()
        return cls(texts[0], texts[1], texts[2], summary)

    def documents(self) -> dict[str, Document]:
        """In their first order. They share the parts in which they do not differ, so they must not be changed."""
        shared, paths = json.loads(self.shared), json.loads(self.columns)
        rows = json.loads(self.rows if self.rows.startswith("{") else zlib.decompress(base64.b64decode(self.rows)))
        return {key: _filled(shared, paths, row) for key, row in rows.items()}


def _differences(values: Sequence[Any], path: _Path) -> Iterator[tuple[_Path, Sequence[Any]]]:
    """Values are compared as text, since Python takes 1, 1.0 and True for the same."""
    first = values[0]
    if all(map(repr(first).__eq__, map(repr, values))):
        return
    keys = _keys(first)
    if keys is None or any(_keys(each) != keys for each in values):
        yield path, values
        return
    for key in keys:
        yield from _differences([each[key] for each in values], (*path, key))


def _keys(value: Any) -> Sequence[str | int] | None:
    if isinstance(value, dict):
        return list(value)
    return range(len(value)) if isinstance(value, list) else None


def _filled(template: Any, paths: Sequence[_Path], values: Sequence[Any]) -> Any:
    """The template with these values. Only the containers on the way to them are copied."""
    root, copied = [template], set()
    for path, value in zip(paths, values, strict=True):
        container: Any = root
        key: str | int = 0
        for step in path:
            if id(container[key]) not in copied:
                container[key] = container[key].copy()
                copied.add(id(container[key]))
            container, key = container[key], step
        container[key] = value
    return root[0]
