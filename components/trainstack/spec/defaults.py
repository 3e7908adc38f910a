"""Merges a stack's `defaults` into a run, before either is validated."""

import contextlib
from collections.abc import Mapping
from typing import Any

from trainstack.common.errors import Location
from trainstack.spec.base import snake_case, value_of
from trainstack.spec.run import ENTRIES
from trainstack.spec.values import listed_variables

# The keys inside these mappings are the user's own, so two spellings there are two different keys.
_VERBATIM = {
    "env",
    "secrets",
    "params",
    "overrides",
    "labels",
    "annotations",
    "node_selector",
    "resources",
    "pod_patch",
    "directives",
    "request",
    "task",
}
# A run that sets one key of such a group inherits none of the others.
_ALTERNATIVES = (set(ENTRIES), {"code", "workdir"})


def with_defaults(run: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The run's keys on top of the defaults.

    Mappings are merged key by key. Any other value of the run, even an empty one, replaces the default. Defaults that
    do not apply to the run, such as another entry, are dropped.
    """
    own = {snake_case(key) for key, value in run.items() if value is not None}
    unwanted = {key for group in _ALTERNATIVES if group & own for key in group - own}
    entry = own & set(ENTRIES) or {snake_case(key) for key in defaults} & set(ENTRIES)
    if entry & {"function", "trainer", "nanotron"}:
        unwanted |= {"args", "resume"}
    if "code" in unwanted:
        unwanted.add("links")
    if "function" not in entry:
        unwanted.add("params")
    if run.get("launcher", "accelerate") != "accelerate":
        unwanted.add("accelerate")
    sample = value_of("sample", defaults)
    if "sample" not in own and isinstance(sample, Mapping) and set(map(snake_case, sample)) <= {"count", "seed"}:
        unwanted.add("sample")
    wanted = {key: value for key, value in defaults.items() if snake_case(key) not in unwanted}
    return _merge(wanted, run, False)


def _as_mapping(key: str, value: Any) -> Any:
    """Turns the list form of `env` or `secrets` into a mapping, so that both forms can be merged.

    An invalid list is returned unchanged, for validation to report under its key.
    """
    if key in ("env", "secrets") and isinstance(value, list) and value:
        with contextlib.suppress(ValueError):
            return listed_variables(value)
    return value


def _merge(base: Mapping[str, Any], over: Mapping[str, Any], verbatim: bool) -> dict[str, Any]:
    spell = str if verbatim else snake_case
    inherited = {spell(key): value for key, value in base.items()}
    given = {spell(key) for key in over}
    merged = {key: value for key, value in base.items() if spell(key) not in given}
    for key, value in over.items():
        below = inherited.get(spell(key))
        if below and not verbatim:
            below, value = _as_mapping(spell(key), below), _as_mapping(spell(key), value)
        if isinstance(below, Mapping) and isinstance(value, Mapping):
            if not verbatim and spell(key) == "ranges":  # A range replaces the default's, which may be of another kind.
                value = {name: each for name, each in {**below, **value}.items() if each is not None}
            else:
                value = _merge(below, value, verbatim or spell(key) in _VERBATIM)
        merged[key] = value
    return merged


def is_written(path: Location, keys: Any) -> bool:
    """Whether `keys` has a value at `path`, in any spelling."""
    if not path or not isinstance(keys, Mapping):
        return True
    return any(snake_case(key) == snake_case(path[0]) and is_written(path[1:], value) for key, value in keys.items())
