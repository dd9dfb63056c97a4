"""One record holds an op's lowering, its shape rule and its effects."""

import pytest
import torch
from backends.cpu.agreement import check
from helpers import trace
from side_by_side import compare

from firstlight.backends.cpu.capabilities import CAPABILITIES
from firstlight.ir.assumptions import Assumptions
from firstlight.ir.graph import Node
from firstlight.ir.op import INPUT, aten_op
from firstlight.ir.types import TensorType
from firstlight.ops import table
from firstlight.ops.table import lower_op, record_of

aten = torch.ops.aten


@torch.library.custom_op("table_tests::relu", mutates_args=())
def custom_relu(x: torch.Tensor) -> torch.Tensor:
    return x.relu()


def test_each_name_in_the_table_is_an_aten_op():
    for name in table._facts:
        packet, _, overload = name.partition(".")
        assert getattr(aten, packet).overloads()
        assert not overload or overload in getattr(aten, packet).overloads()


def test_a_custom_op_is_ordered_and_takes_no_fact_from_its_namesake():
    record = record_of(aten_op(torch.ops.table_tests.relu.default))
    assert record.is_ordered and record.may_raise
    assert record.lowering is None and record.shape is None


def test_an_unused_op_stays_only_if_it_has_an_effect():
    def fn(x, n):
        x / x, x.cumsum(0), n // n, x[n], torch.rand(2)

    graph = trace(fn, torch.randn(3), torch.tensor([1, 2]))
    assert [node.op.base_name for node in graph.nodes] == ["floor_divide", "index", "rand"]


def test_an_in_place_matmul_that_is_left_to_aten_runs():
    operands = [torch.randint(9, (4, 4)) for _ in range(3)]
    program = check(lambda x, y, z: (x + 1).addmm_(y, z) * 2, *operands, library_calls=1)
    assert program.launches == 2


def test_a_type_error_in_a_lowering_is_not_taken_for_declining(monkeypatch):
    type = TensorType(torch.float32, [Assumptions().symbol(5, 2, "n")])
    op = aten_op(aten.sin.default)
    faulty = record_of(op)._replace(lowering=lambda ctx, x: range(ctx.out.shape[0]))
    monkeypatch.setattr(table, "record_of", lambda _: faulty)
    with pytest.raises(TypeError):
        lower_op(Node(op, (Node(INPUT, (), type),), type), CAPABILITIES, lambda _: None)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.lerp(x, x * 2, x.shape[0]),
        lambda x: aten.elu(x, x.shape[0], 0.5),
        lambda x: torch.conv_transpose1d(x.expand(1, 4, -1), x.repeat(4, 4, 1)),
        lambda x: torch.conv1d(x.new_ones(1, 2, 16), x.repeat(2, 1, 1), groups=2),
    ],
    ids=["lerp", "elu", "transposed convolution", "depthwise convolution"],
)
def test_a_lowering_that_needs_the_value_of_a_symbol_declines(fn):
    def setup(compile):
        compiled, lengths = compile(lambda x: fn(x) + 1), iter(range(5, 14))
        return lambda: compiled(torch.randn(next(lengths)))

    compare(setup, dynamic=True)
