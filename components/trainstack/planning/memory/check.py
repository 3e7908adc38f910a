"""Whether a run fits the memory of its GPUs."""

from collections.abc import Hashable

from trainstack.common.errors import Problem
from trainstack.planning.llama import LlamaRun
from trainstack.planning.memory import estimate
from trainstack.planning.memory.advice import advice
from trainstack.planning.memory.capacity import gpu_gib
from trainstack.planning.plan import RunPlan
from trainstack.planning.sizing import llama_run
from trainstack.spec.trainer import Llama

_USUAL_NODE_GPUS = 8
_MOST_REMEMBERED = 4096
_SIZING_KEYS = frozenset({"model", "parallel", "sequence_length", "micro_batch", "accumulation", "recompute"})
_runs: dict[Hashable, LlamaRun] = {}


def memory_problems(plan: RunPlan) -> list[Problem]:
    """An error if even the low estimate is too much, and a warning if the high one is."""
    spec = plan.spec
    on_gpus = spec.nanotron or (isinstance(spec.trainer, Llama) and spec.trainer.device != "cpu")
    if not (on_gpus and spec.gpu_count and (gib := gpu_gib(plan)) and (run := _sizes(plan))):
        return []
    needed = estimate(run)
    # Ranks that disagree with the degrees are an error of their own, and leave the layout open.
    if needed.high_gib <= gib or run.parallel.ranks != spec.world_size:
        return []
    too_large = needed.low_gib > gib
    # A frozen run may be training already, and must not hold up the rest of its stack.
    refused = too_large and spec.memory_check and not spec.frozen
    source = "`gpu_memory` is" if spec.gpu_memory else f"its {plan.gpu_type} has"
    cause = f"it {'will' if too_large else 'may'} run out of memory: it needs {needed} per GPU"
    fix = advice(run, gib, spec.node_gpus if spec.node_count > 1 else max(spec.node_gpus, _USUAL_NODE_GPUS))
    override = " To submit it as it is, set `memory_check: false`." * refused
    return [Problem((), f"{cause}, and {source} {gib:.4g} GiB. {fix}{override}", warning=not refused)]


def _sizes(plan: RunPlan) -> LlamaRun | None:
    """Building a nanotron config is slow, so the points of a sweep share it. Its `steps` may be another point's."""
    spec, entry = plan.spec, plan.spec.nanotron
    if entry is None:
        return llama_run(spec)
    key = (
        spec.world_size,
        *(getattr(entry, name) for name in _SIZING_KEYS),
        # Over a file, a key counts only if it is given.
        _SIZING_KEYS & entry.model_fields_set,
        entry.model and frozenset(entry.model.model_fields_set),
        repr((entry.config, entry.overrides, plan.run_files.nanotron_config)),
    )
    if (run := _runs.get(key)) is None and (run := llama_run(spec, plan.run_files)):
        if len(_runs) >= _MOST_REMEMBERED:
            _runs.clear()
        _runs[key] = run
    return run
