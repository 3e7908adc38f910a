"""The places where runs can go. Each is a folder with these modules, of which only those in use are loaded:

target     its settings, checks and renderer: `TARGET`, a `trainstack.planning.target.Target`
resources  the Pulumi resources of a queue and a run: `queue` and `job`, and `storage` if that needs any
client     what talks to the scheduler: `CLIENT`, a `trainstack.runs.model.Client`
handlers   what the provider does for its resource types: `HANDLERS`
demand     what those resources ask for, for the policy pack: `demand`, and `capacity` if it has a Queue
doctor     what `trainstack doctor` looks at: `checks`, of which one is named `scheduler`
"""

from importlib import import_module
from typing import Any

TARGETS = {
    "local": "trainstack.targets.local",
    "kubeflow": "trainstack.targets.kubernetes.kubeflow",
    "volcano": "trainstack.targets.kubernetes.volcano",
    "volcengine": "trainstack.targets.volcengine",
    "slurm": "trainstack.targets.slurm",
    "airflow": "trainstack.targets.airflow",
}

# For each key that holds a scheduler's options, the module with its `RunOptions`, `QueueOptions` or `StorageOptions`.
OPTIONS = {
    "kubernetes": "trainstack.targets.kubernetes.options",
    "volcengine": "trainstack.targets.volcengine.options",
    "slurm": "trainstack.targets.slurm.options",
    "airflow": "trainstack.targets.airflow.options",
}


def load(kind: str, module: str) -> Any:
    return import_module(f"{TARGETS[kind]}.{module}")
