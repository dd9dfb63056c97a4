"""Convolutions, as products with the patches of images or, where depthwise, as plain loops.

Tensors here are images, channels, height and width. A sequence is an image of one row.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from firstlight.ir.expressions import (
    Concatenation,
    Im2col,
    Value,
    Window,
    apply,
    concatenated,
    constant,
    copied,
    matmul,
    memory_of,
    read,
)
from firstlight.ir.graph import Node
from firstlight.ir.sizes import Sym, hint, proves, smallest
from firstlight.ir.types import Shape, Size, TensorType, contiguous_strides
from firstlight.ops.pooling import taps_of, windows
from firstlight.ops.split_reductions import reduce
from firstlight.ops.table import IfFinite, lowers, result_types
from firstlight.ops.views import narrowed, permuted, reshaped, split, transposed

_MAX_TAPS = 128
_MAX_DEPTHWISE_TAPS = 49
_MAX_PHASES = 4
_MAX_OFFSET = 1 << 29  # patches are addressed in 32 bits
_FEWEST_CHANNELS = 3  # in a group; with fewer, packing the patches costs more than using them
_SMALL_IMAGE = 400
_MAX_SURPLUS = 1.2
# In elements: the patches that are written out at a time, and the most for one image.
_PATCH_BATCH, _MAX_PATCHES = 1 << 20, 1 << 25
_MAX_BATCHES = 32


def _room(node: Node) -> list[Size]:
    """Patches are read from an operand, or from a copy of one in another order."""
    types = [*(x.tensor for x in node.inputs), *filter(None, result_types(node))]
    return [_MAX_OFFSET - 1 - n for type in types for n in (type.numel, type.span)]


def _backward_room(node: Node) -> list[Size]:
    """The patches for a weight's gradient are written out, all at once if the batch varies."""
    grad, x, weight = (operand.tensor for operand in node.inputs[:3])
    count, channels = x.shape[:2]
    each = channels * math.prod(weight.shape[2:]) * math.prod(grad.shape[2:])
    is_written = node.args[-1][1] and weight.shape[1] != 1
    patches = each * count if isinstance(count, Sym) else each
    return [*_room(node), _MAX_PATCHES - patches * is_written]


@lowers("convolution.default", is_heavy=True, room=_room)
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
) -> IfFinite | None:
    if not _is_suitable(out, x, weight, groups):
        return None
    rank, x, weight = x.rank - 2, _as_image(x), _as_image(weight)
    size = _pair(out.shape[2:], rank, 1)
    if is_transposed:
        patches = _patches(weight, stride, padding, dilation, rank, x.shape[2:])
        result = _spread(x, weight, patches, groups, size)
    else:
        patches = _patches(weight, stride, padding, dilation, rank, size)
        result = _convolved(x, weight, patches, groups)
    if result is None:
        return None
    samples = _weight_samples(result, weight, patches, groups, is_transposed)
    result = reshaped(result, out.shape)
    if bias is not None:
        result += reshaped(bias.widened(), (bias.numel, *[1] * rank))
    return IfFinite([result], samples)


