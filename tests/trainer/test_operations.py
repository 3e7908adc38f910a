"""The derivatives that are written out, against autograd's."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from trainstack_trainer.models import linear, operations
from trainstack_trainer.models.cnn import Cnn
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


def ignoring_strides(left, right, *_):
    return left @ right.as_strided(right.shape, (right.shape[1], 1)).T


@pytest.mark.parametrize(
    "overloads",
    [
        None,
        {"default": lambda left, right, *_: left @ right.T},
        {"default": torch.ops.aten.mm.default, "binary": torch.ops.aten.mm.default},
        {"default": ignoring_strides, "binary": lambda left, plus, right, *_: ignoring_strides(left, right) + plus},
    ],
    ids=["missing", "one overload", "other arguments", "ignores strides"],
)
def test_products_fall_back_where_the_private_operator_is_not_as_expected(monkeypatch, overloads):
    operators = {"_linear_pointwise": SimpleNamespace(**overloads)} if overloads else {}
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**operators))
    monkeypatch.setattr(linear, "_FASTER", True)
    monkeypatch.setattr(linear, "_operator_works", linear._operator_works.__wrapped__)
    layers = Linear(4, 3), Linear(4, 3)
    assert_same(
        lambda x: sum(linear.project(x, *layers)),
        lambda x: sum(functional.linear(x, layer.weight, layer.bias) for layer in layers),
        (5, 4),
    )


@pytest.mark.skipif(not linear._FASTER, reason="needs AVX-512")
def test_this_pytorch_has_the_private_operator():
    assert linear._operator_works()


def test_the_cnn_computes_what_its_layers_do_in_the_usual_order():
    torch.manual_seed(0)
    model, images = Cnn(), torch.rand(3, 28, 28)
    x = images.unsqueeze(1)
    for convolve in (model.conv1, model.conv2):
        x = functional.max_pool2d(convolve(x).relu(), 2)
    x = functional.linear(x.flatten(1), model.fc1.weight, model.fc1.bias).relu()
    outputs = model(images), functional.linear(x, model.fc2.weight, model.fc2.bias)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), [*model.parameters()]) for out in outputs))
