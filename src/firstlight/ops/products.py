"""Matrix products, and convolutions as products with the patches of an image."""

from __future__ import annotations

import math
from collections.abc import Sequence

from firstlight.ir.expressions import (
    Number,
    Patches,
    Value,
    apply,
    matmul,
    memory_of,
    narrowed,
    permuted,
    read,
    reduce,
    reshaped,
    split,
    transposed,
)
from firstlight.ir.types import Shape, TensorType, contiguous_strides
from firstlight.ops.pooling import padded
from firstlight.ops.table import lowers

_MAX_TAPS = 128
_MAX_DEPTHWISE_TAPS = 49
_SMALL_IMAGE = 400
_MAX_SURPLUS = 1.2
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
    if alpha == 1:
        return multiplied(left, right, bias)
    result = multiplied(left, right) * alpha
    return result if bias is None else result + bias


def multiplied(
    left: Value, right: Value, bias: Value | None = None, strides: Shape | None = None
) -> Value:
    """``bias + left @ right``. A matrix times a vector is a plain sum, since tiles save nothing."""
    if left.shape[-2] > 1 and right.shape[-1] > 1:
        return matmul(left, right, bias, strides=strides)
    terms = left * transposed(right)
    sums = reduce("sum", terms, [terms.rank - 1])
    result = reshaped(sums, (*terms.shape[:-2], left.shape[-2], right.shape[-1]))
    return result if bias is None else result + bias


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
    if is_transposed or x.rank not in (3, 4) or not out.dtype.is_floating_point:
        return None
    if out.strides != contiguous_strides(out.shape) and not _is_depthwise(x, weight, groups):
        return None  # oneDNN has nothing to reorder where channels come last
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


def _is_depthwise(x: Value, weight: Value, groups: int) -> bool:
    taps = math.prod(weight.shape[2:])
    return groups == x.shape[1] == weight.shape[0] and taps <= _MAX_DEPTHWISE_TAPS


def convolved(x: Value, weight: Value, patches: Patches, groups: int) -> Value | None:
    """All of them are images, channels, height and width."""
    if _is_depthwise(x, weight, groups):
        return _depthwise(x, weight, patches)
    filters, taps = weight.shape[0] // groups, math.prod(patches.window)
    if filters < _FEWEST_FILTERS or taps > _MAX_TAPS or x.numel >= 2**31:
        return None
    count, (height, width) = x.shape[0], patches.result
    # Small images share a product, so that its panels are full and the filters are read once.
    together = count if height * width < _SMALL_IMAGE else 1
    images = permuted(split(split(x, 1, groups), 0, count // together), (0, 2, 3, 1, 4, 5))
    rows = reshaped(weight, (groups, filters, weight.shape[1] * taps))
    if taps == 1 and patches.stride == (1, 1) and patches.padding == (0, 0):
        result = matmul(rows, reshaped(images, (*images.shape[:3], together * height * width)))
    else:
        if patches.stride == (1, 1) and width < x.shape[3] <= width * _MAX_SURPLUS:
            # With a few results too many in each line, the patches run on from line to line.
            patches = patches._replace(result=(height, x.shape[3]))
        images = Value("copy", x.dtype, images.shape, (images,)) if together > 1 else images
        result = matmul(rows, images, patches=patches)
    result = reshaped(result, (count // together, weight.shape[0], together, *patches.result))
    result = permuted(narrowed(result, 4, 0, width), (0, 2, 1, 3, 4))
    return reshaped(result, (count, weight.shape[0], height, width))


def _depthwise(x: Value, weight: Value, patches: Patches) -> Value:
    size, stride, padding, dilation, (height, width) = patches
    reach = [(n - 1) * s + (k - 1) * d + 1 for k, s, _, d, n in zip(*patches, strict=True)]
    image, pixels = memory_of(padded(x, padding, reach, 0))
    filters, factors = memory_of(reshaped(weight, (weight.shape[0], *size)))
    lines: list[Value] = []  # each has a sum of its own, so that they do not wait for each other
    for row in range(size[0]):
        line = pixels.narrowed(2, row * dilation[0], height, stride[0])
        for column in range(size[1]):
            tap = read(image, x.dtype, line.narrowed(3, column * dilation[1], width, stride[1]))
            factor = read(filters, x.dtype, factors.narrowed(1, row, 1).narrowed(2, column, 1))
            lines.append(apply("fma", tap, factor, lines.pop()) if column else tap * factor)
    return sum(lines[1:], lines[0])
