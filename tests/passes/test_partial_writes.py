"""A graph writes only the elements of its inputs that eager writes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backends.cpu.agreement import assert_runs_alike, build, shuffled, twin
from public import counting
from torch.utils._python_dispatch import TorchDispatchMode

import firstlight
from firstlight.ir.evaluator import Evaluator

ROWS = torch.tensor([0, 2])
MASK = torch.tensor([[True], [False], [True], [False]])


class Meanwhile(TorchDispatchMode):
    """Stands for another thread, which negates row 1 of a table during the call of `cumsum`."""

    def __init__(self, table):
        super().__init__()
        self.row = table.data[1]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.cumsum.default:
            self.row.neg_()
        return op(*args, **(kwargs or {}))


def spread(x, rows):
    return rows[:, None].expand(2, x.shape[1])


WRITES = {
    "index_add_": lambda x, at, new, mask: x.index_add_(0, at, new),
    "index_copy_": lambda x, at, new, mask: x.index_copy_(0, at, new),
    "index_fill_": lambda x, at, new, mask: x.index_fill_(0, at - 4, 0),
    "index_put_": lambda x, at, new, mask: x.index_put_((at,), new, accumulate=True),
    "a mask": lambda x, at, new, mask: x.index_put_((mask.expand(x.shape),), new[0, 0]),
    "masked_fill_": lambda x, at, new, mask: x.masked_fill_(mask, 7),
    "masked_scatter_": lambda x, at, new, mask: x.masked_scatter_(mask, new),
    "put_": lambda x, at, new, mask: x.put_(at * x.shape[1], new[:, 0]),
    "scatter_": lambda x, at, new, mask: x.scatter_(0, spread(x, at), 3),
    "scatter_add_": lambda x, at, new, mask: x.scatter_add_(0, spread(x, at), new),
    "tril_": lambda x, at, new, mask: x.tril_(x.shape[1] - 2),
    "out=": lambda x, at, new, mask: torch.index_add(x, 0, at, new, out=x),
    "a slice": lambda x, at, new, mask: x[::2].mul_(new),
    "a view": lambda x, at, new, mask: x[:, 1:].index_add_(0, at, new[:, 1:]),
    "a masked view": lambda x, at, new, mask: x[:, 1:].masked_fill_(mask, 7),
    "twice": lambda x, at, new, mask: x.index_copy_(0, at, new).masked_fill_(mask, 1),
    "after a slice": lambda x, at, new, mask: (x[3].neg_(), x.index_add_(0, at, new)),
    "before a slice": lambda x, at, new, mask: (x.index_fill_(0, at, 1), x[2].neg_()),
}  # none of them writes to row 1


def interrupted(write):
    def fn(x, rows, new, mask):
        old = x.clone()
        write(x, rows, new, mask)
        return old, x.cumsum(1)

    return fn


@pytest.mark.parametrize(
    ("columns", "dtype"), [(13, torch.float32), (2100, torch.bfloat16), (5, torch.complex128)]
)
@pytest.mark.parametrize("name", WRITES)
def test_a_write_of_another_thread_is_not_lost(name, columns, dtype):
    fn = interrupted(WRITES[name])
    x, new = torch.randn(4, columns, dtype=dtype), torch.randn(2, columns, dtype=dtype)
    tensors = [x, ROWS, new, MASK]
    graph, program = build(fn, *tensors)
    assert_runs_alike(fn, graph, program, list(map(shuffled, tensors)))
    for run in (program, Evaluator(graph)):
        ours, theirs = twin(x), twin(x)
        for call, table in ((run, ours), (fn, theirs)):
            with Meanwhile(table):
                call(table, *tensors[1:])
        assert torch.equal(ours, theirs) and torch.equal(ours[1], -x[1])


@pytest.mark.parametrize("backend", ["native", "aten"])
def test_threads_count_in_rows_of_their_own(backend):
    def count(table, row):
        table.index_add_(0, row, torch.ones(1, 8))
        return table.sum()

    def work(row):
        for _ in range(300):
            compiled(table, torch.tensor([row]))

    compiled, table = firstlight.compile(count, backend=backend), torch.zeros(2, 8)
    compiled(table.clone(), torch.tensor([0]))
    with counting() as counts, ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    assert table.eq(300).all() and counts.replays == 600


def test_a_change_that_compares_equal_is_written():
    x, mask = torch.tensor([0.0, 1.0, torch.nan]), torch.tensor([True, False, False])
    graph, program = build(lambda x, mask: x.masked_fill_(mask, -0.0) * 2, x, mask)
    for run in (program, Evaluator(graph)):
        run(ours := twin(x), mask)
        assert ours[0].signbit() and ours[1] == 1 and ours[2].isnan()


@pytest.mark.parametrize("value", [False, True])
def test_a_masked_write_to_one_element_beside_a_reduction(value):
    def fn(x, mask, other):
        x.masked_fill_(mask, 3)
        return other.sum()

    tensors = [torch.randn(()), torch.tensor(value), torch.randn(100)]
    assert_runs_alike(fn, *build(fn, *tensors), tensors)