@lowers("convolution_backward.default", is_heavy=True, room=_backward_room)
def convolution_backward(
    out: TensorType,
    grad: Value,
    x: Value,
    weight: Value,
    bias_shape: Shape | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> IfFinite | None:
    if is_transposed or not _is_suitable(out, x, weight, groups) or not any(wanted[:2]):
        return None
    rank, shapes = x.rank - 2, (x.shape, weight.shape, weight.shape[:1])
    grad, x, weight = map(_as_image, (grad, x, weight))
    patches = _patches(weight, stride, padding, dilation, rank, grad.shape[2:])
    gradients = [
        _spread(grad, weight, patches, groups, x.shape[2:]) if wanted[0] else None,
        _weight_gradient(grad, x, weight, patches, groups),
        reduce("sum", grad, [0, 2, 3]),
    ]
    if any(is_wanted and x is None for x, is_wanted in zip(gradients, wanted, strict=True)):
        return None
    results = [x and reshaped(x, shape) for x, shape in zip(gradients, shapes, strict=True)]
    samples = _weight_samples(gradients[0], weight, patches, groups, True) if gradients[0] else []
    if wanted[1] and results[1] and any(patches.padding):
        # All of a channel of the gradient goes into each weight of its filter.
        samples.append(_corner(results[1], [shapes[1][0], *[1] * (rank + 1)]))
    return IfFinite(results, samples)


def _weight_samples(
    result: Value, weight: Value, patches: Im2col, groups: int, is_transposed: bool
) -> list[Value]:
    """A few values that are not all finite if a weight that meets padding is not."""
    if not any(patches.padding) and not (is_transposed and patches[:2] != ((1, 1), (1, 1))):
        return []
    if _is_depthwise(weight, groups):
        return [weight]
    # A whole filter goes into each result, or in the transpose into one result of each phase.
    # With a run of neighbours from each channel, one kernel serves every size of image.
    rows = patches.stride[0] if is_transposed else 1
    return [_corner(result, [1, result.shape[1], rows, _MAX_PHASES])]


def _corner(x: Value, most: Sequence[Size]) -> Value:
    for dim, length in enumerate(most):
        kept: Size = smallest(length, x.shape[dim])
        x = narrowed(x, dim, 0, kept)
    return x


def _is_suitable(out: TensorType, x: Value, weight: Value, groups: int) -> bool:
    if x.rank not in (3, 4) or not out.dtype.is_floating_point:
        return False
    # Where channels come last, oneDNN has nothing to reorder.
    return out.strides == contiguous_strides(out.shape) or _is_depthwise(weight, groups)


def _is_depthwise(weight: Value, groups: int) -> bool:
    return weight.shape[:2] == (groups, 1) and math.prod(weight.shape[2:]) <= _MAX_DEPTHWISE_TAPS


def _pair(numbers: Sequence[int], rank: int, first: int) -> tuple[int, int]:
    """For rows and columns, given one for each of ``rank`` dimensions or one for all."""
    return first if rank == 1 else numbers[0], numbers[-1]


def _as_image(x: Value) -> Value:
    return reshaped(x, (*x.shape[:2], *_pair(x.shape[2:], x.rank - 2, 1))).widened()


def _patches(
    weight: Value,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    rank: int,
    result: Shape,
) -> Im2col:
    moves = (_pair(stride, rank, 1), _pair(padding, rank, 0), _pair(dilation, rank, 1))
    return Im2col(_pair(weight.shape[2:], 2, 1), *moves, _pair(result, 2, 1))


def _is_pointwise(x: Value, patches: Im2col) -> bool:
    return patches[:3] == ((1, 1), (1, 1), (0, 0)) and patches.result == x.shape[2:]


def _convolved(x: Value, weight: Value, patches: Im2col, groups: int) -> Value | None:
    if _is_depthwise(weight, groups):
        return _depthwise(x, weight, patches)
    filters, taps = weight.shape[0] // groups, math.prod(patches.window)
    if filters < _FEWEST_CHANNELS or taps > _MAX_TAPS:
        return None
    count, (height, width) = x.shape[0], patches.result
    # Small images share a product, so that its panels are full and the filters are read once.
    together = count if hint(height * width) < _SMALL_IMAGE else 1
    images = permuted(split(split(x, 1, groups), 0, count // together), (0, 2, 3, 1, 4, 5))
    rows = reshaped(weight, (groups, filters, weight.shape[1] * taps))
    if _is_pointwise(x, patches):
        result = matmul(rows, reshaped(images, (*images.shape[:3], together * height * width)))
    else:
        is_near = proves(x.shape[3] - width) and hint(x.shape[3]) <= hint(width) * _MAX_SURPLUS
        if patches.stride == (1, 1) and is_near:
            # With a few results too many in each line, the patches run on from line to line.
            patches = patches._replace(result=(height, x.shape[3]))
        result = matmul(rows, copied(images) if together != 1 else images, patches=patches)
    result = reshaped(result, (count // together, weight.shape[0], together, *patches.result))
    result = permuted(narrowed(result, 4, 0, width), (0, 2, 1, 3, 4))
    return reshaped(result, (count, weight.shape[0], height, width))


def _depthwise(x: Value, weight: Value, patches: Im2col) -> Value:
    taps = taps_of(x, patches, 0)
    factors = permuted(weight, (2, 3, 0, 1))
    if memory_of(taps[0][0])[1].strides[1] == 1:
        # Vectors will run across the channels, so those must be neighbours here too.
        type = TensorType(x.dtype, factors.shape)
        factors = concatenated(type, Concatenation([(Window.of(type), factors)]))
    lines: list[Value] = []  # each has a sum of its own, so that they do not wait for each other
    for row, column in itertools.product(*map(range, patches.window)):
        factor = reshaped(narrowed(narrowed(factors, 0, row, 1), 1, column, 1), (x.shape[1], 1, 1))
        tap = taps[row][column]
        lines.append(apply("fma", tap, factor, lines.pop()) if column else tap * factor)
    return sum(lines[1:], lines[0])


class _Phase(NamedTuple):
    """Along one dimension, the places that leave one remainder by the stride."""

    first: int
    places: Size
    taps: range  # that reach them, last first
    padding: int
    dilation: int


def _phases(size: int, window: int, stride: int, padding: int, dilation: int) -> list[_Phase]:
    phases, step = [], stride // math.gcd(stride, dilation)
    for first in range(stride if size >= stride else size):
        reaching = [
            tap for tap in range(window) if (first + padding - tap * dilation) % stride == 0
        ]
        last = max(reaching, default=-1)
        before = (last * dilation - first - padding) // stride
        places, taps = (size - first + stride - 1) // stride, range(last, -1, -step)
        phases.append(_Phase(first, places, taps, before, dilation * step // stride))
    return phases


def _spread(x: Value, weight: Value, patches: Im2col, groups: int, size: Shape) -> Value | None:
    """The transpose of a convolution: an ordinary one, with turned filters, for each phase."""
    if math.prod(patches.stride) > _MAX_PHASES:
        return None
    channels = weight.shape[1] * groups
    source, filters = memory_of(permuted(split(weight, 0, groups), (0, 2, 1, 3, 4)))
    type = TensorType(x.dtype, (x.shape[0], channels, *size))
    pieces = []
    for phases in itertools.product(*map(_phases, size, *patches[:4])):
        target, taps = Window.of(type), filters
        for dim, (first, places, used, _, _) in enumerate(phases):
            target = target.narrowed(2 + dim, first, places, patches.stride[dim])
            taps = taps.narrowed(3 + dim, used.start, len(used), used.step)
        part: Value | None = constant(0, x.dtype)
        if all(taps.shape):
            down, across = phases
            turned = reshaped(read(source, x.dtype, taps), (channels, *taps.shape[2:]))
            moves = ((down.padding, across.padding), (down.dilation, across.dilation))
            sizes = [_pair(shape[-2:], 2, 1) for shape in (taps.shape, target.shape)]
            part = _convolved(x, turned, Im2col(sizes[0], (1, 1), *moves, sizes[1]), groups)
        if part is None:
            return None
        pieces.append((target, part))
    return pieces[0][1] if patches.stride == (1, 1) else concatenated(type, Concatenation(pieces))


def _weight_gradient(
    grad: Value, x: Value, weight: Value, patches: Im2col, groups: int
) -> Value | None:
    """The result is in row-major order, with any shape."""
    count, area = x.shape[0], math.prod(patches.result)
    if _is_depthwise(weight, groups):
        terms = windows(x, patches, 0) * reshaped(grad, (*grad.shape[:2], 1, 1, *patches.result))
        return reduce("sum", terms, [0, 4, 5])
    each = x.shape[1] * math.prod(patches.window) * area
    if weight.shape[0] // groups < _FEWEST_CHANNELS or hint(each) > _MAX_PATCHES:
        return None
    if _is_pointwise(x, patches) and weight.numel < (x.shape[1] + grad.shape[1]) * hint(area) // 2:
        # A product for each image reads both operands where they lie.
        left, right = (reshaped(v, (count, groups, v.shape[1] // groups, area)) for v in (grad, x))
        return reduce("sum", matmul(left, transposed(right)), [0])
    together = count
    if not isinstance(count, Sym):
        most = max(_PATCH_BATCH // hint(each), -(-count // _MAX_BATCHES))
        together = min(n for n in range(min(most, count), count + 1) if count % n == 0)
    operands = (permuted(grad, (1, 0, 2, 3)), permuted(windows(x, patches, 0), (1, 2, 3, 0, 4, 5)))
    total = None
    for number in range(count // together):
        left, right = (
            reshaped(part, (groups, part.numel // (groups * together * area), together * area))
            for part in (narrowed(v, v.rank - 3, number * together, together) for v in operands)
        )
        total = matmul(left, transposed(right), total)
    return total
