"""Pulumi's SDK is not made for thousands of resources in one program, as a large sweep declares."""

import functools
import gc

from trainstack.components import sdk
from trainstack.components.resources import PluginResource

MANY_RUNS = 50
"""The number of runs from which tuning pays."""


@functools.cache
def tune_for_many_runs() -> None:
    gc.set_threshold(200_000)  # Each resource keeps about a thousand objects alive until the end.
    sdk.speed_up_many_resources(lambda each: each.output_names if isinstance(each, PluginResource) else None)
