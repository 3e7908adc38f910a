"""What a rank of nanotron holds."""

from trainstack.planning.llama import LlamaRun
from trainstack.planning.memory.activations import rank_tokens, saved_bytes, stream_bytes
from trainstack.planning.memory.footprint import Footprint


def footprints(run: LlamaRun) -> list[Footprint]:
    """The first stage holds the most micro-batches, and the last one the logits."""
    shape, pp = run.shape, run.parallel.pp
    if pp == 1:
        return [_stage(run, 0, shape.layers, shape.embedding_parameters)]
    table = shape.vocab * shape.hidden
    first, last = _layers_before(run, 1), shape.layers - _layers_before(run, pp - 1)
    return [_stage(run, 0, first, table), _stage(run, pp - 1, last, table)]


def _layers_before(run: LlamaRun, stage: int) -> int:
    """A stage ends with the layer that takes it past its share of the compute, in which the output head counts."""
    shape = run.shape
    layer = 4 * shape.hidden + 3 * shape.ffn
    total = shape.layers * layer + shape.vocab
    return min(shape.layers, total * stage // (run.parallel.pp * layer) + 1)


def _stage(run: LlamaRun, index: int, layers: int, embedding_parameters: int) -> Footprint:
    tp, pp = run.parallel.tp, run.parallel.pp
    parameters = (layers * run.shape.layer_parameters + embedding_parameters) / tp
    waiting = min(run.accumulation, pp - index) if run.method.alternating else run.accumulation
    # The measured runs show these only without a pipeline, whose waits presumably let the allocator reuse them.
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
