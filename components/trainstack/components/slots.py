"""A resource that waits takes one of Pulumi's parallel slots. This keeps the waits from delaying a submission."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import pulumi

from trainstack.common.errors import TrainstackError
from trainstack.components.ledger import is_mocked
from trainstack.runs.model import Handle, connect

Handles = list[Any]
Delay = Callable[[Handles], Awaitable[Handles]]
_KEPT_FREE = 2


class Submissions:
    def __init__(self) -> None:
        self._jobs: list[pulumi.Resource] = []

    def expect(self, owner: pulumi.Resource, jobs: Sequence[pulumi.Resource]) -> None:
        """A component that depends on another's result is not registered yet, and so holds up no wait."""
        if jobs:
            owner.urn.apply(lambda _: self._jobs.extend(jobs))

    @functools.cached_property
    def done(self) -> asyncio.Future[None]:
        async def drain() -> None:
            while self._jobs:
                await self._jobs.pop().urn.future()

        return asyncio.ensure_future(drain())


class Slots:
    """The first few waits get a slot each. The others are declared only when they can hold up nothing."""

    def __init__(self) -> None:
        self.submissions = {False: Submissions(), True: Submissions()}
        """By whether they come after a gate."""
        self._spare = (pulumi.runtime.settings.SETTINGS.parallel or 0) - _KEPT_FREE
        self._looking = asyncio.Lock()

    def take(self) -> bool:
        self._spare -= 1
        return self._spare >= 0

    def before_wait(self, has_slot: bool) -> Delay:
        async def delay(handles: Handles) -> Handles:
            await self.submissions[False].done
            if not has_slot:
                await self.submissions[True].done
            return handles

        return delay

    def before_gate(self, has_slot: bool) -> Delay:
        async def delay(handles: Handles) -> Handles:
            await self.submissions[False].done
            while not (has_slot or pulumi.runtime.is_dry_run() or is_mocked()) and await self._under_way(handles):
                await asyncio.sleep(1)
            return handles

        return delay

    async def _under_way(self, handles: Handles) -> bool:
        """Whatever is wrong is left for the gate to report."""

        def look() -> bool:
            seen = [connect(handle.site).observe(handle) for handle in map(Handle.load, handles)]
            return any(each.state.live for each in seen) and not any(each.state.unsuccessful for each in seen)

        async with self._looking:
            try:
                return await asyncio.to_thread(look)
            except TrainstackError:
                return False
