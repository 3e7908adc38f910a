"""What a workload is told to do. The stack file's models check the values; this checks only the shape."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from trainstack_trainer.errors import TrainerError


@dataclass(frozen=True)
class Options:
    """The options of the loop, which every workload has."""

    workload: str
    steps: int
    micro_batch: int
    lr: float
    accumulation: int = 1
    seed: int = 0
    checkpoint_every: int = 100
    keep_checkpoints: int = 2
    log_every: int = 1
    device: str = "auto"

    def __post_init__(self) -> None:
        for key in ("steps", "micro_batch", "accumulation", "keep_checkpoints", "log_every"):
            value = getattr(self, key)
            if not isinstance(value, int) or value < 1:
                raise TrainerError(f"{key} is {value!r}; give a whole number of at least 1")
        if self.device not in ("auto", "cpu", "cuda"):
            raise TrainerError(f"device is {self.device!r}; choose auto, cpu or cuda")


@dataclass(frozen=True)
class MlpOptions(Options):
    workload: str = "mlp"
    steps: int = 50
    micro_batch: int = 32
    lr: float = 0.001


@dataclass(frozen=True)
class LlamaShape:
    """The dimensions of a Llama. The defaults are the size ``tiny``."""

    layers: int = 2
    hidden: int = 64
    heads: int = 4
    kv_heads: int = 2
    ffn: int = 192
    vocab: int = 256
    tied: bool = False

    def __post_init__(self) -> None:
        if self.heads < 1 or self.hidden % (2 * self.heads):
            raise TrainerError(
                f"model.hidden / model.heads is {self.hidden} / {self.heads}; "
                "rotary positions need an even whole number"
            )
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise TrainerError(f"model.kv_heads is {self.kv_heads}; it must divide model.heads, {self.heads}")

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads


@dataclass(frozen=True)
class LlamaOptions(Options):
    workload: str = "llama"
    steps: int = 100
    micro_batch: int = 8
    lr: float = 3e-3
    model: LlamaShape = LlamaShape()
    sequence_length: int = 128
    warmup_steps: int | None = None
    min_lr: float | None = None
    weight_decay: float = 0.01
    clip_grad: float = 1.0
    data: tuple[str, ...] = ()


_OPTIONS: dict[str, type[Options]] = {"llama": LlamaOptions, "mlp": MlpOptions}
_Built = TypeVar("_Built", Options, LlamaShape)


def parse_options(text: str) -> Options:
    """Read a workload's options from JSON; keys that are left out take their defaults."""
    try:
        values = json.loads(text)
    except ValueError as error:
        raise TrainerError(f"the options are not JSON: {error}") from None
    if not isinstance(values, dict) or str(values.get("workload")) not in _OPTIONS:
        raise TrainerError(f"the options are {text}; give an object whose workload is one of {', '.join(_OPTIONS)}")
    if "model" in values:
        values["model"] = _build(LlamaShape, values["model"], "model")
    if "data" in values:
        values["data"] = (values["data"],) if isinstance(values["data"], str) else tuple(values["data"])
    return _build(_OPTIONS[values["workload"]], values, values["workload"])


def _build(kind: type[_Built], values: Any, name: str) -> _Built:
    known = [field.name for field in fields(kind)]
    if not isinstance(values, dict):
        raise TrainerError(f"{name} is {values!r}; give an object with the keys {', '.join(known)}")
    if unknown := sorted(set(values) - set(known)):
        raise TrainerError(f"{name} has no key {', '.join(unknown)}; its keys are {', '.join(known)}")
    return kind(**values)
