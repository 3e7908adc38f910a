"""The built-in workloads: for each a model, its data, its loss and its optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trainstack_trainer.options import Options
from trainstack_trainer.workloads.base import Setting, Share, Workload
from trainstack_trainer.workloads.fashion_mnist import FashionWorkload
from trainstack_trainer.workloads.llama import LlamaWorkload
from trainstack_trainer.workloads.mlp import MlpWorkload

__all__ = ["Setting", "Share", "Workload", "create_workload"]

_WORKLOADS: dict[str, Callable[[Any, Setting], Workload]] = {
    "llama": LlamaWorkload,
    "mlp": MlpWorkload,
    "fashion-mnist": FashionWorkload,
}


def create_workload(options: Options, setting: Setting) -> Workload:
    return _WORKLOADS[options.workload](options, setting)
