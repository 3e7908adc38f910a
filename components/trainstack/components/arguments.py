"""The components' keyword arguments, for type checkers and editors. The models in `trainstack.spec` describe them."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from pulumi import Input

if TYPE_CHECKING:
    from trainstack.components.declared import DeclaredRun
    from trainstack.components.queue import Queue
    from trainstack.components.storage import Storage
    from trainstack.components.sweep import Sweep

Scalar = str | int | float | bool | PathLike[str]


class QueueArgs(TypedDict, total=False):
    gpus: int | Mapping[str, int]
    gpu_type: str
    price_per_gpu_hour: float
    priorities: Mapping[str, int]
    kubernetes: Mapping[str, Any]
    volcengine: Mapping[str, Any]
    slurm: Mapping[str, Any]
    cpus: float
    memory: str
    existing: Input[str]


class StorageArgs(TypedDict, total=False):
    kind: Literal["host", "nfs", "pvc", "vepfs", "tos"]
    mount: str
    sub_path: Input[str]
    read_only: bool
    path: Input[str | PathLike[str]]
    server: Input[str]
    size: str
    existing: Input[str]
    id: Input[str]
    bucket: Input[str]
    kubernetes: Mapping[str, Any]
    volcengine: Mapping[str, Any]


class RunArgs(TypedDict, total=False):
    script: str | PathLike[str]
    module: str
    function: str | Callable[..., Any]
    command: Input[Sequence[Input[Scalar]]]
    trainer: Mapping[str, Any]
    nanotron: Mapping[str, Any]
    args: Input[Sequence[Input[Scalar]]]
    params: Input[Mapping[str, Any]]
    sweep: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    after: "Sequence[DeclaredRun | Sweep | str]"
    launcher: Literal["torchrun", "accelerate", "direct", "none"]
    accelerate: Mapping[str, Any]
    code: str | PathLike[str]
    workdir: Input[str]
    image: Input[str]
    python: Input[str]
    setup: Input[Sequence[Input[str]]]
    packages: Input[Sequence[Input[str]]]
    env: Input[Mapping[str, Input[Scalar]]]
    secrets: Mapping[str, Input[str]]
    nodes: int
    gpus_per_node: int
    gpus: int
    processes_per_node: int
    gpu_type: str
    gpu_memory: str
    memory_check: bool
    cpus_per_node: float
    memory_per_node: str
    queue: "Queue | str"
    mounts: "Sequence[Storage | str]"
    priority: int | str
    time_limit: str | timedelta
    retries: int
    wait: Literal["submitted", "running", "completed"]
    output: Input[str | PathLike[str]]
    attempt: int
    suspend: bool
    protect: bool
    frozen: bool
    slurm: Mapping[str, Any]
    kubernetes: Mapping[str, Any]
    volcengine: Mapping[str, Any]
    airflow: Mapping[str, Any]
