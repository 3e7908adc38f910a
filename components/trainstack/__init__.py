"""Queues, storage and distributed training runs as Pulumi resources."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainstack.common.errors import SpecError
    from trainstack.components.program import declare_stack
    from trainstack.components.queue import Queue
    from trainstack.components.run import TrainingRun
    from trainstack.components.storage import Storage
    from trainstack.components.sweep import Sweep
    from trainstack.planning.sizing import estimate_memory
    from trainstack.spec.queue import QueueSpec
    from trainstack.spec.run import RunSpec
    from trainstack.spec.storage import StorageSpec

__all__ = [
    "Queue",
    "QueueSpec",
    "RunSpec",
    "SpecError",
    "Storage",
    "StorageSpec",
    "Sweep",
    "TrainingRun",
    "declare_stack",
    "estimate_memory",
]

# Loaded on first use: the provider and the local supervisor start without Pulumi's SDK or pydantic.
_MODULES = {
    "Queue": "components.queue",
    "QueueSpec": "spec.queue",
    "RunSpec": "spec.run",
    "SpecError": "common.errors",
    "Storage": "components.storage",
    "StorageSpec": "spec.storage",
    "Sweep": "components.sweep",
    "TrainingRun": "components.run",
    "declare_stack": "components.program",
    "estimate_memory": "planning.sizing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'trainstack' has no attribute {name!r}")
    return getattr(import_module(f"trainstack.{_MODULES[name]}"), name)
