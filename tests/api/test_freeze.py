"""`freeze=True` keeps what is made of the parameters, in calls that need no gradients."""

import pytest
import torch
from public import counting

import firstlight


@pytest.mark.parametrize("freeze", [False, True])
def test_only_a_frozen_model_misses_a_write_through_data(freeze):
    model = torch.nn.Sequential(torch.nn.Linear(24, 40, bias=False), torch.nn.ReLU())
    compiled, x = firstlight.compile(model, freeze=freeze), torch.randn(9, 24)
    with torch.no_grad():
        compiled(torch.randn(9, 24))
        with counting() as counts:
            before = compiled(x)
            model[0].weight.data.neg_()
            torch.testing.assert_close(compiled(x), before if freeze else model(x))
            model[0].weight.mul_(2)
            torch.testing.assert_close(compiled(x), model(x))
    assert (counts.replays, counts.captures) == (3, 0)


def test_training_freezes_nothing():
    model = torch.nn.Linear(24, 40)
    compiled = firstlight.compile(model, freeze=True)
    with counting() as counts:
        for x in torch.randn(3, 9, 24):
            model.weight.data.neg_()
            torch.testing.assert_close(compiled(x), model(x))
    assert counts.replays == 2
