"""What a Llama's layers save for the backward pass."""

from trainstack.planning.llama import LlamaRun


def rank_tokens(run: LlamaRun) -> float:
    """Of one micro-batch."""
    return run.micro_batch * run.sequence_length / run.parallel.cp


def stream_bytes(run: LlamaRun) -> float:
    """One micro-batch's residual stream, before tensor parallelism divides it."""
    return rank_tokens(run) * run.shape.hidden * run.method.value_bytes


def saved_bytes(run: LlamaRun, layer_passes: int) -> float:
    """`layer_passes` is the rank's layers times the micro-batches that await their backward pass."""
    if not run.recompute:
        return layer_passes * _layer_bytes(run)
    return layer_passes * stream_bytes(run) / _position_shards(run) + _layer_bytes(run)


def _position_shards(run: LlamaRun) -> int:
    return run.parallel.tp if run.method.sequence_parallel else 1


def _layer_bytes(run: LlamaRun) -> float:
    shape, method, tp = run.shape, run.method, run.parallel.tp
    norm_inputs = 2 * shape.hidden / _position_shards(run)
    # nanotron gathers these again in the backward pass. The built-in Llama keeps what it has gathered.
    norm_outputs = 2 * shape.hidden if method.built_in else norm_inputs
    # Queries and the output; keys and values.
    attention = 2 * shape.hidden + 2 * shape.hidden * shape.kv_heads / shape.heads
    if method.built_in and method.value_bytes == 4 and shape.kv_heads < shape.heads:
        # PyTorch has no fused kernel for grouped queries in float32: it repeats keys and values, and saves the scores.
        attention = 4 * shape.hidden + shape.heads * run.sequence_length
    # Gate, up, the gate's SiLU, and the product.
    feed_forward = 4 * shape.ffn
    return rank_tokens(run) * method.value_bytes * (norm_inputs + norm_outputs + (attention + feed_forward) / tp)
