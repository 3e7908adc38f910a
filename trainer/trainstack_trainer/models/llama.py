"""The Llama decoder.

Suffixes give a tensor's shape: B batch, S sequence, D hidden, H heads, K head size, V vocabulary.
The attribute names of the modules are the keys in a checkpoint: to rename one is to change the format.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainstack_trainer.options import LlamaShape

_NORM_EPSILON = 1e-5
_ROTARY_BASE = 10_000.0
_INITIAL_DEVIATION = 0.02


class Rotation:
    """Rotary positions for one sequence length, pairing each channel with the one half a head further."""

    def __init__(self, length: int, head_size: int, device: torch.device) -> None:
        frequencies = _ROTARY_BASE ** (-torch.arange(0, head_size, 2, device=device) / head_size)
        angles_SK = torch.outer(torch.arange(length, device=device), frequencies).repeat(1, 2)
        self._cos_SK, self._sin_SK = angles_SK.cos(), angles_SK.sin()

    def __call__(self, x_BHSK: Tensor) -> Tensor:
        first, second = x_BHSK.chunk(2, dim=-1)
        turned_BHSK = torch.cat((-second, first), dim=-1)
        return (x_BHSK * self._cos_SK + turned_BHSK * self._sin_SK).type_as(x_BHSK)


class Attention(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.q_proj = nn.Linear(shape.hidden, shape.hidden, bias=False)
        self.k_proj = nn.Linear(shape.hidden, shape.kv_heads * shape.head_size, bias=False)
        self.v_proj = nn.Linear(shape.hidden, shape.kv_heads * shape.head_size, bias=False)
        self.o_proj = nn.Linear(shape.hidden, shape.hidden, bias=False)

    def forward(self, x_BSD: Tensor, rotate: Rotation) -> Tensor:
        queries, keys, values = (
            project(x_BSD).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed_BHSK = functional.scaled_dot_product_attention(
            rotate(queries), rotate(keys), values, is_causal=True, enable_gqa=True
        )
        out_BSD: Tensor = self.o_proj(mixed_BHSK.transpose(1, 2).flatten(2))
        return out_BSD


class SwiGlu(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden, shape.ffn, bias=False)
        self.up_proj = nn.Linear(shape.hidden, shape.ffn, bias=False)
        self.down_proj = nn.Linear(shape.ffn, shape.hidden, bias=False)

    def forward(self, x_BSD: Tensor) -> Tensor:
        out_BSD: Tensor = self.down_proj(functional.silu(self.gate_proj(x_BSD)) * self.up_proj(x_BSD))
        return out_BSD


class Block(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.hidden, eps=_NORM_EPSILON)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden, eps=_NORM_EPSILON)
        self.mlp = SwiGlu(shape)

    def forward(self, x_BSD: Tensor, rotate: Rotation) -> Tensor:
        x_BSD = x_BSD + self.self_attn(self.input_layernorm(x_BSD), rotate)
        out_BSD: Tensor = x_BSD + self.mlp(self.post_attention_layernorm(x_BSD))
        return out_BSD


class Llama(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.embed_tokens = nn.Embedding(shape.vocab, shape.hidden)
        self.layers = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.hidden, eps=_NORM_EPSILON)
        self.lm_head = nn.Linear(shape.hidden, shape.vocab, bias=False)
        if shape.tied:
            self.lm_head.weight = self.embed_tokens.weight
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=_INITIAL_DEVIATION)

    def forward(self, tokens_BS: Tensor) -> Tensor:
        rotate = Rotation(tokens_BS.shape[1], self.head_size, tokens_BS.device)
        x_BSD = self.embed_tokens(tokens_BS)
        for layer in self.layers:
            x_BSD = layer(x_BSD, rotate)
        logits_BSV: Tensor = self.lm_head(self.norm(x_BSD))
        return logits_BSV
