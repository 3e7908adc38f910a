"""Expands a sweep into its points.

A point's values are substituted into the run's keys before those are validated, so any key can be swept.
"""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import PlainValidator

from trainstack.common.errors import Problem
from trainstack.common.limits import MAX_RUNS
from trainstack.spec.base import snake_case, value_of
from trainstack.spec.template import NODE_NAMES
from trainstack.spec.values import refuse_dates, split_words

Point = dict[str, Any]
Points = dict[str, list[Any]] | list[Point]
_NAME = re.compile(r"\$\{\{\s*(\w[\w-]*)\s*\}\}")
_RUN_OUTPUT = re.compile(r"\$\{\{\s*runs\..*?\.output\s*\}\}")
# In these keys a substituted value always becomes text.
_TEXT_KEYS = ("args", "command", "env")


def check(sweep: Any) -> Points:
    """Validates a sweep without expanding it, and returns it as plain JSON values. Raises ValueError."""
    try:
        encoded = json.dumps(sweep, allow_nan=False, default=_listed)
    except (TypeError, ValueError) as error:
        raise ValueError(f"a sweep's values are text, numbers, lists and mappings ({error}).") from None
    refuse_dates(encoded)
    plain = json.loads(encoded)
    if isinstance(plain, dict):
        plain = {name: values if isinstance(values, list) else [values] for name, values in plain.items()}
    parts = [plain] if isinstance(plain, dict) else plain
    if not (isinstance(parts, list) and parts and all(isinstance(part, dict) and part for part in parts)):
        raise ValueError("expected a grid, as in {lr: [0.1, 0.01]}, or a list of points, as in [{lr: 0.1}].")
    for name in {name for part in parts for name in part}:
        if name in NODE_NAMES or not re.fullmatch(r"\w[\w-]*", name):
            raise ValueError(f"`{name}` cannot name a value. Use a word that is none of: {', '.join(NODE_NAMES)}.")
    if not (number := size(plain)):
        raise ValueError("one of these lists is empty, so there is no point to run. Give it a value.")
    if number > MAX_RUNS:
        raise ValueError(f"this is {number:,} runs, and a stack holds {MAX_RUNS:,}. Use fewer values.")
    checked: Points = plain
    return checked


def _listed(value: Any) -> Any:
    """Converts a range or a NumPy array to a list, for `json.dumps`."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range) and len(value) > MAX_RUNS:
        raise ValueError(f"a range of {len(value):,} is more than the {MAX_RUNS:,} runs of a stack")
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"this holds a {type(value).__name__}")


Sweep = Annotated[Points, PlainValidator(check, json_schema_input_type=dict[str, Any] | list[dict[str, Any]])]


def size(sweep: Points) -> int:
    return math.prod(map(len, sweep.values())) if isinstance(sweep, dict) else len(sweep)


def _points(key: str, sweep: Points) -> dict[str, Point]:
    """The sweep's points, by the names of their runs. Changing how the names are made replaces users' runs."""
    if isinstance(sweep, dict):
        sweep = [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]
    named: dict[str, Point] = {}
    for point in sweep:
        label = ",".join(f"{name}={_label(point[name])}" for name in sorted(point))
        if named.setdefault(f"{key}/{label}", point) is not point:
            raise ValueError(f"the point {label} is there twice. Remove one.")
    return named


def _label(value: Any) -> str:
    """A value as it appears in the name of a point's run."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) and "," in value else _text(value)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def sweep_of(keys: Mapping[str, Any]) -> Any:
    return value_of("sweep", keys)


def run_count(keys: Any) -> int:
    """The number of runs that a run's keys declare. A missing or invalid sweep counts as one."""
    try:
        return size(check(sweep_of(keys))) if isinstance(keys, Mapping) else 1
    except ValueError:
        return 1


def expand(key: str, keys: Mapping[str, Any], other_runs: int = 0) -> tuple[dict[str, Point], list[Problem]]:
    """The points of a run's sweep, by name, and the problems found. An invalid sweep has no points."""
    try:
        sweep = check(sweep_of(keys))
        if size(sweep) + other_runs > MAX_RUNS:
            raise ValueError(f"with these {size(sweep):,} runs the stack has more than {MAX_RUNS:,}. Split it.")
        points = _points(key, sweep)
    except ValueError as error:
        return {}, [Problem(("sweep",), str(error))]
    unused = {name for point in points.values() for name in point} - set(_names(keys))
    message = "nothing uses this, so it changes no run. Write ${{{{ {} }}}} where it belongs."
    return points, [Problem(("sweep", name), message.format(name), warning=True) for name in sorted(unused)]


def _names(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from _NAME.findall(value)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _names(item)


def filled(keys: Mapping[str, Any], point: Point) -> dict[str, Any]:
    """The run's keys with a point's values substituted.

    A value that is just one placeholder takes the type of the point's value, except in keys that hold only text.
    """
    result = {}
    for written, value in keys.items():
        key = snake_case(written)
        if key in ("args", "command") and isinstance(value, str):
            value = _split(value)
        if key == "after":
            result[written] = (
                [_named(name, point) for name in value] if isinstance(value, list | tuple) else _named(value, point)
            )
        elif key != "sweep":
            result[written] = value if key == "secrets" else _fill(value, point, key in _TEXT_KEYS)
    return result


def _split(text: str) -> Any:
    """Splits a command line before substitution, so that a value with a space stays one argument.

    Text that cannot be split is returned unchanged, for validation to report under its key.
    """
    try:
        return split_words(text)
    except ValueError:
        return text


def _named(name: Any, point: Point) -> Any:
    """Substitutes a point's values into the name of another run, formatted as in the names of a sweep's runs."""
    if not isinstance(name, str):
        return name
    return _NAME.sub(lambda found: _label(point[found[1]]) if found[1] in point else found[0], name)


def _fill(value: Any, point: Point, as_text: bool) -> Any:
    if isinstance(value, str):
        if not as_text and (whole := _NAME.fullmatch(value)) and whole[1] in point:
            return point[whole[1]]
        value = _RUN_OUTPUT.sub(lambda found: _named(found[0], point), value)
        return _NAME.sub(lambda found: _text(point[found[1]]) if found[1] in point else found[0], value)
    if isinstance(value, Mapping):
        return {key: _fill(item, point, as_text) for key, item in value.items()}
    return [_fill(item, point, as_text) for item in value] if isinstance(value, list | tuple) else value
