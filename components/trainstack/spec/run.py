"""A training run."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Unpack

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from trainstack.common.limits import MAX_NODES, MAX_PER_NODE
from trainstack.common.names import PLACEHOLDER
from trainstack.spec import template
from trainstack.spec.base import Conflict, Model
from trainstack.spec.metrics import Metrics
from trainstack.spec.nanotron import Nanotron
from trainstack.spec.notify import Notify
from trainstack.spec.resume import Resume
from trainstack.spec.roles import (
    DERIVED,
    IDENTITY,
    NEITHER,
    NEXT_JOB,
    NO_PLACEHOLDERS,
    PLACEHOLDERS,
    SCHEDULING,
    TEXT,
    Late,
    Shorthand,
    keys_with,
)
from trainstack.spec.sample import Sample
from trainstack.spec.sweep import Sweep
from trainstack.spec.trainer import FashionMnist, Llama, Trainer
from trainstack.spec.values import (
    Count,
    Cpus,
    Duration,
    JsonOptions,
    Name,
    Names,
    Options,
    Positive,
    Priority,
    Secrets,
    Size,
    Variables,
    Words,
)

if TYPE_CHECKING:
    from trainstack.spec.keys import RunKeys

ENTRIES = ("script", "module", "function", "command", "trainer", "nanotron")
USUAL_NODE_GPUS = 8
_MODULE = r"[^\W\d]\w*(\.[^\W\d]\w*)*"


def _module(name: str) -> str:
    if not re.fullmatch(_MODULE, name) or name.endswith(".py"):
        raise ValueError("expected a module's name, such as package.train. For a file, use `script`.")
    return name


def _function(value: Any) -> Any:
    pattern = rf"({_MODULE}|[^\0\n]+\.py):[^\W\d]\w*"
    if not callable(value) and not (isinstance(value, str) and re.fullmatch(pattern, value)):
        raise ValueError("expected package.module:name, or a file's path as in path/train.py:name.")
    return value


Function = Annotated[
    str | Callable[..., Any], PlainValidator(_function, json_schema_input_type=str), Shorthand(Callable[..., Any])
]


# A YAML 1.1 reader turns `no` into false.
Precision = Annotated[
    Literal["no", "fp16", "bf16", "fp8"], BeforeValidator(lambda given: "no" if given is False else given)
]


class Accelerate(Model):
    config_file: Name | None = Field(
        None,
        description="A file from `accelerate config`, read at preview. The run's nodes and processes replace those in "
        "the file.",
    )
    mixed_precision: Precision | None = Field(
        None, description="`no`, `fp16`, `bf16` or `fp8`. Default: that of `config_file`, else `no`."
    )


class RunSpec(Model):
    """What a run computes and how it is scheduled. It needs only its entry."""

    script: Annotated[Name | None, IDENTITY, NO_PLACEHOLDERS] = Field(
        None, description="A Python file inside `code` or `workdir`. Without either key, the file is shipped alone."
    )
    module: Annotated[Annotated[Name, AfterValidator(_module)] | None, IDENTITY] = Field(
        None, description="A module, as for `python -m`."
    )
    function: Annotated[Function | None, IDENTITY, DERIVED] = Field(
        None,
        description="`package.module:name` or `path/file.py:name`, called with `params`.",
    )
    command: Annotated[Words | None, IDENTITY, TEXT, PLACEHOLDERS, Late([PLACEHOLDER])] = Field(
        None, description="A program and its arguments, as a list. No shell reads it."
    )
    trainer: Annotated[Trainer | None, IDENTITY, PLACEHOLDERS, Late()] = Field(None, description="A built-in workload.")
    nanotron: Annotated[Nanotron | None, IDENTITY, DERIVED, PLACEHOLDERS] = Field(
        None, description="A nanotron run, from a preset or a config file."
    )
    args: Annotated[Words, IDENTITY, TEXT, PLACEHOLDERS, Late()] = Field(
        (), description="Arguments of the script, module or command."
    )
    params: Annotated[JsonOptions, AfterValidator(template.check), IDENTITY, PLACEHOLDERS, Late()] = Field(
        {}, description="Keyword arguments of the function."
    )
    # A point's values reach the fingerprint through the keys in which they are used.
    sweep: Annotated[Sweep | None, NEITHER] = Field(
        None, description="A grid or a list of [points](sweeps.md), each of which is a run."
    )
    sample: Annotated[Sample | None, NEITHER] = Field(
        None,
        description="Points that are [drawn at random](sweeps.md#random-search), alone or for each point of `sweep`.",
    )
    # A target whose scheduler enforces it adds it to the job's scheduling. Elsewhere a change touches no job.
    max_parallel: Annotated[Positive | None, NEITHER] = Field(
        None, description="For a sweep: how many points may [hold resources at once](sweeps.md#how-many-run-at-once)."
    )
    after: Annotated[Names, IDENTITY, DERIVED] = Field(
        (), description="Runs or sweeps that must [complete first](sweeps.md#pipelines)."
    )
    continue_from: Annotated[Name | None, IDENTITY, DERIVED] = Field(
        None,
        description="The name or id of another run. This run [starts with a copy](continuing.md) of that run's folder.",
    )
    launcher: Annotated[Literal["torchrun", "accelerate", "direct", "none"] | None, IDENTITY, DERIVED] = Field(
        None,
        description="[How the workers are started](nodes.md#launchers): `torchrun`, `accelerate`, `direct` or `none`. "
        "Default: `none` for `command`. Other runs get torchrun's rank variables without starting "
        "torchrun.",
    )
    accelerate: Annotated[Accelerate, IDENTITY, DERIVED] = Field(
        default_factory=Accelerate, description="Options of `launcher: accelerate`."
    )

    code: Annotated[Name | None, IDENTITY, DERIVED, TEXT, NO_PLACEHOLDERS] = Field(
        None, description="A folder of your code. A snapshot of it is shipped, and the run starts in a copy of that."
    )
    links: Annotated[Names, IDENTITY, DERIVED, TEXT, NO_PLACEHOLDERS] = Field(
        (),
        description="Symbolic links in `code` that [stay links](code.md#links), instead of being replaced by copies.",
    )
    workdir: Annotated[Name | None, IDENTITY, TEXT, NO_PLACEHOLDERS, Late(PLACEHOLDER)] = Field(
        None, description="Instead of `code`: a folder that is already on the nodes."
    )
    image: Annotated[Name | None, IDENTITY, TEXT, NO_PLACEHOLDERS, Late(PLACEHOLDER)] = Field(
        None, description="The container image, on targets that use one."
    )
    python: Annotated[Name | None, IDENTITY, TEXT, NO_PLACEHOLDERS, Late()] = Field(
        None, description="The interpreter. Default: `python` on the node's PATH."
    )
    setup: Annotated[Names, IDENTITY, Late()] = Field(
        (), description="Shell lines that run first on each node. Their exports reach the workers."
    )
    packages: Annotated[Names, IDENTITY, TEXT, Late()] = Field(
        (),
        description="Packages that pip installs first on each node, without changing the interpreter's own "
        "environment.",
    )
    env: Annotated[Variables, IDENTITY, TEXT, PLACEHOLDERS, Late()] = Field({}, description="Environment variables.")
    secrets: Annotated[Secrets, IDENTITY, DERIVED] = Field(
        {}, repr=False, description="Environment variables whose values are never shown or stored in the clear."
    )

    nodes: Annotated[Annotated[Positive, Field(le=MAX_NODES)] | None, IDENTITY, DERIVED] = Field(
        None, description="The number of nodes. Default: one."
    )
    # The GPUs of a node also give the default of `processes_per_node`, which is in the fingerprint.
    gpus_per_node: Annotated[Annotated[Count, Field(le=MAX_PER_NODE)] | None, IDENTITY, SCHEDULING, DERIVED] = Field(
        None, description="The number of GPUs on each node. Default: none."
    )
    gpus: Annotated[Count | None, IDENTITY, SCHEDULING, DERIVED] = Field(
        None,
        description="The total number of GPUs. Any two of `gpus`, `nodes` and `gpus_per_node` determine the third.",
    )
    processes_per_node: Annotated[Annotated[Positive, Field(le=MAX_PER_NODE)] | None, IDENTITY, DERIVED] = Field(
        None, description="The number of ranks on each node. Default: one per GPU, or one without GPUs."
    )
    gpu_type: Annotated[Name | None, SCHEDULING, DERIVED] = Field(
        None, description="The type of GPU, such as H100. Default: the queue's type."
    )
    gpu_memory: Annotated[Size | None, NEITHER] = Field(
        None, description="The memory of one GPU, such as 80Gi. Default: that of `gpu_type`."
    )
    memory_check: Annotated[bool, NEITHER] = Field(
        True,
        description="With `false`, preview only warns of a Llama run that is too large for its GPUs, instead of "
        "refusing it.",
    )
    cpus_per_node: Annotated[Annotated[Cpus, Field(le=MAX_PER_NODE)] | None, SCHEDULING] = Field(
        None, description="The number of CPUs on each node, which may be fractional."
    )
    memory_per_node: Annotated[Size | None, SCHEDULING, DERIVED] = Field(
        None, description="The memory of each node, such as 64Gi."
    )

    queue: Annotated[Name | None, SCHEDULING, DERIVED] = Field(
        None, description="The queue to run in, by its name under `queues`."
    )
    mounts: Annotated[Names, SCHEDULING, DERIVED] = Field(
        (), description="The storage to mount, by its names under `storage`."
    )
    priority: Annotated[Priority | None, SCHEDULING, DERIVED] = Field(
        None, description="A number, or the name of a priority. Among waiting runs, the higher priority goes first."
    )
    time_limit: Annotated[Duration | None, SCHEDULING] = Field(
        None,
        description="The run fails after running for this long. That covers all tries together on Slurm and under "
        "Kueue, and each try elsewhere. On Volcengine it is the job's `MaxRuntimeSeconds`.",
    )
    retries: Annotated[Count, SCHEDULING] = Field(
        0, description="How many times the whole run is restarted after a failure."
    )
    give_up_after: Annotated[Annotated[Positive, Field(ge=2)] | None, NEXT_JOB] = Field(
        None,
        description="End the run once this many tries in a row have [failed alike, without progress](failures.md).",
    )
    stall_timeout: Annotated[Duration | None, NEXT_JOB] = Field(
        None, description="After this long [without progress](stalls.md), the stacks are recorded and the try fails."
    )
    notify: Annotated[Notify | None, NEXT_JOB] = Field(
        None, repr=False, description="A webhook that is [told](notify.md) when the run starts, ends, fails or stalls."
    )
    resume: Annotated[Resume | None, NEXT_JOB, PLACEHOLDERS] = Field(
        None, description="Arguments that are added when the run [has a checkpoint](resuming.md)."
    )
    stop_grace: Annotated[Duration | None, NEXT_JOB] = Field(
        None, description="How long the workers have to [save after SIGTERM](resuming.md#stop_grace). Default: 30s."
    )
    metrics: Annotated[Metrics, NEXT_JOB] = Field(
        default_factory=Metrics,
        description="Patterns that find metrics in the log, and the metric that picks a sweep's best point.",
    )
    wait: Annotated[Literal["submitted", "running", "completed"], NEITHER] = Field(
        "submitted", description="What `pulumi up` waits for: `submitted`, `running` or `completed`."
    )
    output: Annotated[Name | None, NEITHER, TEXT, NO_PLACEHOLDERS, Late()] = Field(
        None,
        description="The folder for checkpoints, logs and metrics. Default: a new folder for each version of the run.",
    )
    attempt: Annotated[Positive, IDENTITY] = Field(
        1, description="Raise it to run the same thing again, from the start."
    )
    suspend: Annotated[bool, SCHEDULING] = Field(
        False, description="Stop the job and keep its folder, to resume later."
    )
    protect: Annotated[bool, NEITHER] = Field(False, description="Pulumi refuses to replace or delete the run.")
    on_code_change: Annotated[Literal["replace", "keep"], NEITHER] = Field(
        "replace",
        description="With `replace`, a change to the code makes a new run. With `keep`, a submitted run [stays on its "
        "snapshot](changing.md).",
    )
    frozen: Annotated[bool, NEITHER] = Field(False, description="Leave a submitted run as it is, whatever changes.")

    slurm: Annotated[Options, NEITHER] = Field({}, description="Options for Slurm. Other targets ignore them.")
    kubernetes: Annotated[Options, NEITHER] = Field(
        {}, description="Options for Kubernetes. Other targets ignore them."
    )
    volcengine: Annotated[Options, NEITHER] = Field(
        {}, description="Options for Volcengine. Other targets ignore them."
    )
    airflow: Annotated[Options, NEITHER] = Field({}, description="Options for Airflow. Other targets ignore them.")

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[RunKeys]) -> None: ...

    @property
    def is_sweep(self) -> bool:
        """Whether it stands for a run for each point. The spec of a point is no sweep."""
        return self.sweep is not None or self.sample is not None

    @property
    def function_file(self) -> str | None:
        """The file's path, if `function` names one."""
        source = self.function.rpartition(":")[0] if isinstance(self.function, str) else ""
        return source if source.endswith(".py") else None

    @property
    def function_name(self) -> Any:
        """The name of a function that is given as an object, or else `function` as it is written."""
        return getattr(self.function, "__name__", self.function)

    @property
    def entry_file(self) -> str | None:
        """The Python file that the entry names, as it is written: a script, nanotron's script or a function's file."""
        return self.nanotron.script if self.nanotron else self.script or self.function_file

    @property
    def entry(self) -> str:
        """Which of the entry keys is given."""
        return next((key for key in ENTRIES if getattr(self, key) is not None), "")

    @property
    def started_by(self) -> str:
        """The launcher that starts the ranks. The default counts as torchrun, whose variables it gives them."""
        return self.launcher or ("none" if self.entry == "command" else "torchrun")

    @classmethod
    def place_of(cls, key: str, beside: Mapping[Any, Any]) -> str | None:
        is_of_a_workload = key in Llama.model_fields or key in FashionMnist.model_fields
        return "under `trainer`" if beside.get("trainer") and is_of_a_workload else None

    @property
    def needs_torch(self) -> bool:
        """Whether its entry or its launcher is sure to import PyTorch."""
        return bool(self.trainer or self.nanotron or self.launcher in ("torchrun", "accelerate"))

    @property
    def launcher_python(self) -> str:
        """The interpreter that starts the node launcher.

        The run's `python` is used only if it is an absolute path and there is no `setup`. Otherwise it may not be found
        until `setup` has run.
        """
        return self.python if self.python and self.python.startswith("/") and not self.setup else "python3"

    @property
    def node_count(self) -> int:
        if self.nodes is None and self.gpus and self.gpus_per_node:
            return max(1, self.gpus // self.gpus_per_node)
        if self.nodes is None and self.nanotron:
            on_cpus = 0 in (self.gpus, self.gpus_per_node)
            per_node = self.processes_per_node or self.gpus_per_node or (1 if on_cpus else USUAL_NODE_GPUS)
            return math.ceil((self.gpus or self.nanotron.parallel.ranks) / per_node)
        return self.nodes or 1

    @property
    def node_gpus(self) -> int:
        if self.nanotron and self.gpus is None and self.gpus_per_node is None:
            return self.processes_per_node or self._nanotron_node_gpus(self.nanotron)
        return (self.gpus or 0) // self.node_count if self.gpus_per_node is None else self.gpus_per_node

    def _nanotron_node_gpus(self, entry: Nanotron) -> int:
        if self.nodes and entry.parallel.dp is None:
            return USUAL_NODE_GPUS
        return max(1, entry.parallel.ranks // self.node_count)

    @property
    def node_processes(self) -> int:
        return self.processes_per_node or self.node_gpus or 1

    @property
    def gpu_count(self) -> int:
        return self.node_count * self.node_gpus

    @property
    def world_size(self) -> int:
        return self.node_count * self.node_processes

    def conflicts(self) -> Iterator[Conflict]:
        yield from self._entry_conflicts()
        yield from self._rank_conflicts()
        yield from self._launcher_conflicts()
        if self.code and self.workdir:
            yield Conflict(("workdir", "code"), "`code` ships a folder and `workdir` uses one in place. Keep one.")
        if self.links and not self.code:
            yield Conflict(
                ("links",), "these are links in `code`, which the run does not have. Add it, or remove them."
            )
        for name in self.env.keys() & self.secrets.keys():
            yield Conflict(("env", "secrets"), f"{name} is in both `env` and `secrets`. Keep one.")
        for key in keys_with(RunSpec, NO_PLACEHOLDERS):
            if template.names(getattr(self, key)):
                yield Conflict((key,), "nothing is substituted in this key. Write the value out.")
        for key in keys_with(RunSpec, PLACEHOLDERS):
            yield from self._unresolved(key)

    def _entry_conflicts(self) -> Iterator[Conflict]:
        given = tuple(key for key in ENTRIES if getattr(self, key) is not None)
        if not given:
            yield Conflict(ENTRIES, f"there is nothing to run. Add one of: {', '.join(ENTRIES)}.")
        elif len(given) > 1:
            yield Conflict(given[::-1], f"a run has one entry, but this has {' and '.join(given)}. Keep one.")
        if self.command is not None and not any(self.command[:1]):
            yield Conflict(("command",), "the command is empty. Name a program.")
        if self.args and self.entry in ("function", "trainer"):
            where = "`params`" if self.entry == "function" else "its own keys"
            yield Conflict(("args", *ENTRIES), f"a {self.entry} takes no arguments. Use {where}.")
        if self.resume and self.entry in ("function", "trainer"):
            fix = "It resumes by itself, so" if self.trainer else "Have it look for its checkpoint, and"
            message = f"this adds arguments, and a {self.entry} takes none. {fix} remove `resume`."
            yield Conflict(("resume", *ENTRIES), message)
        if self.params and self.entry not in ("function", ""):
            yield Conflict(("params", *ENTRIES), f"only a function takes params. Give a {self.entry} `args`.")

    def _rank_conflicts(self) -> Iterator[Conflict]:
        ranks = ("gpus", "nodes", "gpus_per_node", "processes_per_node")
        if self.gpus and (self.node_count > MAX_NODES or self.node_gpus > MAX_PER_NODE):
            most = f"a run has at most {MAX_NODES:,} nodes of {MAX_PER_NODE:,} GPUs"
            yield Conflict(ranks, f"this makes {self.node_count:,} x {self.node_gpus:,}, and {most}. Ask for fewer.")
        elif self.gpus is not None and self.gpus != self.gpu_count:
            product = f"{self.node_count} nodes x {self.node_gpus} gpus_per_node = {self.gpu_count}"
            yield Conflict(ranks, f"{product}, not {self.gpus}. Every node gets as many GPUs: make them multiply.")
        elif self.trainer:
            parallel = self.trainer.parallel
            if parallel.dp and parallel.ranks != self.world_size:
                message = f"`parallel` needs {parallel.product()} ranks, but the run has {self.world_size} ranks."
                yield Conflict(("trainer", *ranks), f"{message} Make them equal, or leave `dp` out.")
            elif self.world_size % parallel.tp:
                message = f"parallel.tp is {parallel.tp}, but the run has {self.world_size} ranks."
                yield Conflict(("trainer", *ranks), f"{message} Give it a multiple of {parallel.tp}.")
            if 0 < self.node_gpus < self.node_processes:
                yield Conflict(ranks[::-1], f"each rank needs a GPU of its own, and a node has {self.node_gpus}.")
            if self.started_by == "none" and self.world_size > 1:
                yield Conflict(("launcher",), "a workload starts no ranks by itself. Use torchrun or direct.")

    def _launcher_conflicts(self) -> Iterator[Conflict]:
        if self.accelerate.config_file or self.accelerate.mixed_precision:
            if self.started_by != "accelerate":
                yield Conflict(("accelerate", "launcher"), "these options need `launcher: accelerate`. Add that.")
            elif self.trainer:
                yield Conflict(("accelerate",), "a built-in workload does not read these options. Remove them.")
        if self.nanotron and self.started_by not in ("torchrun", "direct"):
            yield Conflict(("launcher",), "nanotron needs each of its ranks started for it. Use torchrun or direct.")

    def _unresolved(self, key: str) -> Iterator[Conflict]:
        """Reports placeholders in the key's value that name a storage not in `mounts`, or a run not in `after`."""
        value = self.trainer.options() if key == "trainer" and self.trainer else getattr(self, key)
        for name in template.names(value.model_dump() if isinstance(value, Model) else value):
            if name.startswith("storage.") and name.removeprefix("storage.") not in self.mounts:
                yield Conflict((key, "mounts"), f"`{name}` is not mounted. Add it to the run's `mounts`.")
            if (other := template.RUN_RESULT.fullmatch(name)) and other[1] not in self.after:
                yield Conflict((key, "after"), f"`{name}` is ready only when that run is. Add it to `after`.")
