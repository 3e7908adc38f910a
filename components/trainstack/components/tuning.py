"""Pulumi's SDK is not made for thousands of resources in one program. None of this changes what is declared.

It reaches into the SDK, so each step is skipped where a release has nothing of that name.
"""

import asyncio
import contextlib
import functools
import gc
from typing import Any

import pulumi

from trainstack.components.plugin import PluginResource

LARGE = 50
"""The number of runs from which this pays."""


@functools.cache
def tune_for_many_runs() -> None:
    sdk: Any = pulumi
    gc.set_threshold(200_000)  # Each resource keeps about a thousand objects alive until the end.
    sdk.log.debug = lambda *_, **__: None  # Four blocking calls for each resource.
    with contextlib.suppress(AttributeError):
        # At the program's end it waits for its calls, and then for its Outputs in quadratic time. It skips the first
        # step if no call has started yet, so it is given one.
        sdk.runtime.settings._get_rpc_manager().rpcs.append(asyncio.ensure_future(asyncio.sleep(0)))
    with contextlib.suppress(AttributeError):
        # The trace only tells Pulumi's console where in the program a resource is declared.
        sdk.runtime.resource._get_stack_trace = sdk.runtime.resource.source_pb2.StackTrace
    with contextlib.suppress(AttributeError):
        transfer = sdk.runtime.rpc.transfer_properties

        def transfer_outputs(resource: Any, properties: Any, *more: Any) -> Any:
            """Else every input becomes an Output too."""
            ours = isinstance(resource, PluginResource)
            return transfer(resource, dict.fromkeys(resource._outputs) if ours else properties, *more)

        sdk.runtime.rpc.transfer_properties = transfer_outputs
