"""What a rank of the built-in Llama holds. It follows `trainstack_trainer.layout`, and no measurement on a GPU."""

from trainstack.planning.llama import LlamaRun
from trainstack.planning.memory.activations import rank_tokens, saved_bytes
from trainstack.planning.memory.footprint import Footprint

_FLOAT = 4


def footprints(run: LlamaRun) -> list[Footprint]:
    """At the start of a step's last backward pass, and at its end, when every gradient exists."""
    sharded = run.parallel.zero or run.parallel.tp > 1
    start, end = _sharded_state(run) if sharded else _replica_state(run)
    return [Footprint(start + _loss_bytes(run), saved_bytes(run, run.shape.layers)), Footprint(end)]


def _replica_state(run: LlamaRun) -> tuple[float, float]:
    shape, one_copy = run.shape, _FLOAT * run.parameters
    # Weights and two moments, and DistributedDataParallel's buckets.
    resident = (3 + (run.dp > 1)) * one_copy
    accumulated = one_copy if run.accumulation > 1 else 0
    # Autocast's copies of the matrices are saved for the backward pass, except inside a layer that is recomputed.
    cast = shape.vocab * shape.hidden + (1 if run.recompute else shape.layers) * shape.layer_parameters
    casts = cast * run.method.value_bytes if run.method.value_bytes < _FLOAT else 0
    return resident + accumulated + casts, max(resident + accumulated, 4 * one_copy)


def _sharded_state(run: LlamaRun) -> tuple[float, float]:
    shape, tp, zero = run.shape, run.parallel.tp, run.parallel.zero
    parameters, layer, outer = run.parameters / tp, shape.layer_parameters / tp, shape.embedding_parameters / tp
    shard = _FLOAT * parameters / (run.dp if zero else 1)
    # Stage 3 gathers the layer at work and the next one. Below it, gradients stay whole until the step's last pass.
    gathered = run.method.value_bytes * (outer + 2 * layer if zero == 3 else parameters)
    accumulated = 0 if run.accumulation == 1 else shard if zero == 3 else _FLOAT * parameters
    reducing = (run.method.value_bytes + _FLOAT) * max(outer, layer)
    return 3 * shard + gathered + accumulated, 4 * shard + reducing


def _loss_bytes(run: LlamaRun) -> float:
    """The logits, their float32 copy and the log-probabilities. Divided logits cannot become a gradient in place."""
    value_bytes, tp = run.method.value_bytes, run.parallel.tp
    per_logit = value_bytes + _FLOAT * (1 + (value_bytes < _FLOAT) + (tp > 1))
    return per_logit * rank_tokens(run) * run.shape.vocab / tp
