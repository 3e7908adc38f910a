"""The Llama's element-wise operations.

They are limited by memory bandwidth, and the derivatives that autograd builds make many passes over the activations. So
each has a hand-written backward pass, used where neither a fused kernel nor the compiler is available.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    out: Tensor
    if is_eager_on_cpu(x):
        out = _RmsNorm.apply(x, gain, epsilon)
    else:
        out = functional.rms_norm(x, gain.shape, gain.type_as(x), epsilon).type_as(x)
    return out


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary positions, pairing each channel with the one half a head further.

    ``sin`` must be negated in its first half.
    """
    turned: Tensor = _Rotate.apply(x, cos, sin) if is_eager_on_cpu(x) else x * cos + _swap_halves(x) * sin
    return turned.type_as(x)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    out: Tensor = _SwiGlu.apply(gate, up) if is_eager_on_cpu(gate) else functional.silu(gate) * up
    return out


def cross_entropy(logits_NV: Tensor, targets_N: Tensor) -> Tensor:
    """The mean cross-entropy, computed in float32."""
    logits_NV = logits_NV.float()
    if type(logits_NV) is not Tensor:
        return functional.cross_entropy(logits_NV, targets_N)
    loss: Tensor = _CrossEntropy.apply(logits_NV, targets_N)
    return loss


def is_eager_on_cpu(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and type(x) is Tensor and x.is_cpu and x.dtype == torch.float32


def _swap_halves(x: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat((second, first), dim=-1)


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(gain)).add_(epsilon).rsqrt_()
        normed: Tensor = x * scale
        ctx.save_for_backward(normed, scale, gain)
        return normed * gain

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        normed, scale, gain = ctx.saved_tensors
        work = grad * normed
        grad_gain = work.flatten(0, -2).sum(0)
        along = (work @ gain).unsqueeze(-1)
        torch.mul(grad, gain, out=work).addcmul_(normed, along, value=-1 / len(gain)).mul_(scale)
        return work, grad_gain, None


class _Rotate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # Expand the tables, since broadcasting them over the heads would cut the vectorised loops to one head's length.
        cos, sin = (table.expand(x.shape[-3:]).contiguous() for table in (cos, sin))
        ctx.save_for_backward(cos, sin)
        return _swap_halves(x).mul_(sin).addcmul_(x, cos)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return (grad * cos).addcmul_(_swap_halves(grad), sin, value=-1), None, None


class _SwiGlu(Function):
    """SwiGLU whose backward pass writes over tensors that are no longer needed, and so stays in the CPU's cache."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        opened = functional.silu(gate)
        ctx.save_for_backward(gate, up, opened)
        return opened * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up, opened = ctx.saved_tensors
        grad_up, grad_gate = opened.mul_(grad), grad * up
        return torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate), grad_up


class _CrossEntropy(Function):
    """Turns the log-probabilities into the gradient in place, where autograd makes two more tensors of their size."""

    @staticmethod
    def forward(ctx: Any, logits_NV: Tensor, targets_N: Tensor) -> Tensor:
        log_probabilities_NV = logits_NV.log_softmax(-1)
        ctx.save_for_backward(log_probabilities_NV, targets_N)
        return functional.nll_loss(log_probabilities_NV, targets_N)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        log_probabilities_NV, targets_N = ctx.saved_tensors
        weight = grad / len(targets_N)
        grad_NV = log_probabilities_NV.exp_().mul_(weight)
        return grad_NV.scatter_add_(1, targets_N[:, None], (-weight).expand(len(targets_N), 1)), None
