"""Puts `params` back in the order of the stack file. Pulumi sorts every mapping that it hands to a program.

No other key is reordered, since the order of one such as `slurm.directives` is in what deployed jobs were sent.
"""

from collections.abc import Mapping
from typing import Any

from trainstack.spec import template
from trainstack.spec.base import snake_case, value_of


def with_params_as_written(config: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """Pulumi's config with the same values. `written` is the config as the stack file has it."""
    result = dict(config)
    runs, defaults = config.get("runs"), config.get("defaults")
    parts = [defaults, *(runs.values() if isinstance(runs, Mapping) else ())]
    swept = set(template.names([value_of("params", part) for part in parts if isinstance(part, Mapping)]))
    if defaults:
        result["defaults"] = _run(defaults, written.get("defaults"), swept)
    if isinstance(runs, Mapping):
        result["runs"] = {name: _run(keys, _part(written.get("runs"), name), swept) for name, keys in runs.items()}
    return result


def _run(keys: Any, written: Any, swept: set[str]) -> Any:
    if not isinstance(keys, Mapping):
        return keys
    result = dict(keys)
    for key, value in keys.items():
        if snake_case(key) == "params":
            result[key] = _ordered(value, _part(written, key))
        elif snake_case(key) == "sweep" and swept:
            result[key] = _sweep(value, _part(written, key), swept)
    return result


def _sweep(sweep: Any, written: Any, swept: set[str]) -> Any:
    """Orders the values that go into `params`. The names keep their order, and so the points keep theirs."""
    if isinstance(sweep, list):
        return [_sweep(point, _part(written, index), swept) for index, point in enumerate(sweep)]
    if not isinstance(sweep, Mapping):
        return sweep
    return {name: _ordered(value, _part(written, name)) if name in swept else value for name, value in sweep.items()}


def _ordered(value: Any, written: Any) -> Any:
    if isinstance(value, list):
        return [_ordered(item, _part(written, index)) for index, item in enumerate(value)]
    if not (isinstance(value, Mapping) and isinstance(written, Mapping)):
        return value
    return {key: _ordered(value[key], written.get(key)) for key in {**written, **value} if key in value}


def _part(written: Any, key: str | int) -> Any:
    """None where the file has nothing, as when a value comes from Pulumi ESC."""
    if isinstance(written, list) and isinstance(key, int):
        return written[key] if key < len(written) else None
    return written.get(key) if isinstance(written, Mapping) else None
