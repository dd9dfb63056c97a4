"""Builds reductions, in two stages where that lets threads share the work.

A long reduction with few results is split, and so is one down the columns of a large matrix.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from firstlight.ir.capabilities import Capabilities
from firstlight.ir.expressions import Value, apply, reduction, replaced
from firstlight.ir.loops import REDUCTIONS
from firstlight.ir.sizes import Sym, hint, largest, proves, smallest
from firstlight.ir.types import Size, contiguous_strides
from firstlight.ops.table import OpContext
from firstlight.ops.views import narrowed, reshaped, split


def reduce(ctx: OpContext, op: str, value: Value, dims: Iterable[int]) -> Value:
    """Combine the elements along ``dims``, which stay with size 1."""
    dims = sorted(dim for dim in dims if value.shape[dim] != 1)
    if not dims:
        return value
    whole = reduction(op, value, dims)
    # Among few results, eager's may all be nearly exact by luck, and float64 matches that.
    is_small = hint(value.numel) <= ctx.caps.small_sum and hint(whole.numel) < ctx.caps.few_results
    if is_small and op == "sum" and value.dtype is torch.float32:
        return reduction(op, value.to(torch.float64), dims).to(torch.float32)
    first, length = dims[0], value.shape[dims[0]]
    parts, rows = _bands(ctx.caps, value, dims, hint(whole.numel))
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
    rest = reduction(op, rest, dims) if isinstance(length, Sym) else reduce(ctx, op, rest, dims)
    return apply(REDUCTIONS[op], result, rest)


def _bands(
    caps: Capabilities, value: Value, dims: Sequence[int], results: int
) -> tuple[Size, Size]:
    """Return how many parts the first reduced dimension is cut into, and the rows in each.

    No loop may be empty, so a symbolic length must leave rows over in every run or in none.
    """
    length, elements = value.shape[dims[0]], hint(value.numel)
    is_symbolic, band = isinstance(length, Sym), caps.band_rows
    if not proves(length - 2):
        return 1, length
    if results < caps.few_results and elements >= caps.long_reduction * results:
        if is_symbolic and elements >= hint(length) * results * caps.long_row:
            return length, 1
        parts = smallest(caps.reduction_parts, length - is_symbolic)
        return parts, (length - is_symbolic) // parts
    if elements >= caps.large_matrix and _reduced_stride(value, dims) >= band**2:
        if is_symbolic:
            return largest((length - 1) // band, 1), smallest(band, length - 1)
        parts = length // band
        return parts, length // max(parts, 1)
    return 1, length


def _reduced_stride(value: Value, dims: Sequence[int]) -> int:
    """Return the largest operand's stride along the one reduced dimension, or else 0."""
    while value.strides is None and value.operands:
        value = max(value.operands, key=lambda operand: hint(operand.numel))
    if value.strides is None or len(dims) > 1 or dims[0] >= value.rank:
        return 0
    return hint(value.strides[dims[0]])
