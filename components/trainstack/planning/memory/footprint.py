"""Counts the bytes that one GPU holds, for the built-in Llama and for nanotron.

Weights, gradients and optimizer state are counted exactly. The rest is scaled by constants fitted to measurements.
"""

from typing import NamedTuple

from trainstack.planning.llama import LlamaRun

GIB = 2**30


class Constants(NamedTuple):
    """The factors for what cannot be counted exactly. `python -m benchmarks.memory` fits them."""

    activation_slack: float
    """Bytes taken per byte of saved activations, with the allocator's waste."""
    logit_bytes: float
    """Bytes per logit, summed over all the copies that nanotron's loss makes."""
    gathered_copies: float
    """Tensor parallelism's buffers that wait to be freed, in undivided residual streams per layer."""
    gradient_copies: float
    """Gradients on their way into nanotron's accumulator under ZeRO, in copies of all of the rank's."""
    overhead_gib: float


FITTED = Constants(
    activation_slack=1.24, logit_bytes=9.1, gathered_copies=1.59, gradient_copies=0.82, overhead_gib=0.31
)


class Footprint(NamedTuple):
    """What one GPU holds at one moment. Each field after the first is scaled by the matching one of `Constants`."""

    counted: float
    """Bytes of weights, gradients, optimizer state and whatever else is known exactly."""
    activations: float = 0
    logits: float = 0
    """A number of values. The other fields are bytes."""
    gathered: float = 0
    gradients: float = 0
    overhead: float = GIB

    def total(self, constants: Constants) -> float:
        return self.counted + sum(size * factor for size, factor in zip(self[1:], constants, strict=True))


def rank_tokens(run: LlamaRun) -> float:
    """The tokens that one rank processes in one micro-batch."""
    return run.micro_batch * run.sequence_length / run.parallel.cp


def stream_bytes(run: LlamaRun) -> float:
    """One micro-batch's residual stream, before tensor parallelism divides it."""
    return rank_tokens(run) * run.shape.hidden * run.method.value_bytes


def saved_bytes(run: LlamaRun, layer_passes: int) -> float:
    """The bytes of activations that the layers save for the backward pass.

    `layer_passes` is the rank's layers times the micro-batches that await their backward pass.
    """
    if not run.recompute:
        return layer_passes * _layer_bytes(run)
    return layer_passes * stream_bytes(run) / _position_shards(run) + _layer_bytes(run)


def _position_shards(run: LlamaRun) -> int:
    return run.parallel.tp if run.method.sequence_parallel else 1


def _layer_bytes(run: LlamaRun) -> float:
    shape, method, tp = run.shape, run.method, run.parallel.tp
    norm_inputs = 2 * shape.hidden / _position_shards(run)
    # nanotron gathers the norms' outputs again in the backward pass. The built-in Llama saves them gathered.
    norm_outputs = 2 * shape.hidden if method.built_in else norm_inputs
    # Queries and the output; keys and values.
    attention = 2 * shape.hidden + 2 * shape.hidden * shape.kv_heads / shape.heads
    if method.built_in and method.value_bytes == _FLOAT:
        # In float32 the built-in Llama repeats keys and values for each query head, so that a fused kernel takes them.
        attention = 4 * shape.hidden
    # Gate, up, the gate's SiLU, and the product.
    feed_forward = 4 * shape.ffn
    return rank_tokens(run) * method.value_bytes * (norm_inputs + norm_outputs + (attention + feed_forward) / tp)


_FLOAT = 4


def built_in_footprints(run: LlamaRun) -> list[Footprint]:
    """The built-in Llama at the start of a step's last backward pass, and at its end, when all gradients exist.

    This is derived from `trainstack_trainer.layout`. `benchmarks.gpu` checks it, but only on one GPU.
    """
    sharded = run.parallel.zero or run.parallel.tp > 1
    start, end = _sharded_state(run) if sharded else _replica_state(run)
    return [Footprint(start + _loss_bytes(run), saved_bytes(run, run.shape.layers)), Footprint(end)]


