"""The places where runs can go. Each is a folder with these modules, of which only those in use are loaded:

target     its settings, checks and renderer: `TARGET`, a `trainstack.targets.base.Target`
resources  the Pulumi resources of a queue, a storage and a run: `queue`, `storage` and `job`
client     what talks to the scheduler: `CLIENT`, a `trainstack.targets.client.Client`
handlers   what the provider does for its resource types: `HANDLERS`
"""

from importlib import import_module
from typing import Any

TARGETS = {
    "local": "trainstack.targets.local",
    "kubeflow": "trainstack.targets.kubeflow",
}


def load(kind: str, module: str) -> Any:
    return import_module(f"{TARGETS[kind]}.{module}")
