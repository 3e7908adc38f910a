"""Arguments that are Outputs.

A component is planned at once without them, which gives its names, its demand and most errors, and again when they
are known.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pulumi

from trainstack.common.errors import Location, Problem
from trainstack.common.names import PLACEHOLDER
from trainstack.components.reporting import report
from trainstack.spec.base import snake_case

P = TypeVar("P")


@dataclass(frozen=True)
class Planned(Generic[P]):
    early: P
    late: pulumi.Output[P] | None = None

    @property
    def final(self) -> P | pulumi.Output[P]:
        return self.early if self.late is None else self.late

    def inputs(
        self, early: Mapping[str, Any], render: Callable[[P], Mapping[str, Any]], late_keys: Collection[str]
    ) -> dict[str, Any]:
        """A resource's inputs. Only those in `late_keys` wait, so that the others are known at preview."""
        if self.late is None:
            return dict(early)
        rendered = self.late.apply(render)
        return {**early, **{key: rendered[key] for key in late_keys if key in early}}


def is_late(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(is_late, value.values()))
    if isinstance(value, list | tuple):
        return any(map(is_late, value))
    return isinstance(value, pulumi.Output) or inspect.isawaitable(value)


def split(
    keys: Mapping[str, Any], blanks: Mapping[str, Any], path: Location
) -> tuple[dict[str, Any], pulumi.Output[dict[str, Any]] | None]:
    """The arguments with stand-ins for Outputs, and the real ones if there are any.

    `blanks` has the keys that may be late, each with its stand-in.
    """
    late = {snake_case(key): value for key, value in keys.items() if is_late(value)}
    message = "this decides what is declared, so it must be a plain value and not an Output."
    report([Problem((*path, key), message) for key in late if key not in blanks])
    early = {key: value for key, value in keys.items() if snake_case(key) not in late}
    if not late:
        return early, None
    values = pulumi.Output.all(**{key: _unless_secret(value, (*path, key)) for key, value in late.items()})
    stand_ins = {key: _stand_in(value, blanks[key]) for key, value in late.items()}
    return early | stand_ins, values.apply(lambda known: early | known)


def _stand_in(value: Any, blank: Any) -> Any:
    if isinstance(value, Mapping):
        kept = {key: item for key, item in value.items() if isinstance(item, Mapping) or not is_late(item)}
        return {key: _stand_in(item, None) for key, item in kept.items()}
    if isinstance(value, list | tuple):
        return [_stand_in(item, PLACEHOLDER) for item in value]
    return blank if is_late(value) else value


def _unless_secret(value: Any, path: Location) -> pulumi.Output[Any]:
    output = pulumi.Output.from_input(value)

    async def refuse(known: Any) -> Any:
        if await output.is_secret():
            report([Problem(path, "a secret here would be shown in process lists and logs. Pass it in `secrets`.")])
        return known

    return output.apply(refuse)
