"""Estimates what an op costs from its name and its operands' shapes, for the share of work.

The unit is one element read. Recorded graphs and eager runs are weighed by this one rule.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import torch

from firstlight.ir.graph import Node
from firstlight.ir.op import AtenOp
from firstlight.ir.sizes import Sym, hint, value_of
from firstlight.ir.types import Size, TensorType

Shape = Sequence[int]

PER_OP = 2000.0  # Dispatching an op takes about as long as reading this many elements.
BACKWARD_PER_FORWARD = 2.0
_MULTIPLY_ADDS_PER_UNIT = 16
# These allocate, or hand a value to Python, and compute nothing.
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
_FREE |= {"item", "_local_scalar_dense", "is_nonzero", "result_type", "_unsafe_view", "detach_"}
_GATHERS = {"embedding", "index", "index_select", "gather", "take"}
_LAYERS = {"_transformer_encoder_layer_fwd", "_native_multi_head_attention"}
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "_int_mm", "_addmm_activation"}


def of_nodes(nodes: Iterable[Node], sizes: Sequence[int] | None = None) -> float:
    """``sizes`` has the values of the symbols. Without it, they are as in the capture."""

    def value(size: Size) -> int:
        is_known = isinstance(size, Sym) and not size.is_unbacked
        return value_of(size, sizes) if sizes and is_known else hint(size)

    ops = [(x.op.base_name, x) for x in nodes if isinstance(x.op, AtenOp)]
    return sum([of_op(name, _shapes(node, value if sizes else hint)) for name, node in ops])


def of_op(name: str, shapes: Sequence[Shape]) -> float:
    """``shapes`` has those of the tensor operands, without scalars."""
    if _is_free(name):
        return 0.0
    if name in _GATHERS and shapes:  # These read only the rows that they pick.
        shapes = [[*indices, *shapes[0][1:]] for indices in shapes[1:]]
    products = _multiply_adds(name, shapes) if len(shapes) > 1 else 0
    return PER_OP + sum(map(math.prod, shapes)) + products / _MULTIPLY_ADDS_PER_UNIT


def is_product(name: str) -> bool:
    """Whether the op is a matmul or is built on them, so that libraries run it at full speed."""
    return name in _MATMULS or name.startswith(("convolution", "_scaled_dot", "mkldnn_rnn_layer"))


def _multiply_adds(name: str, shapes: Sequence[Shape]) -> float:
    if name in _LAYERS:
        return math.prod(shapes[0][:-1]) * sum(math.prod(x) for x in shapes[1:] if len(x) == 2)
    if not is_product(name):
        return 0
    if name in _MATMULS:
        return math.prod(shapes[-2]) * shapes[-1][-1]
    times = BACKWARD_PER_FORWARD if name.endswith("backward") else 1
    if name.startswith("mkldnn"):  # The operands are the input and the two weights.
        return times * math.prod(shapes[0][:-1]) * sum(map(math.prod, shapes[1:3]))
    first, second = shapes[1:3] if times > 1 and len(shapes) > 2 else shapes[:2]  # after a gradient
    if name.startswith("convolution"):
        return times * first[0] * math.prod(first[2:]) * math.prod(second)
    return times * 2 * math.prod(first) * math.prod(second[-2:-1])  # queries and keys


def _shapes(node: Node, value: Callable[[Size], int]) -> list[Shape]:
    types = [x.type for x in node.inputs or (node,)]  # A factory counts by its result.
    return [list(map(value, x.shape)) for x in types if isinstance(x, TensorType) and x.shape]


@functools.cache
def _is_free(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = [getattr(packet, x) for x in packet.overloads()] if packet else []
    return name in _FREE or any(x.is_view or torch.Tag.inplace_view in x.tags for x in overloads)
