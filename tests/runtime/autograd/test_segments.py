"""A long backward runs in segments."""

import pytest
import torch
from public import counting
from side_by_side import compare, training_step
from sweeps import fuzz
from torch import nn

import firstlight
from firstlight.eager import segments


@pytest.fixture
def tiny_segments(monkeypatch):
    monkeypatch.setattr(segments, "_SEGMENT_BYTES", 1)
    monkeypatch.setattr(segments, "_MANY_LEAVES", 1)


def test_late_layers_get_their_gradients_before_early_ones_are_computed():
    model = nn.Sequential(
        *[f() for _ in range(6) for f in (lambda: nn.Linear(1024, 1024), nn.Tanh)]
    )
    compiled, replays_so_far = firstlight.compile(model), []
    compiled(torch.randn(2, 1024))
    for layer in model[::2]:
        layer.weight.register_post_accumulate_grad_hook(
            lambda _: replays_so_far.append(firstlight.stats().replays - before)
        )
    loss = compiled(torch.randn(2, 1024)).sum()
    before = firstlight.stats().replays
    loss.backward()
    assert replays_so_far == [1, 1, 2, 2, 3, 3]


def test_weights_that_a_loop_shares_start_no_segment():
    layer = nn.Linear(1500, 1500)

    def loop(x):
        for _ in range(4):
            x = layer(x).tanh()
        return x

    compiled = firstlight.compile(loop)
    with counting() as counts:
        for _ in range(2):
            compiled(torch.randn(2, 1500)).sum().backward()
    assert counts.replays == 2


def test_half_precision_gradients_of_a_result_add_up_in_eagers_order():
    def model(x):
        hidden = x * 3
        return hidden, hidden * 5 + hidden * 7 + hidden * 11

    compiled = firstlight.compile(model, fullgraph=True)
    for _ in range(3):
        x, *tangents = torch.randn(3, 500, dtype=torch.bfloat16)
        x.requires_grad_()
        with counting() as counts:
            ours, eager = (torch.autograd.grad(f(x), x, tangents)[0] for f in (compiled, model))
        assert torch.equal(ours, eager)
    assert counts.replays > 2 and not counts.eager_calls


def transformer():
    return nn.Transformer(8, 2, 2, 2, 16, batch_first=True)


@pytest.mark.parametrize("memory_budget", [1.0, 0.3])
def test_segments_give_eagers_gradients(tiny_segments, memory_budget):
    def setup(compile):
        model = transformer()
        return training_step(compile(lambda x: model(x, x.flip(1))), model, 2, 3, 8)

    with counting() as counts:
        compare(setup, memory_budget=memory_budget)
    assert counts.replays > 20


@pytest.mark.falls_back("EAGER_BACKWARD")
@pytest.mark.filterwarnings("error", "ignore::firstlight.FallbackWarning")
def test_a_second_gradient_passes_through_segments(tiny_segments):
    def setup(compile):
        layers = [f() for _ in range(4) for f in (lambda: nn.Linear(5, 5), nn.Tanh)]
        model = nn.Sequential(*layers)
        compiled, parameters = compile(model), list(model.parameters())

        def step():
            loss = compiled(torch.randn(3, 5)).sum()
            gradients = torch.autograd.grad(loss, parameters, create_graph=True)
            return torch.autograd.grad(sum(g.square().sum() for g in gradients), parameters)

        return step

    compare(setup)


@pytest.mark.filterwarnings("ignore")
def test_random_programs_in_segments(tiny_segments):
    assert sum(fuzz.check(seed)["backwards"] for seed in range(1000, 1020)) >= 20
