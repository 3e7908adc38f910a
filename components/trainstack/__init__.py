"""Queues, storage and distributed training runs as Pulumi resources."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainstack.errors import SpecError
    from trainstack.estimating import estimate_memory
    from trainstack.resources.program import declare_stack
    from trainstack.resources.queue import Queue
    from trainstack.resources.run import TrainingRun
    from trainstack.resources.storage import Storage
    from trainstack.resources.sweep import Sweep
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
    "Queue": "resources.queue",
    "QueueSpec": "spec.queue",
    "RunSpec": "spec.run",
    "SpecError": "errors",
    "Storage": "resources.storage",
    "StorageSpec": "spec.storage",
    "Sweep": "resources.sweep",
    "TrainingRun": "resources.run",
    "declare_stack": "resources.program",
    "estimate_memory": "estimating",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'trainstack' has no attribute {name!r}")
    return getattr(import_module(f"trainstack.{_MODULES[name]}"), name)
