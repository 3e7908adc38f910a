"""The one resource of a stack that is recorded before every job and deleted after them all."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

import pulumi

from trainstack.components.plugin import PluginResource


class _Resource(PluginResource):
    _outputs = ("mark",)
    mark: pulumi.Output[str]
    """Random, and on every job. It tells this stack from another of the same name that has a state of its own."""


class Ledger:
    """Lists what the program declares. Its resource waits for the program's end, when the list is whole."""

    def __init__(self, at_end: Callable[[], None]) -> None:
        self._at_end = at_end
        self.entries: dict[str, dict[str, Any]] = {"sites": {}, "runs": {}, "queues": {}, "names": {}}
        self._whole: asyncio.Future[dict[str, dict[str, Any]]] = asyncio.get_event_loop().create_future()
        inputs = {key: self._section(key) for key in self.entries}
        self.resource = _Resource("index:Ledger", "ledger", inputs, pulumi.ResourceOptions())
        _when_program_ends(self._close)

    @property
    def closed(self) -> bool:
        return self._whole.done()

    async def _section(self, key: str) -> dict[str, Any]:
        return (await self._whole)[key]

    def _close(self) -> None:
        # A program that failed half-way has not removed its other runs, and they must not be stopped.
        if isinstance(failure := sys.exception(), BaseException):
            self._whole.set_exception(failure if isinstance(failure, Exception) else pulumi.RunError("Stopped early."))
        else:
            self._whole.set_result(self.entries)
            self._at_end()


def is_mocked() -> bool:
    return type(pulumi.runtime.settings.get_monitor()).__module__ == "pulumi.runtime.mocks"


def _when_program_ends(callback: Callable[[], None]) -> None:
    """Pulumi has no hook for this, but registers the stack's outputs at just that moment.

    The event loop's next turn would be too early, since a blocking invoke turns the loop in the middle of a program.
    """
    stack = pulumi.runtime.get_root_resource()
    if is_mocked() or not isinstance(stack, pulumi.ComponentResource):
        asyncio.get_event_loop().call_soon(callback)
        return
    register = stack.register_outputs

    def close_and_register(outputs: Any) -> None:
        callback()
        register(outputs)

    stack.register_outputs = close_and_register  # type: ignore[method-assign]
