"""The host function's work for sizes that depend on data."""

import pytest
import torch
from public import running_kernels

import firstlight
from firstlight import _torch
from firstlight.backends.host import writer


def counting(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.parametrize("count", [0, 1, 2, 7, 33])
def test_temporaries_of_one_launch_share_an_allocation(monkeypatch, count):
    weights = list(torch.randn(5, 19, 19) / 4)

    def fn(x, keep):
        rows = x[keep.nonzero()[:, 0]]
        for weight in weights:
            rows = rows + (rows @ weight).tanh()
        return rows

    def inputs(count):
        return torch.randn(33, 19), torch.randperm(33) < count

    allocations = counting(monkeypatch, _torch, "empty_strided_cpu")
    conformed = counting(monkeypatch, writer, "conform")
    compiled = firstlight.compile(fn, fullgraph=True)
    with running_kernels():
        for warm in (20, 1, 22, 33):
            compiled(*inputs(warm))
    allocations.clear(), conformed.clear()
    args, replays = inputs(count), firstlight.stats().replays
    torch.testing.assert_close(compiled(*args), fn(*args))
    assert firstlight.stats().replays == replays + 1
    assert [dtype for *_, dtype in allocations].count(torch.uint8) == 1
    assert len(allocations) == 2
    assert not conformed or count < 2  # ATen may give such a result other strides
