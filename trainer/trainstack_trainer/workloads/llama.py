"""Next-byte prediction with a Llama."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

from trainstack_trainer.errors import TrainerError
from trainstack_trainer.models.llama import Llama
from trainstack_trainer.options import LlamaOptions
from trainstack_trainer.workloads.base import Share, Workload
from trainstack_trainer.workloads.text import read_text

_BYTE_VALUES = 256


class LlamaWorkload(Workload):
    options: LlamaOptions
    unit = "tokens"

    def __init__(self, options: LlamaOptions) -> None:
        super().__init__(options)
        self.units_per_sample = options.sequence_length
        self.clip_grad = options.clip_grad
        self._tokens = _read_tokens(options)

    def build_model(self) -> nn.Module:
        return Llama(self.options.model)

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
        norm_gains = [parameter for parameter in model.parameters() if parameter.ndim == 1]
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": self.options.weight_decay},
            {"params": norm_gains, "weight_decay": 0.0},
        ]
        return AdamW(groups, lr=self.options.lr, betas=(0.9, 0.95), fused=True)

    def batch(self, step: int, share: Share) -> tuple[torch.Tensor, torch.Tensor]:
        windows = self._tokens.unfold(0, self.options.sequence_length + 1, 1)
        starts = torch.randint(len(windows), (share.global_size,), generator=self.generator(step))
        tokens = windows[share.of(starts)].long()
        return tokens[:, :-1], tokens[:, 1:]

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())

    def learning_rate(self, step: int) -> float:
        """A straight line up to ``lr``, then half a cosine that reaches ``min_lr`` at the last step."""
        options = self.options
        warmup = options.steps // 10 if options.warmup_steps is None else options.warmup_steps
        floor = options.lr / 10 if options.min_lr is None else options.min_lr
        if step <= warmup:
            return options.lr * step / warmup
        decayed = (step - warmup) / (options.steps - warmup)
        return floor + (options.lr - floor) * (1 + math.cos(math.pi * decayed)) / 2


def _read_tokens(options: LlamaOptions) -> torch.Tensor:
    if options.model.vocab < _BYTE_VALUES:
        raise TrainerError(f"model.vocab is {options.model.vocab}; text read as bytes needs at least {_BYTE_VALUES}")
    text = read_text(options.data)
    if len(text) <= options.sequence_length:
        raise TrainerError(
            f"the data has {len(text)} bytes, and one sequence needs {options.sequence_length + 1}; "
            "add text to data, or lower sequence_length"
        )
    return torch.frombuffer(text, dtype=torch.uint8)
