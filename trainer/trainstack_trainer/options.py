"""The options of the built-in workloads, and their parsing. The stack file's models do the fuller validation."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from trainstack_trainer.errors import TrainerError

FASHION_MNIST_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"


@dataclass(frozen=True)
class Parallel:
    """The degree of tensor parallelism and the ZeRO stage. The run has ``ranks / tp`` data-parallel replicas."""

    tp: int = 1
    zero: int = 0

    def __post_init__(self) -> None:
        _check_count("parallel.tp", self.tp)
        if self.zero not in (0, 1, 3):
            raise TrainerError(f"parallel.zero is {self.zero!r}; choose 0, 1 or 3")


def _check_count(key: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or value < least:
        raise TrainerError(f"{key} is {value!r}; give a whole number of at least {least}")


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
    dtype: str = "float32"
    compile: bool = False
    parallel: Parallel = Parallel()
    peer_timeout_seconds: float = 900
    tensorboard: bool = False
    wandb: bool = False
    project: str = "trainstack"
    profiler_path: str | None = None

    def __post_init__(self) -> None:
        _check_count("steps", self.steps, least=0 if isinstance(self, FashionOptions) else 1)
        for key in ("micro_batch", "accumulation", "keep_checkpoints", "log_every"):
            _check_count(key, getattr(self, key))
        if self.dtype not in ("float32", "bfloat16"):
            raise TrainerError(f"dtype is {self.dtype!r}; choose float32 or bfloat16")
        if self.parallel != Parallel() and not isinstance(self, LlamaOptions):
            raise TrainerError(f"{self.workload} is only data-parallel; remove parallel")
        if self.device not in ("auto", "cpu", "cuda"):
            raise TrainerError(f"device is {self.device!r}; choose auto, cpu or cuda")


@dataclass(frozen=True)
class MlpOptions(Options):
    workload: str = "mlp"
    steps: int = 50
    micro_batch: int = 32
    lr: float = 0.001


@dataclass(frozen=True)
class FashionOptions(Options):
    workload: str = "fashion-mnist"
    steps: int = 0
    """With 0, as many as ``epochs`` take."""
    micro_batch: int = 100
    lr: float = 0.1
    log_every: int = 10
    epochs: int = 3
    data: tuple[str, ...] = ()
    download_url: str = FASHION_MNIST_URL

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count("epochs", self.epochs)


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
    recompute: bool = False
    data: tuple[str, ...] = ()
    tokenizer: str | None = None
    text_column: str = "text"

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count("sequence_length", self.sequence_length)
        divided = {f"model.{key}": getattr(self.model, key) for key in ("kv_heads", "ffn", "vocab")}
        for key, size in {**divided, "sequence_length": self.sequence_length}.items():
            if size % self.parallel.tp:
                raise TrainerError(f"{key} is {size}; make it a multiple of parallel.tp, {self.parallel.tp}")


_OPTIONS: dict[str, type[Options]] = {"llama": LlamaOptions, "mlp": MlpOptions, "fashion-mnist": FashionOptions}
_JSON_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "int": ((int,), "a whole number"),
    "float": ((int, float), "a number"),
    "bool": ((bool,), "true or false"),
    "str": ((str,), "a string"),
}
_Built = TypeVar("_Built", Options, LlamaShape, Parallel)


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
    if "parallel" in values:
        values["parallel"] = _build(Parallel, values["parallel"], "parallel")
    if "data" in values:
        paths = values["data"] if isinstance(values["data"], list) else [values["data"]]
        if not all(isinstance(path, str) for path in paths):
            raise TrainerError(f"data is {values['data']!r}; give a path or a list of paths")
        values["data"] = tuple(paths)
    return _build(_OPTIONS[values["workload"]], values, values["workload"])


def _build(kind: type[_Built], values: Any, name: str) -> _Built:
    known = [field.name for field in fields(kind)]
    if not isinstance(values, dict):
        raise TrainerError(f"{name} is {values!r}; give an object with the keys {', '.join(known)}")
    if unknown := sorted(set(values) - set(known)):
        raise TrainerError(f"{name} has no key {', '.join(unknown)}; its keys are {', '.join(known)}")
    for field in fields(kind):
        if field.name in values:
            _check_type(field.name, values[field.name], str(field.type))
    return kind(**values)


def _check_type(key: str, value: object, annotation: str) -> None:
    plain = annotation.removesuffix(" | None")
    if plain in _JSON_TYPES and not (value is None and plain != annotation):
        types, wanted = _JSON_TYPES[plain]
        if type(value) not in types:
            raise TrainerError(f"{key} is {value!r}; give {wanted}")
