"""How tensor parallelism divides a Llama.

Attention is divided by heads, the feed-forward layers by width, the embeddings and the logits by vocabulary, and the
norms and the residual stream by position.
"""

from __future__ import annotations

from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)

_BY_POSITION, _BY_VOCABULARY = Shard(1), Shard(2)


def block_plan() -> dict[str, ParallelStyle]:
    return {
        "input_layernorm": SequenceParallel(),
        "self_attn": PrepareModuleInput(input_layouts=(_BY_POSITION, None), desired_input_layouts=(Replicate(), None)),
        **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        "self_attn.o_proj": RowwiseParallel(output_layouts=_BY_POSITION),
        "post_attention_layernorm": SequenceParallel(),
        "mlp": PrepareModuleInput(input_layouts=_BY_POSITION, desired_input_layouts=Replicate()),
        **{f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
        "mlp.down_proj": RowwiseParallel(output_layouts=_BY_POSITION),
    }


def outer_plan() -> dict[str, ParallelStyle]:
    return {
        "embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=_BY_POSITION),
        "norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=_BY_POSITION, output_layouts=_BY_VOCABULARY, use_local_output=False),
    }
