"""The derivatives that are written out, against autograd's."""

import pytest
import torch
from torch.nn import functional

from trainstack_trainer.models import operations
from trainstack_trainer.models.linear import Linear


def assert_same(ours, theirs, *shapes):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]
    found, expected = ours(*inputs), theirs(*inputs)
    torch.testing.assert_close(found, expected)
    upstream = torch.randn(found.shape, generator=generator)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, upstream) for out in (found, expected)))


def test_rms_norm():
    assert_same(
        lambda x, gain: operations.rms_norm(x, gain, 0.1),
        lambda x, gain: functional.rms_norm(x, (8,), gain, 0.1),
        (2, 3, 8),
        (8,),
    )


def test_swiglu():
    assert_same(operations.swiglu, lambda gate, up: functional.silu(gate) * up, (2, 3, 8), (2, 3, 8))


def test_cross_entropy():
    targets = torch.tensor([0, 4, 4])
    assert_same(lambda x: operations.cross_entropy(x, targets), lambda x: functional.cross_entropy(x, targets), (3, 5))


@pytest.mark.parametrize(("batch", "inputs", "outputs"), [((2, 3), 4, 9), ((5,), 9, 4), ((1,), 1, 3), ((), 3, 1)])
def test_linear(batch, inputs, outputs):
    def ours(x, weight, bias):
        return torch.func.functional_call(Linear(inputs, outputs), {"weight": weight, "bias": bias}, x)

    assert_same(ours, functional.linear, (*batch, inputs), (outputs, inputs), (outputs,))
