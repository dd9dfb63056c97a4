"""Decides which reductions are done in two stages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from firstlight.ir.expressions import Value, apply, reduction, replaced
from firstlight.ir.loops import REDUCTIONS
from firstlight.ir.sizes import Sym, hint, largest, smallest
from firstlight.ir.types import Size, contiguous_strides
from firstlight.ops.views import narrowed, reshaped, split

# A long reduction to few results is done in two stages, so that threads can share the first.
_LONG_REDUCTION = 1 << 16
_FEW_RESULTS = 8
_PARTS = 32
_LONG_ROW = 256  # a part may be one row of this length, however many rows there are
# So is one down the columns of a large matrix, which is then read a band of rows at a time.
_LARGE_MATRIX = 1 << 19
_BAND_ROWS = 16
# Among few results, eager's may all be nearly exact by luck. For these, float64 costs nothing.
_SMALL_SUM = 256


def reduce(op: str, value: Value, dims: Iterable[int]) -> Value:
    """Combine the elements along ``dims``, which stay with size 1."""
    dims = sorted(dim for dim in dims if value.shape[dim] != 1)
    if not dims:
        return value
    whole = reduction(op, value, dims)
    is_small = hint(value.numel) <= _SMALL_SUM and hint(whole.numel) < _FEW_RESULTS
    if is_small and op == "sum" and value.dtype is torch.float32:
        return reduction(op, value.to(torch.float64), dims).to(torch.float32)
    first, length = dims[0], value.shape[dims[0]]
    parts, rows = _bands(value, dims, hint(whole.numel))
    if hint(parts) < 2:
        return whole
    even = parts * rows
    bands = split(narrowed(value, first, 0, even), first, parts)
    inside = [dim + 1 for dim in dims if bands.shape[dim + 1] != 1]
    partial = bands
    if inside:
        partial = reduction(op, bands, inside)
        # The results of one band lie together.
        others = contiguous_strides(replaced(partial.shape, first))
        partial.strides = (*others[:first], whole.numel, *others[first:])
    result = reshaped(reduction(op, partial, [first]), whole.shape)
    if even == length:
        return result
    rest = narrowed(value, first, even, length - even)
    rest = reduction(op, rest, dims) if isinstance(length, Sym) else reduce(op, rest, dims)
    return apply(REDUCTIONS[op], result, rest)


def _bands(value: Value, dims: Sequence[int], results: int) -> tuple[Size, Size]:
    """How many parts the first reduced dimension is cut into, and the rows in each.

    No loop may be empty. So a symbolic length always leaves some rows over, or never does.
    """
    length, elements = value.shape[dims[0]], hint(value.numel)
    is_symbolic = isinstance(length, Sym)
    if results < _FEW_RESULTS and elements >= _LONG_REDUCTION * results:
        if is_symbolic and elements >= hint(length) * results * _LONG_ROW:
            return length, 1
        parts = smallest(_PARTS, length - is_symbolic)
        return parts, (length - is_symbolic) // parts
    if elements >= _LARGE_MATRIX and _runs_down_columns(value, dims):
        if is_symbolic:
            return largest((length - 1) // _BAND_ROWS, 1), smallest(_BAND_ROWS, length - 1)
        parts = length // _BAND_ROWS
        return parts, length // max(parts, 1)
    return 1, length


def _runs_down_columns(value: Value, dims: Sequence[int]) -> bool:
    """Whether one dimension is reduced, and the largest operand has it far apart in memory."""
    while value.strides is None and value.operands:
        value = max(value.operands, key=lambda operand: hint(operand.numel))
    if value.strides is None or len(dims) > 1 or dims[0] >= value.rank:
        return False
    return hint(value.strides[dims[0]]) >= _BAND_ROWS**2
