"""The points of a sweep, whether listed or drawn: which names and values they may have, and how they are written.

A point's label is part of its run's name, so changing how labels are made replaces users' runs.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from trainstack.common.limits import MAX_RUNS
from trainstack.spec.template import NODE_NAMES
from trainstack.spec.values import refuse_dates

Point = dict[str, Any]
_MAX_ITEMS = 100 * MAX_RUNS


def check_name(name: str) -> str:
    """Raises ValueError unless the name can stand in `${{ name }}`."""
    if name in NODE_NAMES:
        raise ValueError(f"`{name}` cannot name a value. Use a word that is none of: {', '.join(NODE_NAMES)}.")
    if not re.fullmatch(r"\w[\w-]*", name):
        cause = "it has a dot" if "." in name else "a name is made of letters, digits, `_` and `-`"
        other = "_".join(re.findall(r"\w+", name)) or "name"
        raise ValueError(
            f"`{name}` cannot name a value, because {cause}. Call it `{other}`, and write ${{{{ {other} }}}} where "
            "it belongs."
        )
    return name


def length(values: Any) -> int:
    """How many values a list, a range or a NumPy array has, without reading them. Anything else is one value."""
    if isinstance(values, range):  # `len` fails beyond 2^63.
        return (values[-1] - values[0]) // values.step + 1 if values else 0
    return len(values) if isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0 else 1


def plain_values(values: Any) -> Any:
    """The values as plain JSON. Raises ValueError."""
    try:
        encoded = json.dumps(values, allow_nan=False, default=_listed)
    except (TypeError, ValueError) as error:
        raise ValueError(f"a sweep's values are text, numbers, lists and mappings ({error}).") from None
    refuse_dates(encoded)
    return json.loads(encoded)


def _listed(value: Any) -> Any:
    """Converts a range or a NumPy array to a list, for `json.dumps`. A generator is never read, as it may not end."""
    if isinstance(value, range) or hasattr(value, "tolist"):
        if length(value) > _MAX_ITEMS:
            raise ValueError(f"one value has more than {_MAX_ITEMS:,} items")
        return list(value) if isinstance(value, range) else value.tolist()
    fix = ", so make a list of it" if isinstance(value, Iterable) else ""
    raise TypeError(f"this holds a {type(value).__name__}{fix}")


def label(point: Point) -> str:
    """The point as it appears in the name of its run."""
    return ",".join(f"{name}={value_label(point[name])}" for name in sorted(point))


def value_label(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) and "," in value else value_text(value)


def value_text(value: Any) -> str:
    """A value as it is substituted into text."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
