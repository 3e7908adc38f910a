"""What one GPU holds at one moment, and the fitted constants for what counting cannot tell."""

from typing import NamedTuple

GIB = 2**30


class Constants(NamedTuple):
    """`python -m benchmarks.memory` fits them."""

    activation_slack: float
    """Bytes taken per byte of saved activations, with the allocator's waste."""
    logit_bytes: float
    """Per logit, over all the copies that nanotron's loss makes."""
    gathered_copies: float
    """Tensor parallelism's buffers that wait to be freed, in undivided residual streams per layer."""
    gradient_copies: float
    """Gradients on their way into nanotron's accumulator under ZeRO, in copies of all of the rank's."""
    overhead_gib: float


FITTED = Constants(
    activation_slack=1.24, logit_bytes=9.1, gathered_copies=1.59, gradient_copies=0.82, overhead_gib=0.31
)


class Footprint(NamedTuple):
    """Each field after the first is multiplied by the constant in its place."""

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
