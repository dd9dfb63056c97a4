"""A run is a transaction, and shares nothing with another."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backends.cpu.agreement import assert_runs_alike, build
from backends.cpu.test_gemm import OURS
from torch.nn import functional

from firstlight.backends.cpu import jit
from firstlight.diagnostics import CheckFailedError, Reason, UnsupportedError

GATHERS = {
    "embedding": lambda x, i: functional.embedding(i, x),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(0, i.expand(3, 4)),
    "index": lambda x, i: x[i, i],
    "nll_loss": lambda x, i: functional.nll_loss(x[:4], i),
}


@pytest.mark.parametrize("bad", [6, -7, 1 << 40, -(1 << 62)])
@pytest.mark.parametrize("name", GATHERS)
def test_an_index_out_of_range_stops_the_run_before_any_write(name, bad):
    def fn(total, x, i):
        total.add_(1)
        return GATHERS[name](x, i) * 2

    total, x = torch.zeros(9), torch.randn(6, 6)
    graph, program = build(fn, total, x, torch.tensor([0, 1, 2, 3]))
    assert program.library_calls == 0
    with pytest.raises(CheckFailedError, match="index is out of range"):
        program(total, x, torch.tensor([5, 4, bad, 0]))
    assert not total.any()
    assert_runs_alike(fn, graph, program, [total, x, torch.tensor([5, 4, 4, 0])])


def test_an_unused_gather_is_still_checked():
    def fn(x, i):
        x[i]
        return x + 1

    _, program = build(fn, torch.randn(3), torch.tensor([1]))
    with pytest.raises(CheckFailedError):
        program(torch.randn(3), torch.tensor([3]))


def test_integer_division_by_zero_stops_the_run():
    _, program = build(lambda a, b: a // b, torch.tensor([7, -7]), torch.tensor([2, 2]))
    lowest = torch.iinfo(torch.int64).min
    assert program(torch.tensor([lowest, -7]), torch.tensor([-1, 2]))[0].tolist() == [lowest, -4]
    with pytest.raises(CheckFailedError, match="divisor"):
        program(torch.tensor([7, -7]), torch.tensor([2, 0]))


def test_a_failed_check_or_library_call_comes_before_any_write():
    def fn(total, matrix):
        total.add_(1)
        if matrix[0, 0] > 0:
            return torch.linalg.cholesky(matrix)
        return matrix

    total = torch.zeros(3)
    _, program = build(fn, total, torch.eye(2))
    with pytest.raises(CheckFailedError):
        program(total, -torch.eye(2))
    with pytest.raises(torch.linalg.LinAlgError):
        program(total, torch.tensor([[1.0, 2.0], [2.0, 1.0]]))
    assert not total.any()


def test_random_ops_use_the_generator_as_in_eager():
    def fn(x):
        torch.rand(3)
        return functional.dropout(x, 0.5) + functional.dropout(x.t(), 0.25) * torch.randn(20)

    x = torch.randn(20, 20)
    _, program = build(fn, x)
    assert program.launches > 0
    torch.manual_seed(1)
    want, state = fn(x), torch.get_rng_state()
    torch.manual_seed(1)
    assert torch.equal(program(x)[0], want)
    assert torch.equal(torch.get_rng_state(), state)


def mixed(x, w):
    return ((x @ w).tanh().cumsum(0) @ w).softmax(-1)


def test_inputs_may_lie_anywhere_and_outputs_are_their_own():
    _, program = build(mixed, torch.randn(9, 7), torch.randn(7, 7))
    x, w = torch.randn(64)[1:].view(9, 7), torch.randn(52)[3:].view(7, 7)
    (first,) = program(x, w)
    kept = first.clone()
    program(-x, w)
    assert torch.equal(first, kept)
    torch.testing.assert_close(first, mixed(x, w))
    assert first.untyped_storage().nbytes() == first.nbytes


def test_threads_share_a_program():
    w = torch.randn(64, 64) / 8
    _, program = build(mixed, torch.randn(200, 64), w)
    assert program.arena_bytes > 0
    inputs = [torch.randn(200, 64) for _ in range(64)]
    alone = [program(x, w)[0] for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: program(x, w)[0], inputs))
    assert all(map(torch.equal, alone, together))


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_results_do_not_depend_on_the_number_of_threads(threads):
    def fn(x, w, ids):
        for _ in range(20):
            x = (x @ w).softmax(-1)[ids] - x.mean(0)
        return x

    tensors = torch.randn(300, 96), torch.randn(96, 96), torch.randperm(300)
    _, program = build(fn, *tensors, target=OURS)
    (want,) = program(*tensors)
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert all(torch.equal(program(*tensors)[0], want) for _ in range(5))
        with pytest.raises(CheckFailedError):
            program(*tensors[:2], tensors[2] + 1)
    finally:
        torch.set_num_threads(usual)


def test_a_program_may_be_entered_again_during_a_run():
    x, w = torch.randn(9, 7), torch.randn(7, 7)
    _, program = build(lambda x, w: (x @ w).cumsum(0) + x @ w.t(), x, w)
    inner = []

    class Intruder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "cumsum" in str(func):
                inner.extend(program(-x, w))
            return func(*args, **(kwargs or {}))

    (want,) = program(x, w)
    with Intruder():
        (got,) = program(x, w)
    assert torch.equal(got, want)
    assert torch.equal(inner[0], -want)


def test_a_program_keeps_no_tensor_alive_and_needs_no_collector():
    x, w = torch.randn(9, 7), torch.randn(7, 7)
    _, program = build(mixed, x, w)
    gc.disable()
    try:
        references = [weakref.ref(t.untyped_storage()) for t in (x, w, *program(x, w))]
        del x, w
        assert [reference() for reference in references] == [None] * 3
        function = weakref.ref(program.run)
        del program
        assert function() is None
    finally:
        gc.enable()


def test_a_platform_without_llvm_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    monkeypatch.delattr("llvmlite.binding", raising=False)
    with pytest.raises(UnsupportedError, match="llvmlite does not load") as raised:
        jit._llvm.__wrapped__()
    assert raised.value.refusal.reason is Reason.PLATFORM


def test_building_imports_no_other_compiler():
    script = """
import sys, torch
from backends.cpu.agreement import build
x = torch.randn(8, 8)
_, program = build(lambda x: (x @ x).softmax(-1).cumsum(0), x)
assert program(x) and program.kernels
print(*sorted({"torch._dynamo", "torch._inductor", "sympy", "networkx"} & set(sys.modules)))
"""
    tests = __file__.rpartition("backends")[0]
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tests, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.strip()) == (0, ""), result.stderr


@pytest.mark.parametrize(
    "scatter",
    [
        lambda x, y: x.select_scatter(y, 0, 1),
        lambda x, y: x.slice_scatter(y[None], 0, 1, 2),
        lambda x, y: x.diagonal_scatter(y),
    ],
)
def test_an_op_that_copies_its_operands_storage_does_not_get_the_arena(scatter):
    tensors = torch.randn(5, 5), torch.randn(5)
    _, program = build(lambda x, y: scatter(x * 2, y + 1), *tensors)
    (result,) = program(*[x + 1 for x in tensors])
    torch.testing.assert_close(result, scatter(tensors[0] * 2 + 2, tensors[1] + 2))
    assert result.untyped_storage().nbytes() == result.nbytes
