"""The sizes of a Llama run: parameters, batch and tokens."""

from dataclasses import dataclass

from trainstack.spec.llama import Parallel


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    tied: int
    """True if input and output share their embeddings."""

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden * (1 if self.tied else 2)

    @property
    def layer_parameters(self) -> int:
        attention = 2 * self.hidden**2 + 2 * self.hidden**2 * self.kv_heads // self.heads
        return attention + 3 * self.hidden * self.ffn + 2 * self.hidden

    @property
    def parameters(self) -> int:
        return self.embedding_parameters + self.layers * self.layer_parameters + self.hidden


@dataclass(frozen=True)
class Method:
    """The implementation choices that affect a run's memory. The defaults are those of a nanotron preset."""

    built_in: bool = False
    value_bytes: int = 2
    """The size of one value of the dtype in which the run computes."""
    fp32_gradients: bool = True
    """Whether nanotron accumulates gradients in fp32, for which it also keeps fp32 weights."""
    moments: int = 2
    """The optimizer's values per parameter."""
    sequence_parallel: bool = True
    alternating: bool = True
    """Whether the pipeline alternates forward and backward passes (1f1b), or runs all forward passes first."""


@dataclass(frozen=True)
class LlamaRun:
    """A run of the built-in Llama or of nanotron, with presets, defaults and its config file resolved."""

    shape: Shape
    sequence_length: int
    micro_batch: int
    accumulation: int
    steps: int
    parallel: Parallel
    """Its `dp` is always set."""
    recompute: bool = False
    method: Method = Method()

    @property
    def dp(self) -> int:
        return self.parallel.dp or 1

    @property
    def parameters(self) -> int:
        return self.shape.parameters

    @property
    def batch(self) -> int:
        """Sequences per step. Only `dp` multiplies it, because the other degrees split the same sequences."""
        return self.dp * self.micro_batch * self.accumulation

    @property
    def tokens_per_step(self) -> int:
        return self.batch * self.sequence_length

    @property
    def tokens(self) -> int:
        return self.tokens_per_step * self.steps

    def summary(self) -> str:
        return (
            f"{self.parameters:,} parameters; {self.batch:,} sequences and {self.tokens_per_step:,} tokens a step; "
            f"{self.tokens:,} tokens in {self.steps:,} steps; ranks: {self.parallel.product()}"
        )
