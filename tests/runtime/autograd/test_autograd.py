"""Autograd as people use it, around a compiled call."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from side_by_side import as_in_eager, compare, failure_of, leaf, training_step
from torch import nn
from torch.autograd import grad

import firstlight


@as_in_eager
def test_an_input_behind_an_unused_output_gets_none(compile):
    f = compile(lambda a, b: (a.exp(), (b * a.detach()).cos()))

    def step():
        a, b = leaf(), leaf()
        first, _ = f(a, b)
        unused = failure_of(grad, first.sum(), b, retain_graph=True)
        first.sum().backward()
        return unused, a.grad, b.grad

    return step


@as_in_eager
def test_independent_outputs_are_freed_one_by_one(compile):
    f = compile(lambda a, b: (a.exp(), b.sin()))

    def step():
        a, b = leaf(), leaf()
        first, second = f(a, b)
        first.sum().backward()
        second.sum().backward()
        return a.grad, b.grad, failure_of(first.sum().backward)

    return step


@as_in_eager
def test_an_output_that_feeds_another_sees_its_gradient(compile):
    def model(x, w):
        hidden = (x @ w).tanh()
        logits = (hidden @ w).view(2, 2, 3)
        return hidden, logits, logits.square().mean()

    f = compile(model)

    def step():
        x, w = leaf(4, 3), leaf(3, 3)
        hidden, logits, loss = f(x, w)
        logits.retain_grad()
        hidden.register_hook(lambda g: g * 2)
        inner = grad(loss, (hidden, logits), retain_graph=True)
        (loss + hidden.sum()).backward()
        return inner, logits.grad, x.grad, w.grad, logits._base.shape

    return step


@as_in_eager
def test_outputs_that_share_a_hidden_trunk(compile):
    def heads(x):
        trunk = x.sin() * x
        return trunk.exp(), trunk.cos().sum(), trunk.split(2)[1] * 2

    f = compile(heads)

    def step():
        x = leaf(6)
        a, b, c = f(x)
        one = grad(b, x, retain_graph=True)
        return one, grad(a.sum() + c.sum(), x), failure_of(grad, b, x)

    return step


@pytest.mark.falls_back("EAGER_BACKWARD")
@as_in_eager
def test_some_results_of_an_op_get_no_tangent(compile):
    f = compile(lambda x: torch.var_mean(x * 2, 1))

    def step():
        x = leaf(3, 4)
        variance, mean = f(x)
        return grad(mean.sum(), x, retain_graph=True), grad((mean * variance).sum(), x)

    return step


@as_in_eager
def test_a_graph_that_saves_nothing_runs_twice(compile):
    f = compile(lambda a, b: (a + b).sum())

    def step():
        a, b = leaf(), leaf()
        loss = f(a, b)
        loss.backward()
        loss.backward()
        a.grad.add_(1)
        return a.grad, b.grad

    return step


@as_in_eager
def test_gradients_accumulate_over_pending_calls_and_tied_weights(compile):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    f = compile(nn.Sequential(first, nn.GELU(), second))

    def step():
        losses = [f(torch.randn(3, 4)).square().mean() for _ in range(2)]
        for loss in losses:
            loss.backward()
        return first.weight.grad, first.bias.grad, second.bias.grad

    return step


@as_in_eager
def test_an_input_computed_from_another_counts_once(compile):
    f = compile(lambda a, b: (a * b).sin())

    def step():
        a, calls = leaf(), []
        b = a.exp()
        b.register_hook(lambda g: calls.append(g.clone()))
        f(a, b).sum().backward()
        return a.grad, calls

    return step


@as_in_eager
def test_batch_norm_updates_its_statistics(compile):
    net = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True))
    return training_step(compile(net), net, 4, 2, 5, 5)


@as_in_eager
def test_dropout_has_eagers_masks(compile):
    net = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.3), nn.SiLU(), nn.Dropout1d(0.5))
    return training_step(compile(net), net, 2, 5, 6)


@as_in_eager
def test_an_input_changed_in_place_gets_a_new_history(compile):
    def scale(x, w):
        before = x.sum()
        x.mul_(w).add_(1)
        return before, x.cos()

    f = compile(scale)

    def step():
        source, w = leaf(), leaf()
        x = source * 2
        before, out = f(x, w)
        (before + out.sum() + x.square().sum()).backward()
        return x, x._version, source.grad, w.grad, failure_of(f, source, w)

    return step


@as_in_eager
def test_a_buffer_gains_history_from_a_write(compile):
    def store(buffer, value):
        buffer[1] = value.sin()

    f = compile(store)

    def step():
        buffer, value = torch.zeros(3, 5), leaf()
        f(buffer, value)
        return buffer, grad(buffer.square().sum(), value)

    return step


@as_in_eager
def test_writes_through_views_of_an_intermediate(compile):
    def patch(x):
        y = x * 2
        y[:, 0].mul_(x[:, 1].exp())
        y.t()[2] += 1
        return y.sum(1), y[1]

    f = compile(patch)

    def step():
        x = leaf(3, 4)
        total, row = f(x)
        return total, row, grad(total.square().sum() + row.sum(), x)

    return step


@as_in_eager
def test_outputs_that_alias_inputs(compile):
    f = compile(lambda x: (x, x.t()[1:], x.detach(), x.t()[0] * 2))

    def step():
        x = leaf(3, 4)
        same, view, detached, product = f(x)
        (view.sum() + product.sum()).backward()
        return same is x, view._base is x, detached, x.grad

    return step


@pytest.mark.parametrize("spoiled", ["saved input", "saved output", "other input", "other output"])
def test_a_change_between_forward_and_backward_fails_just_where_eager_does(spoiled):
    def setup(compile):
        f = compile(lambda w, x, b: ((w * x + b).sin() + 1, (w * 3).exp()))

        def step():
            w, x, b = leaf(), torch.randn(5), torch.randn(5)
            other, saved = f(w, x, b)
            victim = {"saved input": x, "saved output": saved, "other input": b}.get(spoiled, other)
            victim.detach().add_(1)
            return failure_of(grad, (other + saved).sum(), w)

        return step

    compare(setup)


@as_in_eager
def test_a_saved_tensor_that_the_call_itself_changes(compile):
    f = compile(lambda x: x.exp().mul_(2))

    def step():
        out = f(leaf())
        return out, failure_of(out.sum().backward)

    return step


@pytest.mark.falls_back("EAGER_BACKWARD")
@as_in_eager
def test_double_backward(compile):
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Tanh())

    def model(x):
        hidden = net(x)
        return hidden, hidden.square().sum()

    f = compile(model)

    def step():
        net.zero_grad()
        x = leaf(6, 3)
        _, energy = f(x)
        (force,) = grad(energy, x, create_graph=True)
        (energy + force.square().mean()).backward()
        return force, x.grad, [p.grad for p in net.parameters()], list(net.buffers())

    return step


@pytest.mark.falls_back("EAGER_BACKWARD")
def test_gradcheck_to_second_order():
    f = firstlight.compile(lambda x, w: (x @ w).softmax(1) * x.sin(), fullgraph=True)
    inputs = leaf(2, 3, dtype=torch.float64), leaf(3, 3, dtype=torch.float64)
    before = firstlight.stats().replays
    assert torch.autograd.gradcheck(f, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(f, inputs)
    assert firstlight.stats().replays > before


@pytest.mark.falls_back("EAGER_BACKWARD")
@as_in_eager
def test_a_backward_batched_by_vmap(compile):
    f = compile(lambda x: x.sin() * x)

    def step():
        x = leaf(3)
        y = f(x)
        return torch.vmap(lambda v: grad(y, x, v, retain_graph=True)[0])(torch.eye(3))

    return step


@as_in_eager
def test_gradients_are_turned_on_and_off_inside(compile):
    def mixed(x):
        with torch.no_grad():
            scale = x.abs().max()
        with torch.enable_grad():
            return x.exp() / scale, scale

    f = compile(mixed)

    def step():
        x = leaf()
        with torch.no_grad():
            out, scale = f(x)
        return out, scale, grad(out.sum(), x)

    return step


@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast_to_bfloat16(is_inside):
    def setup(compile):
        net = nn.Linear(4, 4)

        def model(x):
            with torch.autocast("cpu", torch.bfloat16):
                return F.mse_loss(net(net(x).relu()), x)

        f = compile(model if is_inside else lambda x: F.mse_loss(net(net(x).relu()), x))

        def step():
            net.zero_grad()
            # Small whole numbers are exact in bfloat16, in whatever order they are summed.
            with torch.no_grad():
                net.weight.copy_(torch.randint(-1, 2, (4, 4)))
                net.bias.copy_(torch.randint(-1, 2, (4,)))
            with torch.autocast("cpu", torch.bfloat16, enabled=not is_inside):
                loss = f(torch.randint(-2, 3, (2, 4)).float())
            loss.backward()
            return loss, net.weight.grad, net.bias.grad

        return step

    compare(setup)


def test_anomaly_mode_names_the_op_that_made_the_nan():
    f = firstlight.compile(lambda x: (x * 0).sqrt().sum())
    for _ in range(2):
        f(leaf())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="MulBackward0"):
            f(leaf()).backward()


@as_in_eager
def test_a_dead_branch_gives_no_nan(compile):
    f = compile(lambda x: (x * 2, (x * 0).log()))

    def step():
        x = leaf()
        return grad(f(x)[0].sum(), x)

    return step


@as_in_eager
def test_embedding_and_cross_entropy(compile):
    table, head = nn.Embedding(11, 8, padding_idx=0), nn.Linear(8, 11, bias=False)
    head.weight = table.weight
    norm = nn.LayerNorm(8)
    f = compile(lambda ids, labels: F.cross_entropy(head(norm(table(ids))), labels, ignore_index=1))

    def step():
        loss = f(torch.randint(11, (9,)), torch.randint(11, (9,)))
        return loss, grad(loss, (table.weight, *norm.parameters()))

    return step


def test_the_backward_runs_on_a_compiled_graph():
    f = firstlight.compile(lambda x: (x.sin() * x).sum(), fullgraph=True)
    f(leaf())
    loss = f(leaf())
    before = firstlight.stats().replays
    loss.backward()
    assert firstlight.stats().replays == before + 1
    assert firstlight.explain(f).graphs[0].library_calls == 0


@pytest.mark.falls_back("EAGER_BACKWARD")
@as_in_eager
def test_a_second_gradient_passes_through_the_output_and_its_hook(compile):
    f = compile(lambda x: (x * 2).exp())

    def step():
        x = leaf()
        out = f(x)
        out.register_hook(lambda g: g.clamp(-1, 1))
        (slope,) = grad(out.sum(), x, create_graph=True)
        (curve,) = grad(slope.square().sum() + out.sum(), x, create_graph=True)
        return slope, curve, grad(curve.sum(), (x, out), allow_unused=True)

    return step
