"""The native guard must notice all that the ordinary one does."""

import pytest
import torch

import firstlight
from firstlight.program.tensor_guards import TensorCheck

COUNT = 320


def inference_tensor(_):
    with torch.inference_mode():
        return torch.randn(4, 4)


CHANGES = {
    "shape": lambda xs: torch.randn(2, 8),
    "rank": lambda xs: torch.randn(4, 4, 1),
    "rank beyond five": lambda xs: torch.randn(4, 4, 1, 1, 1, 1),
    "strides": lambda xs: torch.randn(4, 4).t(),
    "dtype": lambda xs: torch.randint(9, (4, 4), dtype=torch.int32),
    "gradient flag": lambda xs: torch.randn(4, 4, requires_grad=True),
    "negation": lambda xs: torch._neg_view(torch.randn(4, 4)),
    "inference": inference_tensor,
    "sparse": lambda xs: torch.randn(4, 4).to_sparse(),
    "overlap": lambda xs: xs[0].view(4, 4),
}


def bump(xs):
    xs[0].add_(1)
    return [x * 2 for x in xs]


def whole_replays(compiled):
    return firstlight.explain(compiled).graphs[0].replays


@pytest.fixture(scope="module")
def warm():
    compiled, xs = firstlight.compile(bump), [torch.randn(4, 4) for _ in range(COUNT)]
    for _ in range(2):
        compiled(xs)
    return compiled, xs


def test_tensors_that_only_move_never_reach_the_ordinary_guard(warm, monkeypatch):
    compiled, xs = warm
    monkeypatch.setattr(TensorCheck, "__call__", None)
    before = firstlight.stats().replays
    for tensors in (xs, [x + 1 for x in xs]):
        assert torch.equal(compiled(tensors)[-1], tensors[-1] * 2)
    assert firstlight.stats().replays == before + 2


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(warm, change):
    compiled, xs = warm
    compiled(xs)
    before, changed = whole_replays(compiled), [*xs[:-1], CHANGES[change](xs)]
    result = compiled(changed)[-1]
    assert whole_replays(compiled) == before
    torch.testing.assert_close(result, changed[-1] * 2)
