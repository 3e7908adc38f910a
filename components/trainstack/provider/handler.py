"""What the provider does for one type of resource."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from trainstack.provider.changes import Change, changes
from trainstack.provider.wire import Properties

Level = Literal["progress", "info", "warning"]


@dataclass(frozen=True)
class Call:
    """One request of the engine."""

    log: Callable[[Level, str], None]
    cancelled: threading.Event

    def warn_once(self, message: str) -> None:
        """For what many resources would each say."""
        if _warned.setdefault(message, self) is self:
            self.log("warning", message)


_warned: dict[str, Call] = {}


@dataclass(frozen=True)
class Diff:
    changes: Sequence[Change] = ()
    replace: bool = False


class Handler(ABC):
    """`olds` and `news` are inputs, and `state` is the outputs of the last operation."""

    def check(self, call: Call, olds: Properties, news: Properties) -> Properties:
        return news

    def diff(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Diff:
        return Diff(changes(olds, news, sorted((olds | news).keys() - {"format"})))

    def preview(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        """The outputs that are known without doing anything."""
        return {}

    def identify(self, news: Properties) -> str:
        return str(news["name"])

    @abstractmethod
    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        """Creates or updates. It may find that an `up` which was killed has done the work already."""

    def read(self, call: Call, state: Properties, olds: Properties) -> tuple[Properties, Properties] | None:
        """Today's outputs and inputs, or None if the resource is gone and should be made again."""
        return state, olds

    def delete(self, call: Call, state: Properties, olds: Properties) -> None:  # noqa: B027
        """By default there is nothing outside the state."""