def _replica_state(run: LlamaRun) -> tuple[float, float]:
    """The bytes of weights, gradients and optimizer state at those two moments, without sharding."""
    shape, one_copy = run.shape, _FLOAT * run.parameters
    # Weights and two moments, and DistributedDataParallel's buckets.
    resident = (4 if run.dp > 1 else 3) * one_copy
    accumulated = one_copy if run.accumulation > 1 else 0
    # Autocast's copies of the matrices are saved for the backward pass, except inside a layer that is recomputed.
    cast = shape.vocab * shape.hidden + (1 if run.recompute else shape.layers) * shape.layer_parameters
    casts = cast * run.method.value_bytes if run.method.value_bytes < _FLOAT else 0
    return resident + accumulated + casts, max(resident + accumulated, 4 * one_copy)


def _sharded_state(run: LlamaRun) -> tuple[float, float]:
    """The bytes of weights, gradients and optimizer state at those two moments, with ZeRO or tensor parallelism."""
    shape, tp, zero = run.shape, run.parallel.tp, run.parallel.zero
    parameters, layer, outer = run.parameters / tp, shape.layer_parameters / tp, shape.embedding_parameters / tp
    shard = _FLOAT * parameters / (run.dp if zero else 1)
    # ZeRO 3 gathers the current layer and the next. Lower stages keep whole gradients until the step's last pass.
    gathered = run.method.value_bytes * (outer + 2 * layer if zero == 3 else parameters)
    accumulated = 0 if run.accumulation == 1 else shard if zero == 3 else _FLOAT * parameters
    reducing = (run.method.value_bytes + _FLOAT) * max(outer, layer)
    return 3 * shard + gathered + accumulated, 4 * shard + reducing


def _loss_bytes(run: LlamaRun) -> float:
    """The bytes of the logits, their float32 copy and the log-probabilities.

    With tensor parallelism there is one more copy, because sharded logits cannot become their gradient in place.
    """
    value_bytes, tp = run.method.value_bytes, run.parallel.tp
    per_logit = value_bytes + _FLOAT * (1 + (value_bytes < _FLOAT) + (tp > 1))
    return per_logit * rank_tokens(run) * run.shape.vocab / tp


def nanotron_footprints(run: LlamaRun) -> list[Footprint]:
    """nanotron's first pipeline stage, which holds the most micro-batches, and its last, which holds the logits."""
    shape, pp = run.shape, run.parallel.pp
    if pp == 1:
        return [_stage(run, 0, shape.layers, shape.embedding_parameters)]
    table = shape.vocab * shape.hidden
    first, last = _layers_before(run, 1), shape.layers - _layers_before(run, pp - 1)
    return [_stage(run, 0, first, table), _stage(run, pp - 1, last, table)]


def _layers_before(run: LlamaRun, stage: int) -> int:
    """The number of layers in the pipeline stages before this one.

    A stage ends with the layer that takes it past its share of the compute. The output head counts toward the total.
    """
    shape = run.shape
    layer = 4 * shape.hidden + 3 * shape.ffn
    total = shape.layers * layer + shape.vocab
    return min(shape.layers, total * stage // (run.parallel.pp * layer) + 1)


def _stage(run: LlamaRun, index: int, layers: int, embedding_parameters: int) -> Footprint:
    tp, pp = run.parallel.tp, run.parallel.pp
    parameters = (layers * run.shape.layer_parameters + embedding_parameters) / tp
    waiting = min(run.accumulation, pp - index) if run.method.alternating else run.accumulation
    # Gathered buffers piled up only in measured runs without a pipeline. Presumably a pipeline's waits let the
    # allocator reuse them.
    gathers_pile_up = tp > 1 and pp == 1 and run.method.sequence_parallel
    return Footprint(
        counted=parameters * _bytes_per_parameter(run),
        activations=saved_bytes(run, layers * waiting),
        logits=waiting * rank_tokens(run) * run.shape.vocab / tp if index == pp - 1 else 0,
        gathered=layers * stream_bytes(run) if gathers_pile_up else 0,
        gradients=parameters * run.method.value_bytes if run.parallel.zero and run.method.fp32_gradients else 0,
    )


def _bytes_per_parameter(run: LlamaRun) -> float:
    method, zero = run.method, run.parallel.zero
    if method.fp32_gradients:
        gradient, optimizer = 4, 4 + 4 * method.moments
    else:
        gradient, optimizer = method.value_bytes, method.value_bytes * method.moments
    # DistributedDataParallel's copy of the gradients.
    buckets = method.value_bytes if run.dp > 1 and not zero else 0
    return method.value_bytes + gradient + buckets + optimizer / (run.dp if zero else 1)
