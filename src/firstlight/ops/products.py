"""Matrix products, and convolutions as products with the patches of an image."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from firstlight.ir.expressions import (
    Number,
    Patches,
    Value,
    apply,
    matmul,
    memory_of,
    read,
    reduce,
    reshaped,
    split,
    transposed,
)
from firstlight.ir.types import TensorType, contiguous_strides
from firstlight.ops.pooling import padded
from firstlight.ops.table import lowers

_MAX_TAPS = 128
_MAX_DEPTHWISE_TAPS = 49
_FEWEST_FILTERS = 4  # in a group; with fewer, packing the patches costs more than using them


@lowers("mm.default", "bmm.default", is_heavy=True)
def product(out: TensorType, left: Value, right: Value) -> Value | None:
    return product_with_bias(out, None, left, right, beta=0, alpha=1)


@lowers("addmm.default", "baddbmm.default", is_heavy=True)
def product_with_bias(
    out: TensorType, bias: Value | None, left: Value, right: Value, *, beta: Number, alpha: Number
) -> Value | None:
    if not out.dtype.is_floating_point:
        return None
    left, right = left.widened(), right.widened()
    if bias is not None:
        bias = None if beta == 0 else bias.widened() if beta == 1 else bias.widened() * beta
    if left.shape[-2] == 1 or right.shape[-1] == 1:
        result = _vector_product(out, left, right)
    elif alpha == 1:
        return matmul(left, right, bias)
    else:
        result = matmul(left, right)
    result = result if alpha == 1 else result * alpha
    return result if bias is None else result + bias


def _vector_product(out: TensorType, left: Value, right: Value) -> Value:
    """Each element of the matrix is used once, so there is nothing for tiles to save."""
    terms = left * transposed(right)
    return reshaped(reduce("sum", terms, [terms.rank - 1]), out.shape)


@lowers("convolution.default", is_heavy=True)
def convolution(
    out: TensorType,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value | None:
    is_planar = out.strides == contiguous_strides(out.shape)
    if is_transposed or x.rank not in (3, 4) or not is_planar or not out.dtype.is_floating_point:
        return None
    # A sequence is an image of one row.
    rank = x.rank - 2
    x, weight = (reshaped(v, (*v.shape[:2], *_pair(v.shape[2:], rank, 1))) for v in (x, weight))
    patches = Patches(
        _pair(weight.shape[2:], 2, 1),
        _pair(stride, rank, 1),
        _pair(padding, rank, 0),
        _pair(dilation, rank, 1),
        _pair(out.shape[2:], rank, 1),
    )
    result = convolved(x.widened(), weight.widened(), patches, groups)
    if result is None:
        return None
    result = reshaped(result, out.shape)
    return result if bias is None else result + reshaped(bias.widened(), (bias.numel, *[1] * rank))


def _pair(numbers: Sequence[int], rank: int, first: int) -> tuple[int, int]:
    """For rows and columns, given one for each of ``rank`` dimensions or one for all."""
    return first if rank == 1 else numbers[0], numbers[-1]


def convolved(x: Value, weight: Value, patches: Patches, groups: int) -> Value | None:
    """The result in row-major order, with any shape."""
    filters, taps = weight.shape[0] // groups, math.prod(patches.window)
    if groups == x.shape[1] == weight.shape[0] and taps <= _MAX_DEPTHWISE_TAPS:
        return _depthwise(x, weight, patches)
    if filters < _FEWEST_FILTERS or taps > _MAX_TAPS or x.numel >= 2**31:
        return None
    rows = reshaped(weight, (groups, filters, weight.shape[1] * taps))
    images = split(x, 1, groups)
    if taps == 1 and patches.stride == (1, 1) and patches.padding == (0, 0):
        return matmul(rows, reshaped(images, (*images.shape[:3], math.prod(patches.result))))
    return matmul(rows, images, patches=patches)


def _depthwise(x: Value, weight: Value, patches: Patches) -> Value:
    size, stride, padding, dilation, (height, width) = patches
    reach = [(n - 1) * s + (k - 1) * d + 1 for k, s, _, d, n in zip(*patches, strict=True)]
    image, pixels = memory_of(padded(x, padding, reach, 0))
    filters, factors = memory_of(reshaped(weight, (weight.shape[0], *size)))
    total = None
    for row, column in itertools.product(range(size[0]), range(size[1])):
        window = pixels.narrowed(2, row * dilation[0], height, stride[0])
        tap = read(image, x.dtype, window.narrowed(3, column * dilation[1], width, stride[1]))
        factor = read(filters, x.dtype, factors.narrowed(1, row, 1).narrowed(2, column, 1))
        total = tap * factor if total is None else apply("fma", tap, factor, total)
    assert total is not None
    return total
