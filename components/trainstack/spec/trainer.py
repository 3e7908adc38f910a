"""The `trainer` entry: a built-in workload."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator, SerializeAsAny, ValidationInfo, field_validator

from trainstack.common.errors import suggest
from trainstack.spec.base import Conflict, Model, value_of
from trainstack.spec.llama import BuiltInModel, BuiltInModelOrPreset, Parallel, PartOfModel
from trainstack.spec.roles import Shorthand
from trainstack.spec.values import Amount, Count, Duration, Name, Place, Positive, Templates
from trainstack_trainer.options import FASHION_MNIST_URL, LATER_KEYS, SETTINGS


class Workload(Model):
    workload: str = Field(description="`llama`, `fashion-mnist` or `mlp`.")
    steps: Positive
    micro_batch: Positive
    lr: Amount
    accumulation: Positive = Field(1, description="Micro-batches per rank and step.")
    seed: Count = Field(0, description="Seeds the weights and the order of the data.")
    checkpoint_every: Count = Field(
        100, description="Steps between checkpoints. With 0, the run saves only at the end and when it is stopped."
    )
    keep_checkpoints: Positive = Field(2, description="How many of the newest checkpoints are kept.")
    log_every: Positive = Field(1, description="Steps between metrics.")
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where to compute. `auto` chooses CUDA if the run has real GPUs."
    )
    dtype: Literal["float32", "bfloat16"] = Field(
        "float32",
        description="The type to compute in. With `bfloat16`, the weights and the optimizer stay in `float32`.",
    )
    compile: bool = Field(False, description="Use `torch.compile`. The nodes need a C++ compiler.")
    parallel: Parallel = Field(
        default_factory=Parallel, description="The degrees of parallelism: `dp`, and for `llama` also `tp` and `zero`."
    )
    peer_timeout: Duration = Field(
        timedelta(minutes=15), description="How long the ranks wait for each other at the start."
    )
    tensorboard: bool = Field(False, description="Also write the metrics to `tensorboard/` in the output folder.")
    wandb: bool = Field(False, description="Also log to Weights & Biases. Put `WANDB_API_KEY` in `secrets`.")
    project: Name = Field("trainstack", description="The project in Weights & Biases.")
    profiler_path: Place | None = Field(
        None, description="Trace steps 3 to 5 of each try into this folder. If relative, it is in the output folder."
    )

    @classmethod
    def place_of(cls, key: str, beside: Mapping[Any, Any]) -> str | None:
        from trainstack.spec.run import RunSpec  # That module imports this one.

        return "to the run, beside `trainer`" if key in RunSpec.model_fields else None

    def options(self) -> dict[str, Any]:
        """The options that the workload is started with: every key, with presets resolved."""
        return self.model_dump(mode="json", exclude={"parallel", "peer_timeout", *self.unused_keys()}) | {
            "parallel": self.parallel.model_dump(include={"tp", "zero"}),
            "peer_timeout_seconds": self.peer_timeout.total_seconds(),
        }

    def unused_keys(self) -> set[str]:
        """The keys that the first release lacks, as far as they are at their defaults."""
        fields = type(self).model_fields
        return {key for key in LATER_KEYS if key in fields and getattr(self, key) == fields[key].default}

    def settings(self) -> dict[str, Any]:
        """The keys that do not decide the weights, without those at their defaults."""
        return self.model_dump(mode="json", include=set(SETTINGS), exclude_defaults=True)

    def paths(self) -> tuple[str, ...]:
        """The files and folders that the workload reads."""
        return ()

    def conflicts(self) -> Iterator[Conflict]:
        if others := self.parallel.model_dump(exclude={"dp"}, exclude_defaults=True):
            message = f"`{self.workload}` supports only `dp`. Remove {' and '.join(others)}."
            yield Conflict(("parallel",), f"{message} `llama` has tp and zero, and the `nanotron` entry pp, cp and ep.")


class Mlp(Workload):
    workload: Literal["mlp"]
    steps: Positive = Field(50, description="Optimizer steps.")
    micro_batch: Positive = Field(32, description="Samples per rank and forward pass.")
    lr: Amount = Field(0.001, description="Learning rate.")


class FashionMnist(Workload):
    workload: Literal["fashion-mnist"]
    epochs: Positive = Field(3, description="Passes over the 60,000 training images.")
    steps: Count = Field(0, description="Optimizer steps. With 0, `epochs` decides the number.")
    micro_batch: Positive = Field(100, description="Images per rank and forward pass.")
    lr: Amount = Field(0.1, description="Learning rate.")
    log_every: Positive = Field(10, description="Steps between metrics.")
    data: Templates = Field((), description="A folder with the four IDX files, gzipped or not.")
    download_url: Name = Field(
        FASHION_MNIST_URL, description="Where the files are downloaded from if the node does not have them."
    )

    def paths(self) -> tuple[str, ...]:
        return self.data

    def conflicts(self) -> Iterator[Conflict]:
        yield from super().conflicts()
        if len(self.data) > 1:
            yield Conflict(("data",), "the four files must be in one folder. Name only that.")
        if self.steps and "epochs" in self.model_fields_set:
            yield Conflict(("steps", "epochs"), "`steps` and `epochs` both say how long to train. Keep one.")


def _token_width(width: int) -> int:
    if width not in (2, 4):
        raise ValueError("expected 2, for uint16, or 4, for uint32.")
    return width


def _share(fraction: float) -> float:
    if not 0 < fraction < 1:
        raise ValueError("expected a share between 0 and 1, such as 0.01.")
    return fraction


class Llama(Workload):
    workload: Literal["llama"]
    init_from: Place | None = Field(
        None, description="Start from this model's weights and shape: a Hugging Face name, `./folder` or a checkpoint."
    )
    model: BuiltInModelOrPreset = Field(
        default_factory=BuiltInModel, description="The model's shape, or the name of a preset."
    )
    steps: Positive = Field(100, description="Optimizer steps.")
    micro_batch: Positive = Field(8, description="Sequences per rank and forward pass.")
    lr: Amount = Field(3e-3, description="Peak learning rate.")
    sequence_length: Positive = Field(128, description="Tokens per sequence.")
    warmup_steps: Count | None = Field(None, description="Steps of linear warm-up. Default: a tenth of `steps`.")
    schedule: Literal["cosine", "wsd"] = Field(
        "cosine",
        description="After the warm-up, `cosine` starts to decay at once. `wsd` stays at `lr` until the last "
        "`decay_steps`.",
    )
    decay_steps: Count | None = Field(
        None, description="For `wsd`: the number of final steps in which the rate decays. Default: a tenth of `steps`."
    )
    min_lr: Amount | None = Field(
        None, description="The learning rate at which the decay ends. Default: a tenth of `lr`."
    )
    weight_decay: Amount = Field(0.01, description="AdamW's weight decay.")
    clip_grad: Amount = Field(1.0, description="Largest gradient norm. 0 turns clipping off.")
    recompute: bool = Field(False, description="Recompute each layer in the backward pass, to save memory.")
    data: Templates = Field(
        (), description="Files, folders or globs of text or tokens. Default: Python's standard library."
    )
    tokenizer: Place | None = Field(
        None,
        description="A `tokenizer.json`, its folder as `./folder`, or a Hugging Face name. Default: each byte is a "
        "token.",
    )
    text_column: Name = Field("text", description="The key of the text in JSON Lines, or its column in Parquet.")
    token_bytes: Annotated[Positive, AfterValidator(_token_width)] | None = Field(
        None, description="The bytes per token, 2 or 4, for token files that do not state it."
    )
    allow_changed_data: bool = Field(False, description="Resume although the data has changed since the checkpoint.")
    val_data: Templates = Field((), description="Held-out files, folders or globs, on which `val_loss` is measured.")
    val_fraction: Annotated[Amount, AfterValidator(_share)] | None = Field(
        None, description="Instead of `val_data`: the share of `data` that is held out, such as 0.01."
    )
    eval_every: Count = Field(100, description="Steps between validations. With 0, the run validates only at the end.")
    eval_samples: Positive = Field(512, description="The most sequences that one validation reads.")
    export: Literal["hf"] | None = Field(
        None, description="With `hf`, the run writes `hf/` in the output folder at the end, for `from_pretrained`."
    )

    @field_validator("model", mode="before")
    @classmethod
    def _part_of_model(cls, given: Any, info: ValidationInfo) -> Any:
        is_part = info.data.get("init_from") and isinstance(given, Mapping)
        return PartOfModel.model_validate(given) if is_part else given

    def options(self) -> dict[str, Any]:
        model = self.model.stated() if self.init_from else self.model.shape() | self.model.constants()
        return super().options() | {"model": model}

    def paths(self) -> tuple[str, ...]:
        named = [name for name in (self.tokenizer, self.init_from) if name]
        local = [name for name in named if name.startswith((".", "/", "~")) or name.endswith(".json")]
        return (*self.data, *self.val_data, *local)

    def conflicts(self) -> Iterator[Conflict]:
        yield from self._parallel_conflicts()
        if self.warmup_steps is not None and self.warmup_steps > self.steps:
            yield Conflict(("warmup_steps", "steps"), f"the warm-up is longer than the {self.steps} steps. Shorten it.")
        yield from self._decay_conflicts()
        if self.val_data and self.val_fraction:
            message = "`val_data` and `val_fraction` both say what is held out. Keep one."
            yield Conflict(("val_fraction", "val_data"), message)
        # With `data` this cannot be checked: it may be a folder of token files that only the nodes can see.
        if self.model.shape()["vocab"] < 256 and not (self.tokenizer or self.data or self.init_from):
            yield Conflict(("model",), "text is read as bytes, so `vocab` must be at least 256.")

    def _decay_conflicts(self) -> Iterator[Conflict]:
        if self.decay_steps is None:
            return
        if self.schedule != "wsd":
            yield Conflict(("decay_steps", "schedule"), "only `schedule: wsd` uses it. Add that, or remove this key.")
        elif self.decay_steps + (self.warmup_steps or 0) > self.steps:
            message = f"the warm-up and the decay together are longer than the {self.steps} steps. Shorten one."
            yield Conflict(("decay_steps", "warmup_steps", "steps"), message)

    def _parallel_conflicts(self) -> Iterator[Conflict]:
        if others := self.parallel.model_dump(include={"pp", "cp", "ep"}, exclude_defaults=True):
            fix = f"Remove {' and '.join(others)}, or use the `nanotron` entry."
            yield Conflict(("parallel",), f"the built-in Llama has only dp, tp and zero. {fix}")
        if self.parallel.zero == 2:
            yield Conflict(("parallel",), "there is no ZeRO stage 2 here. Choose 1, or 3 to shard gradients too.")
        tp, shape = self.parallel.tp, self.model.stated() if self.init_from else self.model.shape()
        sizes = {key: shape[key] for key in ("kv_heads", "ffn", "vocab") if key in shape}
        sizes["sequence_length"] = self.sequence_length
        if uneven := [f"{key} {size}" for key, size in sizes.items() if size % tp]:
            message = f"tp {tp} does not divide {' or '.join(uneven)}. Change `tp`, or use multiples of it."
            yield Conflict(("parallel", "model", "sequence_length"), message)


_WORKLOADS: dict[str, type[Workload]] = {"llama": Llama, "mlp": Mlp, "fashion-mnist": FashionMnist}


def _workload(value: Any) -> Workload:
    if isinstance(value, Workload):
        return value
    keys = value if isinstance(value, Mapping) else {"workload": value}
    name = value_of("workload", keys)
    if not isinstance(name, str) or name not in _WORKLOADS:
        cause = "`workload` is needed." if name is None else f"there is no workload `{name}`."
        raise ValueError(f"{cause} {suggest(str(name), _WORKLOADS, 'workloads')}")
    return _WORKLOADS[name].model_validate(keys)


Trainer = Annotated[
    SerializeAsAny[Workload],
    PlainValidator(_workload, json_schema_input_type=Llama | Mlp | FashionMnist),
    Shorthand(Literal["llama", "mlp", "fashion-mnist"]),
]
