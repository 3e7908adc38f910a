"""A linear layer that multiplies through oneDNN on the CPU.

PyTorch gives float32 products to MKL, which runs at half of oneDNN's speed on AMD's processors with AVX-512.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from trainstack_trainer.models.operations import is_eager_on_cpu

_FASTER = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not (_FASTER and is_eager_on_cpu(input)) or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        out: Tensor = _Product.apply(input, self.weight)
        return out if self.bias is None else out + self.bias


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right.T``. It copies ``left`` unless that is contiguous."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return product


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _times_transposed(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        inputs, outputs = x.reshape(-1, x.shape[-1]).contiguous().T, grad.view(-1, len(weight)).T
        # The narrower of the two is the one to copy.
        narrow_inputs = len(inputs) < len(outputs)
        grad_weight = _times_transposed(inputs, outputs).T if narrow_inputs else _times_transposed(outputs, inputs)
        return _times_transposed(grad, weight.T), grad_weight
