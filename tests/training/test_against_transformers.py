import pytest
import torch

from benchmarks.contestants.transformers_llama import their_llama
from trainstack_trainer.models.llama import Llama
from trainstack_trainer.models.operations import cross_entropy
from trainstack_trainer.options import LlamaShape


@pytest.mark.parametrize("shape", [LlamaShape(), LlamaShape(3, 48, 6, 6, 80, 300, tied=True)], ids=["grouped", "tied"])
def test_the_same_weights_give_the_same_logits_and_gradients(shape):
    torch.manual_seed(0)
    ours, theirs = Llama(shape), their_llama(shape)
    for parameter in ours.parameters():
        # Far from the first weights, with which attention is nearly uniform and positions hardly matter.
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.2)
    weights = ours.state_dict()
    theirs.load_state_dict({name: weights[name.removeprefix("model.")] for name in theirs.state_dict()})
    tokens, targets = torch.randint(shape.vocab, (2, 3, 40))

    found, expected = ours(tokens), theirs(tokens).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

    cross_entropy(found.flatten(0, 1), targets.flatten()).backward()
    torch.nn.functional.cross_entropy(expected.flatten(0, 1), targets.flatten()).backward()
    torch.testing.assert_close(
        {name: parameter.grad for name, parameter in ours.named_parameters()},
        {name.removeprefix("model."): parameter.grad for name, parameter in theirs.named_parameters()},
    )
