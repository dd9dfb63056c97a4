"""A GEMM reads operands that `matmul` copies only to merge their batch dimensions."""

import pytest
import torch
from backends.cpu.agreement import check
from backends.cpu.test_gemm import OURS, THEIRS, assert_exact, whole_numbers

import firstlight


def heads(x):
    return x.unflatten(-1, (3, 5, 7)).permute(2, 0, 3, 1, 4)


@pytest.mark.parametrize("target", [OURS, THEIRS])
def test_heads_are_read_where_the_projection_left_them(target):
    def fn(x):
        query, key, value = heads(x)
        return query @ key.mT @ value

    assert assert_exact(fn, [whole_numbers(2, 11, 105)], target).launches == 2


@pytest.mark.parametrize(
    ("left", "right", "launches"),
    [
        (whole_numbers(2, 9, 3, 5).transpose(1, 2), whole_numbers(2, 3, 5, 4), 1),
        (whole_numbers(2, 3, 9, 5), whole_numbers(2, 1, 5, 4), 1),
        (whole_numbers(2, 1, 4, 9, 5), whole_numbers(3, 1, 4, 5).mT, 1),
        (whole_numbers(2, 1, 2, 2, 9, 5), whole_numbers(2, 3, 2, 2, 5, 4), 2),
        (whole_numbers(3, 2, 9, 10)[..., ::2].transpose(0, 1), whole_numbers(2, 3, 5, 4), 2),
    ],
)
def test_batch_dimensions_in_any_layout(left, right, launches):
    assert assert_exact(torch.matmul, [left, right]).launches == launches


def test_operands_that_were_merged_from_other_shapes():
    def fn(a, b):
        return torch.bmm(*[x.transpose(0, 1).flatten(0, 1) for x in (a, b)])

    assert_exact(fn, [whole_numbers(2, 3, 9, 5), whole_numbers(3, 2, 5, 4)])


@pytest.mark.parametrize("write", [lambda x: x[:, :3].fill_(2), lambda x: x.cumsum_(1)])
def test_a_copy_is_kept_if_its_source_is_then_written(write):
    def fn(x, weight):
        packed = x @ weight
        query, key, _ = (part.flatten(0, 1) for part in heads(packed))
        write(packed)
        return torch.bmm(query, key.mT), packed

    check(fn, whole_numbers(2, 11, 6), whole_numbers(6, 105), library_calls=None)


def test_symbolic_sizes():
    def fn(x):
        query, key, value = heads(x)
        return query @ key.mT @ value

    compiled = firstlight.compile(fn, dynamic=True)
    replays = firstlight.stats().replays
    for count, length in ((2, 11), (3, 4), (4, 29)):
        x = whole_numbers(count, length, 105)
        assert torch.equal(compiled(x), fn(x))
    assert firstlight.stats().replays == replays + 2
    assert "in 2 launches" in str(firstlight.explain(compiled))
