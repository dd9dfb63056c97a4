"""Faults that the sweeps found, each in its smallest form."""

import pytest
import torch
from public import counting, python
from side_by_side import as_in_eager, failure_of, leaf
from sweeps.comparing import assert_rounds_alike
from torch.nn import functional

import firstlight

pytestmark = pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")


@as_in_eager(refusal="AUTOGRAD")
def test_a_chunk_whose_base_has_changed_still_refuses_a_gradient(compile):
    @compile
    def function(x):
        base = x * 2
        chunk = base.chunk(2)[1]
        base.neg_()
        return chunk

    return lambda: failure_of(lambda: function(leaf()).sum().item())


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda v: v.data, lambda v: v.detach()[1:]])
def test_a_view_keeps_its_history_beside_a_detached_alias(alias):
    def function(x):
        row = x.exp()[0]
        return row, alias(row)

    compiled = firstlight.compile(function, fullgraph=True)
    compiled(torch.randn(2, 3, requires_grad=True))
    x = torch.randn(2, 3, requires_grad=True)
    with counting() as counts:
        row, detached = compiled(x)
    assert counts.replays == 1 and not detached.requires_grad
    assert detached.untyped_storage().data_ptr() == row.untyped_storage().data_ptr()
    ours, eagers = (torch.autograd.grad(y.sum(), x) for y in (row, function(x)[0]))
    torch.testing.assert_close(ours, eagers)


def test_a_profiler_range_may_stay_open_across_a_split(capsys):
    def function(x):
        with torch.profiler.record_function("both halves"):
            y = x.sin()
            print("half")
            return y.cos()

    function(torch.randn(3))  # torch sets a flag in its first range
    compiled = firstlight.compile(function)
    compiled(torch.randn(3))
    x = torch.randn(3)
    with counting() as counts, torch.profiler.profile() as profile:
        result = compiled(x)
    torch.testing.assert_close(result, x.sin().cos())
    assert (counts.replays, counts.captures, capsys.readouterr().out) == (2, 0, "half\n" * 3)
    assert [event.name for event in profile.events()].count("both halves") == 1


LONG_CHAIN = """
import threading, torch, firstlight

def loop(x):
    for _ in range(8000):
        x = x.neg()
    return x

def capture_and_drop():
    firstlight.compile(loop)(torch.ones(1, requires_grad=True))
    captures = firstlight.stats().captures
    firstlight.reset()
    print(captures)

threading.stack_size(1 << 19)
threading.Thread(target=capture_and_drop).start()
"""


def test_the_autograd_graph_of_a_long_capture_is_freed_on_a_small_stack():
    assert python("-c", LONG_CHAIN).stdout == "1\n"


@as_in_eager
def test_pooling_a_transposed_tensor_gives_eagers_strides(compile):
    pool = compile(lambda x: torch.nn.functional.max_pool1d(x.mT, 2))
    return lambda: [(y, y.stride()) for y in map(pool, (torch.randn(2, 4, 3), leaf(2, 4, 3)))]


def test_an_op_that_is_refused_after_it_has_run_only_splits_the_call():
    def function(x):
        return x.sin().as_strided_scatter(x[:1], (1,), (1,)).cos()

    compiled = firstlight.compile(function)
    for x in torch.randn(4, 3):
        with counting() as counts:
            torch.testing.assert_close(compiled(x), function(x))
    assert counts.replays == 2


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: functional.layer_norm(x, (2,)),
        lambda x: functional.group_norm(x, 1),
        lambda x: functional.batch_norm(x.t(), None, None, training=True),
    ],
)
def test_a_norm_over_two_elements_has_eagers_gradient(norm):
    compiled = firstlight.compile(norm, fullgraph=True)
    with counting() as counts:
        for _ in range(3):
            x = (torch.randn(50, 2) / 10).requires_grad_()
            tangent = torch.randn_like(norm(x))
            ours, eagers = (torch.autograd.grad(f(x), x, tangent)[0] for f in (compiled, norm))
            assert torch.equal(ours, eagers)
    assert counts.replays == 4


def test_attention_with_large_scores_has_accurate_gradients():
    def gradients(attend, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in map(torch.clone, tensors)]
        return torch.autograd.grad(attend(*leaves[:3]), leaves[:3], leaves[3].detach())

    eager = functional.scaled_dot_product_attention
    compiled = firstlight.compile(eager, fullgraph=True)
    with counting() as counts:
        for _ in range(3):
            tensors = torch.randn(4, 8, 8, 6, 8) * 9
            ours, eagers = (gradients(attend, torch.float32) for attend in (compiled, eager))
            for found, wanted, exact in zip(
                ours, eagers, gradients(eager, torch.float64), strict=True
            ):
                assert_rounds_alike(found, wanted, lambda exact=exact: exact)
    assert counts.replays == 4


@as_in_eager
def test_max_pool1d_without_gradients_gives_no_view(compile):
    function = compile(lambda x: torch.nn.functional.max_pool1d(x * 2, 2))

    def step():
        pooled = function(torch.randn(3, 8))
        return pooled, pooled._base

    return step
