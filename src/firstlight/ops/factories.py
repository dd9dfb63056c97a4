"""Ops that make a tensor from sizes and numbers, random ones included."""

from __future__ import annotations

from typing import Any

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.expressions import Concatenation, Number, Value, constant, converted, positions
from firstlight.ir.graph import Node
from firstlight.ir.op import aten_op, with_numbers
from firstlight.ir.sizes import Sym
from firstlight.ir.types import Shape, TensorType
from firstlight.ops.shapes import NoRuleError, elementwise, unchanged
from firstlight.ops.table import Kind, OpContext, define, lowers

# Every fill and every ``empty`` is rewritten to one of these, which read no tensor.
FULL = aten_op(torch.ops.aten.full.default)
EMPTY = aten_op(torch.ops.aten.empty_strided.default)


def _as_empty(node: Node) -> Node:
    x = node.tensor
    return Node(EMPTY, (x.shape, x.strides, x.dtype, None, x.device, None), x, node.location)


def _as_full(node: Node, value: Number | None = None) -> Node:
    x, named = node.tensor, dict(zip(node.op.parameters, node.args, strict=True))
    fill = named.get("fill_value", value)
    op = with_numbers(FULL, ((1, node.op.numbers[0][1]),)) if node.op.numbers else FULL
    return Node(op, (x.shape, fill, x.dtype, None, x.device, None), x, node.location)


def _shape(a: Assumptions, first: Any, size: Shape | None = None) -> Shape:
    return first.shape if size is None else size


def _strided(a: Assumptions, _: Any, size: Shape, stride: Shape) -> TensorType:
    return TensorType(torch.uint8, [a.extent(extent) for extent in size], stride)


define("empty empty_like new_empty empty_permuted", shape=_shape, canonical=_as_empty)
define("new_empty_strided", shape=_strided, canonical=_as_empty)
define("zeros zeros_like new_zeros", shape=_shape, canonical=lambda x: _as_full(x, 0))
define("_efficientzerotensor", shape=_shape, canonical=lambda x: _as_full(x, 0))
define("ones ones_like new_ones", shape=_shape, canonical=lambda x: _as_full(x, 1))
define("full_like new_full", shape=_shape, canonical=_as_full)
define("scalar_tensor", shape=lambda a, _: (), canonical=lambda x: _as_full(x, x.args[0]))
define("rand randn randint normal.float_float", shape=_shape)
define("rand_like randn_like randint_like uniform random exponential", shape=unchanged)
define("bernoulli", shape=elementwise)
define("native_dropout", shape=lambda a, x: [x.shape] * 2)
define("randperm", shape=lambda a, count: (count,))
define("eye", shape=lambda a, rows, m=None: (rows, rows if m is None else m))


@lowers("empty_strided", shape=_strided, may_raise=False)
def empty(ctx: OpContext, shape: Shape, strides: Shape, **options: Any) -> Concatenation:
    return Concatenation([])


@lowers("full", shape=_shape, canonical=_as_full, kind=Kind.ELEMENTWISE, may_raise=False)
def full(ctx: OpContext, shape: Shape, fill: Number, **options: Any) -> Value:
    return constant(fill, ctx.out.dtype)


@lowers("fill", shape=elementwise, kind=Kind.ELEMENTWISE, may_raise=False)
def fill(ctx: OpContext, x: Value, value: Value | Number) -> Value:
    return converted(value, ctx.out.dtype)


@lowers("zero", shape=unchanged, kind=Kind.ELEMENTWISE, may_raise=False)
def zero(ctx: OpContext, x: Value) -> Value:
    return constant(0, ctx.out.dtype)


def _arange_shape(a: Assumptions, _: Any, end: Any, start: Any = 0, step: Any = 1) -> Shape:
    start, end, step = (
        int(n) if type(n) is float and n.is_integer() else n for n in (start, end, step)
    )
    if float in map(type, (start, end, step)):
        raise NoRuleError
    return (-((start - end) // a.specialize(step)),)


@lowers("arange", shape=_arange_shape, may_raise=False)
def arange(ctx: OpContext, *bounds: Number, **options: Any) -> Value | None:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not {type(start), type(step)} <= {int, Sym} or ctx.out.dtype is not torch.int64:
        return None  # eager's rounding of other ranges depends on its vector width and threads
    return positions(ctx.out.shape, 0) * step + start
