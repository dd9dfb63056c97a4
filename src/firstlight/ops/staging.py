"""Decides which reductions are done in two stages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from firstlight.ir.expressions import Value, apply, reduction, replaced
from firstlight.ir.loops import REDUCTIONS
from firstlight.ir.types import contiguous_strides
from firstlight.ops.shaping import narrowed, reshaped, split

# A long reduction to few results is done in two stages, so that threads can share the first.
_LONG_REDUCTION = 1 << 16
_FEW_RESULTS = 8
_PARTS = 32
# So is one down the columns of a large matrix, which is then read a band of rows at a time.
_LARGE_MATRIX = 1 << 19
_BAND_ROWS = 16


def reduce(op: str, value: Value, dims: Iterable[int]) -> Value:
    """Combine the elements along ``dims``, which stay with size 1."""
    dims = sorted(dim for dim in dims if value.shape[dim] > 1)
    if not dims:
        return value
    whole = reduction(op, value, dims)
    first, length = dims[0], value.shape[dims[0]]
    if whole.numel < _FEW_RESULTS and value.numel >= _LONG_REDUCTION * whole.numel:
        parts = min(_PARTS, length)
    elif value.numel >= _LARGE_MATRIX and _runs_down_columns(value, dims):
        parts = length // _BAND_ROWS
    else:
        parts = 1
    if parts < 2:
        return whole
    even = length // parts * parts
    bands = split(narrowed(value, first, 0, even), first, parts)
    inside = [dim + 1 for dim in dims if bands.shape[dim + 1] > 1]
    partial = bands
    if inside:
        partial = reduction(op, bands, inside)
        # The results of one band lie together.
        others = contiguous_strides(replaced(partial.shape, first))
        partial.strides = (*others[:first], whole.numel, *others[first:])
    result = reshaped(reduction(op, partial, [first]), whole.shape)
    if even == length:
        return result
    return apply(
        REDUCTIONS[op], result, reduce(op, narrowed(value, first, even, length - even), dims)
    )


def _runs_down_columns(value: Value, dims: Sequence[int]) -> bool:
    """Whether one dimension is reduced, and the largest operand has it far apart in memory."""
    while value.strides is None and value.operands:
        value = max(value.operands, key=lambda operand: operand.numel)
    if value.strides is None or len(dims) > 1 or dims[0] >= value.rank:
        return False
    return value.strides[dims[0]] >= _BAND_ROWS**2
