"""Uses of autograd in which torch does more than the dispatcher shows."""

import pytest
import torch
import torch.nn.functional as F
from side_by_side import as_in_eager, compare, failure_of, leaf, training_step
from torch import nn
from torch.autograd import grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import firstlight


@as_in_eager(calls=4)
def test_data_and_detach_keep_eagers_version_counters(compile):
    p, x = nn.Parameter(torch.randn(5)), torch.randn(5)

    def update(g):
        p.data -= 0.1 * g
        return p.data.mul_(0.5), x.detach().add_(g)

    f = compile(update)
    return lambda: ([(t, t._version) for t in (*f(torch.randn(5)), p, x)], x.add_(1))


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
def test_a_tensor_that_torch_fills_unseen():
    def loss(x):
        return F.ctc_loss(x.log_softmax(-1), torch.tensor([[1, 2]]), [4], [2])

    f = firstlight.compile(loss)
    for x in torch.randn(4, 4, 1, 3):
        torch.testing.assert_close(f(x), loss(x))
    with pytest.raises(firstlight.CaptureError, match="fills a tensor's memory directly"):
        firstlight.compile(loss, fullgraph=True)(x)


@as_in_eager
def test_lstm(compile):
    lstm = nn.LSTM(4, 5)
    f = compile(lstm)
    return training_step(lambda x: f(x)[0], lstm, 3, 2, 4)


@as_in_eager
def test_checkpoints_around_calls_with_different_numbers(compile):
    f = compile(lambda x, k: (x * k).sin())

    def step():
        x = torch.randn((), requires_grad=True)
        y = checkpoint(f, x * 1, 0.5, use_reentrant=False)
        return grad(checkpoint(f, y, 0.25, use_reentrant=False), x)

    return step


@pytest.mark.falls_back("EAGER_BACKWARD")
@as_in_eager
def test_a_second_gradient_after_an_unsaved_input_has_changed(compile):
    f = compile(lambda x, shift: (x + shift).sin())

    def step():
        x, shift = leaf(), torch.randn(5)
        out = f(x, shift)
        shift.add_(1)
        return grad(out.sum(), x, create_graph=True)

    return step


@pytest.mark.falls_back("EAGER_BACKWARD")
@as_in_eager
def test_a_second_gradient_of_attention(compile):
    f = compile(lambda x: F.scaled_dot_product_attention(x, x, x))

    def step():
        x = leaf(1, 2, 3, 8)
        with sdpa_kernel(SDPBackend.MATH):
            out = f(x)
        return grad(grad(out.sum(), x, create_graph=True)[0].square().mean(), x)

    return step


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@as_in_eager(refusal="AUTOGRAD")
def test_an_op_with_no_derivative_fails_in_the_backward(compile):
    f = compile(lambda a, b: a // b)

    def step():
        out = f(leaf(), leaf())
        return out, failure_of(out.sum().backward)

    return step


@as_in_eager(calls=6)
def test_a_change_of_the_gradients_dtype(compile):
    w, dtypes = leaf(dtype=torch.bfloat16), iter([torch.bfloat16] * 3 + [torch.float32] * 3)
    f = compile(lambda x: (x * w).sum())

    def step():
        w.grad, w.grad_dtype = None, next(dtypes)
        f(torch.randn(5)).backward()
        return w.grad

    return step


@as_in_eager
def test_a_whole_step_that_returns_the_terms_of_its_loss(compile):
    w = leaf()

    def train(x):
        w.grad = None
        fit, size = (w - x).square().mean(), w.abs().sum()
        (loss := fit + size).backward()
        return loss, fit, size

    f = compile(train)
    return lambda: (f(torch.randn(5)), w.grad)


@pytest.mark.parametrize("kind", ["tensor rate", "fused"])
@pytest.mark.parametrize("name", ["Adam", "SGD"])
def test_other_ways_to_give_a_rate(name, kind):
    def setup(compile):
        params = [leaf() for _ in range(3)]
        options = {"fused": True} if kind == "fused" else {"lr": torch.tensor(0.1)}
        optimizer = getattr(torch.optim, name)(params, **options)
        schedule, f = (
            torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
            compile(optimizer.step),
        )

        def step():
            for p in params:
                p.grad = torch.randn(5)
            return f(), schedule.step(), params

        return step

    compare(setup, calls=20)


@as_in_eager
def test_a_view_that_autograd_has_given_up_on(compile):
    w = leaf()

    @torch.no_grad()
    def shrink():
        half = w[:2]
        w.mul_(0.5)
        return half

    f = compile(shrink)
    return lambda: (f().tolist(), w)
