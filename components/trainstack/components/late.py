"""Arguments that are Outputs, and so are known only later.

A component is planned at once with stand-ins for them, which gives its names, the resources that it asks for and most
of its errors. It is planned again when they are known.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, Generic, TypeVar

import pulumi

from trainstack.common.errors import Location, Problem
from trainstack.common.names import PLACEHOLDER
from trainstack.components.problems import report
from trainstack.spec.base import snake_case

T = TypeVar("T")
R = TypeVar("R")


class Staged(Generic[T]):
    """A value as it is with stand-ins, and as it really is if that differs."""

    def __init__(self, early: T, late: pulumi.Output[T] | Callable[[], pulumi.Output[T]] | None = None) -> None:
        """A function for `late` is called on first use, since most points of a sweep never need that Output."""
        self.early, self._late = early, late

    @cached_property
    def late(self) -> pulumi.Output[T] | None:
        return self._late if self._late is None or isinstance(self._late, pulumi.Output) else self._late()

    @property
    def final(self) -> T | pulumi.Output[T]:
        return self.early if self.late is None else self.late

    def map(self, function: Callable[[T], R]) -> "Staged[R]":
        return Staged(function(self.early), None if self.late is None else self.late.apply(function))


def staged_inputs(document: Staged[Any], late_keys: Collection[str]) -> dict[str, Any]:
    """A resource's inputs. Only those in `late_keys` wait, so that a preview knows the others."""
    early, late = document.early, document.late
    return {key: value if late is None or key not in late_keys else late[key] for key, value in early.items()}


def is_late(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(is_late, value.values()))
    if isinstance(value, list | tuple):
        return any(map(is_late, value))
    return isinstance(value, pulumi.Output) or inspect.isawaitable(value)


def split(keys: Mapping[str, Any], stand_ins: Mapping[str, Any], path: Location) -> Staged[dict[str, Any]]:
    """The arguments in two stages. `stand_ins` has the keys that may be Outputs."""
    late = {snake_case(key): value for key, value in keys.items() if is_late(value)}
    message = "this decides what is declared, so it must be a plain value and not an Output."
    report([Problem((*path, key), message) for key in late if key not in stand_ins])
    plain = {key: value for key, value in keys.items() if snake_case(key) not in late}
    if not late:
        return Staged(plain)
    values = pulumi.Output.all(**{key: _unless_secret(value, (*path, key)) for key, value in late.items()})
    early = plain | {key: _with_stand_ins(value, stand_ins[key]) for key, value in late.items()}
    return Staged(early, values.apply(lambda known: plain | known))


def _with_stand_ins(value: Any, stand_in: Any) -> Any:
    """An Output inside a mapping is left out, and one inside a list becomes a placeholder."""
    if isinstance(value, Mapping):
        kept = {key: item for key, item in value.items() if isinstance(item, Mapping) or not is_late(item)}
        return {key: _with_stand_ins(item, None) for key, item in kept.items()}
    if isinstance(value, list | tuple):
        return [_with_stand_ins(item, PLACEHOLDER) for item in value]
    return stand_in if is_late(value) else value


def _unless_secret(value: Any, path: Location) -> pulumi.Output[Any]:
    output = pulumi.Output.from_input(value)
    fix = "If it is none, pass `pulumi.Output.unsecret` of it." if path[0] == "target" else "Pass it in `secrets`."

    async def refuse(known: Any) -> Any:
        if await output.is_secret():
            report([Problem(path, f"a secret here would be shown in process lists and logs. {fix}")])
        return known

    return output.apply(refuse)
