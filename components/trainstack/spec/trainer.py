"""The `trainer` entry: a built-in workload."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, SerializeAsAny

from trainstack.errors import suggest
from trainstack.spec.base import Conflict, Model
from trainstack.spec.values import Amount, Count, Positive, Templates

_SHAPE = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab")
_PRESETS = {
    "tiny": (2, 64, 4, 2, 192, 256),
    "160m": (12, 768, 12, 12, 3072, 65536),
    "410m": (24, 1024, 16, 16, 4096, 65536),
    "1b": (16, 2048, 16, 16, 5632, 65536),
    "3b": (28, 3072, 32, 32, 8192, 65536),
    "7b": (32, 4096, 32, 32, 11008, 65536),
    "13b": (40, 5120, 40, 40, 13824, 65536),
    "30b": (60, 6656, 52, 52, 17920, 65536),
    "70b": (80, 8192, 64, 8, 28672, 65536),
}
PresetName = Literal["tiny", "160m", "410m", "1b", "3b", "7b", "13b", "30b", "70b"]


class LlamaModel(Model):
    size: Annotated[PresetName, BeforeValidator(lambda name: str(name).lower())] = Field(
        "tiny", description="A preset, which the other keys override."
    )
    layers: Positive | None = Field(None, description="Transformer blocks.")
    hidden: Positive | None = Field(None, description="Width of the residual stream.")
    heads: Positive | None = Field(None, description="Attention heads.")
    kv_heads: Positive | None = Field(None, description="Key and value heads. With `heads` given, as many as those.")
    ffn: Positive | None = Field(None, description="Width of the feed-forward layers.")
    vocab: Positive | None = Field(None, description="Size of the vocabulary.")
    tied: bool = Field(False, description="Whether input and output share their embeddings.")

    def shape(self) -> dict[str, int]:
        """Every dimension as a number."""
        preset = dict(zip(_SHAPE, _PRESETS[self.size], strict=True))
        preset["kv_heads"] = self.heads or preset["kv_heads"]
        return {key: getattr(self, key) or preset[key] for key in _SHAPE} | {"tied": self.tied}

    def conflicts(self) -> Iterator[Conflict]:
        hidden, heads, kv_heads = (self.shape()[key] for key in ("hidden", "heads", "kv_heads"))
        if hidden % (2 * heads):
            message = f"hidden {hidden} / heads {heads} = {hidden / heads:g}, but a head's size must be even."
            yield Conflict(("hidden", "heads", "size"), f"{message} Make `hidden` a multiple of {2 * heads}.")
        if heads % kv_heads:
            yield Conflict(("kv_heads", "heads", "size"), f"{kv_heads} kv_heads must divide the {heads} heads.")


class Parallel(Model):
    dp: Positive | None = Field(None, description="Data-parallel replicas. It must equal the number of ranks.")


class Workload(Model):
    workload: str
    steps: Positive
    micro_batch: Positive
    lr: Amount
    accumulation: Positive = Field(1, description="Micro-batches per rank and step.")
    seed: Count = Field(0, description="Seeds the weights and the order of the data.")
    checkpoint_every: Count = Field(100, description="Steps between checkpoints. 0: only at the end and when stopped.")
    keep_checkpoints: Positive = Field(2, description="How many of the newest checkpoints are kept.")
    log_every: Positive = Field(1, description="Steps between metrics.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto`: CUDA if the run has real GPUs.")
    parallel: Parallel = Field(default_factory=Parallel, description="Degrees of parallelism.")

    def options(self) -> dict[str, Any]:
        """What the workload is started with: every key, with presets resolved."""
        return self.model_dump(mode="json", exclude={"parallel"})


class Mlp(Workload):
    workload: Literal["mlp"]
    steps: Positive = Field(50, description="Optimizer steps.")
    micro_batch: Positive = Field(32, description="Samples per rank and forward pass.")
    lr: Amount = Field(0.001, description="Learning rate.")


class Llama(Workload):
    workload: Literal["llama"]
    model: Annotated[
        LlamaModel, BeforeValidator(lambda given: {"size": given} if isinstance(given, str) else given)
    ] = Field(default_factory=LlamaModel, description="The model's shape, or the name of a preset.")
    steps: Positive = Field(100, description="Optimizer steps.")
    micro_batch: Positive = Field(8, description="Sequences per rank and forward pass.")
    lr: Amount = Field(3e-3, description="Peak learning rate.")
    sequence_length: Positive = Field(128, description="Tokens per sequence.")
    warmup_steps: Count | None = Field(None, description="Steps of linear warm-up. Default: a tenth of `steps`.")
    min_lr: Amount | None = Field(None, description="Where the cosine decay ends. Default: a tenth of `lr`.")
    weight_decay: Amount = Field(0.01, description="AdamW's weight decay.")
    clip_grad: Amount = Field(1.0, description="Largest gradient norm.")
    data: Templates = Field((), description="Text files or folders. Default: Python's standard library.")

    def options(self) -> dict[str, Any]:
        return super().options() | {"model": self.model.shape()}

    def conflicts(self) -> Iterator[Conflict]:
        if self.warmup_steps is not None and self.warmup_steps > self.steps:
            yield Conflict(("warmup_steps", "steps"), f"the warm-up is longer than the {self.steps} steps. Shorten it.")
        if self.model.shape()["vocab"] < 256:
            yield Conflict(("model",), "text is read as bytes, so `vocab` must be at least 256.")


_WORKLOADS: dict[str, type[Workload]] = {"llama": Llama, "mlp": Mlp}


def _workload(value: Any) -> Workload:
    if isinstance(value, Workload):
        return value
    keys = value if isinstance(value, Mapping) else {"workload": value}
    name = keys.get("workload")
    if not isinstance(name, str) or name not in _WORKLOADS:
        cause = "`workload` is needed." if name is None else f"there is no workload `{name}`."
        raise ValueError(f"{cause} {suggest(str(name), _WORKLOADS, 'workloads')}")
    return _WORKLOADS[name].model_validate(keys)


Trainer = Annotated[SerializeAsAny[Workload], PlainValidator(_workload, json_schema_input_type=Llama | Mlp)]
