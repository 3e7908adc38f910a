"""The `trainer` entry: a built-in workload."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, SerializeAsAny

from trainstack.errors import suggest
from trainstack.spec.base import Conflict, Model
from trainstack.spec.llama import LlamaModel, ModelOrPreset, Parallel
from trainstack.spec.values import Amount, Count, Positive, Templates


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

    def conflicts(self) -> Iterator[Conflict]:
        if others := self.parallel.model_dump(exclude={"dp"}, exclude_defaults=True):
            message = f"a built-in workload supports only `dp`. Remove {' and '.join(others)}, or use `nanotron`."
            yield Conflict(("parallel",), message)


class Mlp(Workload):
    workload: Literal["mlp"]
    steps: Positive = Field(50, description="Optimizer steps.")
    micro_batch: Positive = Field(32, description="Samples per rank and forward pass.")
    lr: Amount = Field(0.001, description="Learning rate.")


class Llama(Workload):
    workload: Literal["llama"]
    model: ModelOrPreset = Field(default_factory=LlamaModel, description="The model's shape, or the name of a preset.")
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
        yield from super().conflicts()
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
