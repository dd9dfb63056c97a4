"""Convolutions, as GEMMs on the im2col of their images, or as fused loops if depthwise.

With channels last, the image is the GEMM's left operand instead, as its im2row.

Shapes here are NCHW, and a sequence is an image of one row. A tap is one element of a filter.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.capabilities import Capabilities
from firstlight.ir.expressions import (
    HALF_TYPES,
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
from firstlight.ir.types import Shape, Size, TensorType, contiguous_strides, is_symbolic
from firstlight.ops.pooling import per_dimension, taps_of, windows
from firstlight.ops.shapes import same, same_numel
from firstlight.ops.split_reductions import reduce
from firstlight.ops.table import IfFinite, Kind, OpContext, lowers, shapes
from firstlight.ops.views import narrowed, permuted, reshaped, split, transposed


def _limits(node: Node, caps: Capabilities) -> list[Size]:
    """Im2col reads an operand, or a copy of one in another layout, at offsets of limited size."""
    types = [*(x.tensor for x in node.inputs), *filter(None, node.result_types)]
    return [caps.max_im2col_offset - 1 - n for type in types for n in (type.numel, type.span)]


def _forward_limits(node: Node, caps: Capabilities) -> list[Size]:
    """With channels last, the library has the faster loop. We save its setup and weight packing."""
    weight, (*_, is_transposed, _, groups) = node.args[1].tensor, node.args
    if not _takes_im2row(node.tensor, weight.shape, is_transposed, groups):
        return _limits(node, caps)
    count, filters, *image = node.tensor.shape
    depth, pixels = math.prod(weight.shape[1:]), count * math.prod(image)
    loss = pixels * (depth + caps.im2row_store_cost) * (filters + caps.im2row_packing_cost)
    saving = caps.library_call_cost + caps.library_weight_cost * weight.numel
    return [*_limits(node, caps), saving - loss]


def _backward_limits(node: Node, caps: Capabilities) -> list[Size]:
    """A weight's gradient stores its im2col, for all images at once if the batch is symbolic."""
    grad, x, weight = (operand.tensor for operand in node.inputs[:3])
    count, channels = x.shape[:2]
    each = channels * math.prod(weight.shape[2:]) * math.prod(grad.shape[2:])
    is_written = node.args[-1][1] and weight.shape[1] != 1
    stored = each * count if isinstance(count, Sym) else each
    return [*_limits(node, caps), caps.max_im2col_size - stored * is_written]


def _stores_operands(node: Node) -> bool:
    *_, is_transposed, _, groups = node.args
    return not is_transposed and groups == 1 and node.tensor.dtype not in HALF_TYPES


@shapes("convolution", may_raise=False)
def _shape(
    a: Assumptions,
    x: TensorType,
    weight: TensorType,
    bias: TensorType | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: Size,
) -> Shape:
    groups, (first, second, *window) = a.specialize(groups), weight.shape
    inputs, outputs = (first, second * groups) if transposed else (second * groups, first)
    same(a, x.shape[1], inputs)
    moves = (stride, padding, dilation, output_padding)
    options, sizes = [map(a.specialize, per_dimension(n, len(window))) for n in moves], []
    for size, taps, step, pad, gap, extra in zip(x.shape[2:], window, *options, strict=True):
        reach = gap * (taps - 1) + 1 - 2 * pad
        sizes.append(
            (size - 1) * step + reach + extra if transposed else (size - reach) // step + 1
        )
    return x.shape[0], *same_numel(a, outputs, bias), *sizes


@lowers(
    "convolution.default",
    stores_operands=_stores_operands,
    has_fast_binding=True,
    kind=Kind.CONVOLUTION,
    limits=_forward_limits,
)
def convolution(
    ctx: OpContext,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    is_transposed: bool,
    output_padding: Shape,
    groups: int,
) -> IfFinite | None:
    if _takes_im2row(ctx.out, weight.shape, is_transposed, groups):
        im2row = _im2col(weight, stride, padding, dilation, 2, ctx.out.shape[2:])
        pixels = _channels_last(x.widened(), weight.widened(), bias and bias.widened(), im2row)
        first = _corner(pixels, [1, weight.shape[0], 1, 1])  # it reads every weight
        return IfFinite([pixels], [first] if any(im2row.padding) else [])
    if not _is_suitable(ctx, x, weight, groups):
        return None
    rank, x, weight = x.rank - 2, _as_image(x), _as_image(weight)
    size = _pair(ctx.out.shape[2:], rank, 1)
    if is_transposed:
        im2col = _im2col(weight, stride, padding, dilation, rank, x.shape[2:])
        result = _deconvolved(ctx, x, weight, im2col, groups, size)
    else:
        im2col = _im2col(weight, stride, padding, dilation, rank, size)
        result = _convolved(ctx, x, weight, im2col, groups)
    if result is None:
        return None
    samples = _weight_samples(ctx, result, weight, im2col, groups, is_transposed)
    result = reshaped(result, ctx.out.shape)
    if bias is not None:
        result += reshaped(bias.widened(), (bias.numel, *[1] * rank))
    return IfFinite([result], samples)


@shapes("convolution_backward")
def _backward_shapes(
    a: Assumptions, x: TensorType, input: TensorType, weight: TensorType
) -> list[Shape]:
    return [input.shape, weight.shape, x.shape[1:2]]


@lowers("convolution_backward.default", kind=Kind.CONVOLUTION, limits=_backward_limits)
def convolution_backward(
    ctx: OpContext,
    grad: Value,
    x: Value,
    weight: Value,
    bias_shape: Shape | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    is_transposed: bool,
    output_padding: Shape,
    groups: int,
    wanted: Sequence[bool],
) -> IfFinite | None:
    if is_transposed or not _is_suitable(ctx, x, weight, groups) or not any(wanted[:2]):
        return None
    rank, shapes = x.rank - 2, (x.shape, weight.shape, weight.shape[:1])
    grad, x, weight = map(_as_image, (grad, x, weight))
    im2col = _im2col(weight, stride, padding, dilation, rank, grad.shape[2:])
    gradients = [
        _deconvolved(ctx, grad, weight, im2col, groups, x.shape[2:]) if wanted[0] else None,
        _weight_gradient(ctx, grad, x, weight, im2col, groups),
        reduce(ctx, "sum", grad, [0, 2, 3]),
    ]
    if any(is_wanted and x is None for x, is_wanted in zip(gradients, wanted, strict=True)):
        return None
    results = [x and reshaped(x, shape) for x, shape in zip(gradients, shapes, strict=True)]
    x_grad = gradients[0]
    samples = _weight_samples(ctx, x_grad, weight, im2col, groups, True) if x_grad else []
    if wanted[1] and results[1] and any(im2col.padding):
        # All of a channel of the gradient goes into each weight of its filter.
        samples.append(_corner(results[1], [shapes[1][0], *[1] * (rank + 1)]))
    return IfFinite(results, samples)


def _weight_samples(
    ctx: OpContext, result: Value, weight: Value, im2col: Im2col, groups: int, is_transposed: bool
) -> list[Value]:
    """Return a few values in which an inf or NaN shows if a weight that meets padding has one."""
    if not any(im2col.padding) and not (is_transposed and im2col[:2] != ((1, 1), (1, 1))):
        return []
    if _is_depthwise(ctx, weight, groups):
        return [weight]
    # Each result reads a whole filter. If transposed, it takes one result of each phase to do so.
    # Sampling a fixed run of each channel lets one kernel serve every size of image.
    rows = im2col.stride[0] if is_transposed else 1
    return [_corner(result, [1, result.shape[1], rows, ctx.caps.max_transposed_stride])]


def _corner(x: Value, most: Sequence[Size]) -> Value:
    for dim, length in enumerate(most):
        kept: Size = smallest(length, x.shape[dim])
        x = narrowed(x, dim, 0, kept)
    return x


def _is_suitable(ctx: OpContext, x: Value, weight: Value, groups: int) -> bool:
    if x.rank not in (3, 4) or not ctx.out.dtype.is_floating_point or is_symbolic(weight.shape[2:]):
        return False
    # Gradients, groups and transposed convolutions with channels last are left to oneDNN.
    is_contiguous = ctx.out.strides == contiguous_strides(ctx.out.shape)
    return is_contiguous or _is_depthwise(ctx, weight, groups)


def _takes_im2row(out: TensorType, weight: Shape, is_transposed: bool, groups: int) -> bool:
    if len(out.shape) != 4 or is_transposed or groups != 1 or is_symbolic(weight[2:]):
        return False
    return out.dtype.is_floating_point and out.strides != contiguous_strides(out.shape)


def _is_depthwise(ctx: OpContext, weight: Value, groups: int) -> bool:
    taps = math.prod(weight.shape[2:])
    return weight.shape[:2] == (groups, 1) and taps <= ctx.caps.max_depthwise_taps


def _pair(numbers: Shape, rank: int, first: int) -> tuple[int, int]:
    """Return an option for rows and columns. A sequence takes ``first`` for its rows."""
    return first if rank == 1 else numbers[0], numbers[-1]


def _as_image(x: Value) -> Value:
    return reshaped(x, (*x.shape[:2], *_pair(x.shape[2:], x.rank - 2, 1))).widened()


def _im2col(
    weight: Value, stride: Shape, padding: Shape, dilation: Shape, rank: int, result: Shape
) -> Im2col:
    moves = (_pair(stride, rank, 1), _pair(padding, rank, 0), _pair(dilation, rank, 1))
    return Im2col(_pair(weight.shape[2:], 2, 1), *moves, _pair(result, 2, 1))


def _is_pointwise(x: Value, im2col: Im2col) -> bool:
    return im2col[:3] == ((1, 1), (1, 1), (0, 0)) and im2col.result == x.shape[2:]


def _convolved(
    ctx: OpContext, x: Value, weight: Value, im2col: Im2col, groups: int
) -> Value | None:
    if _is_depthwise(ctx, weight, groups):
        return _depthwise(x, weight, im2col)
    filters, taps = weight.shape[0] // groups, math.prod(im2col.window)
    if filters < ctx.caps.min_group_filters or taps > ctx.caps.max_convolution_taps:
        return None
    count, (height, width) = x.shape[0], im2col.result
    # Small images share a GEMM, so that its panels are full and the filters are read once.
    together = count if hint(height * width) < ctx.caps.small_image else 1
    images = permuted(split(split(x, 1, groups), 0, count // together), (0, 2, 3, 1, 4, 5))
    rows = reshaped(weight, (groups, filters, weight.shape[1] * taps))
    if _is_pointwise(x, im2col):
        result = matmul(rows, reshaped(images, (*images.shape[:3], together * height * width)))
    else:
        longest = hint(width) * ctx.caps.max_row_surplus
        is_near = proves(x.shape[3] - width) and hint(x.shape[3]) <= longest
        if im2col.stride == (1, 1) and is_near:
            # With a few surplus results in each row, im2col reads on from one row to the next.
            im2col = im2col._replace(result=(height, x.shape[3]))
        result = matmul(rows, copied(images) if together != 1 else images, im2col=im2col)
    result = reshaped(result, (count // together, weight.shape[0], together, *im2col.result))
    result = permuted(narrowed(result, 4, 0, width), (0, 2, 1, 3, 4))
    return reshaped(result, (count, weight.shape[0], height, width))


def _channels_last(x: Value, weight: Value, bias: Value | None, im2row: Im2col) -> Value:
    count, filters = x.shape[0], weight.shape[0]
    images, rows = (permuted(operand, (0, 2, 3, 1)) for operand in (x, weight))
    columns = transposed(reshaped(rows, (filters, math.prod(rows.shape[1:]))))
    if _is_pointwise(x, im2row):
        result = matmul(reshaped(images, (math.prod(images.shape[:3]), x.shape[1])), columns, bias)
    else:
        result = matmul(images, columns, bias, im2row=im2row)
    return permuted(reshaped(result, (count, *im2row.result, filters)), (0, 3, 1, 2))


def _depthwise(x: Value, weight: Value, im2col: Im2col) -> Value:
    taps = taps_of(x, im2col, 0)
    factors = permuted(weight, (2, 3, 0, 1))
    if memory_of(taps[0][0])[1].strides[1] == 1:
        # Vectors will run across the channels, so those must be adjacent here too.
        type = TensorType(x.dtype, factors.shape)
        factors = concatenated(type, Concatenation([(Window.of(type), factors)]))
    lines: list[Value] = []  # a sum for each row, which shortens the chain of dependent adds
    for row, column in itertools.product(*map(range, im2col.window)):
        factor = reshaped(narrowed(narrowed(factors, 0, row, 1), 1, column, 1), (x.shape[1], 1, 1))
        tap = taps[row][column]
        lines.append(apply("fma", tap, factor, lines.pop()) if column else tap * factor)
    return sum(lines[1:], lines[0])


class _Phase(NamedTuple):
    """The output positions along one dimension that are equal modulo the stride."""

    first: int
    places: Size
    taps: range  # those that reach these positions, in reverse order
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


def _deconvolved(
    ctx: OpContext, x: Value, weight: Value, im2col: Im2col, groups: int, size: Shape
) -> Value | None:
    """Compute a transposed convolution as an ordinary one for each phase, with flipped filters."""
    if math.prod(im2col.stride) > ctx.caps.max_transposed_stride:
        return None
    if any(isinstance(n, Sym) and n < step for n, step in zip(size, im2col.stride, strict=True)):
        return None  # the number of phases would be symbolic
    channels = weight.shape[1] * groups
    source, filters = memory_of(permuted(split(weight, 0, groups), (0, 2, 1, 3, 4)))
    type = TensorType(x.dtype, (x.shape[0], channels, *size))
    pieces = []
    for phases in itertools.product(*map(_phases, size, *im2col[:4])):
        target, taps = Window.of(type), filters
        for dim, (first, places, used, _, _) in enumerate(phases):
            target = target.narrowed(2 + dim, first, places, im2col.stride[dim])
            taps = taps.narrowed(3 + dim, used.start, len(used), used.step)
        part: Value | None = constant(0, x.dtype)
        if all(taps.shape):
            down, across = phases
            flipped = reshaped(read(source, x.dtype, taps), (channels, *taps.shape[2:]))
            moves = ((down.padding, across.padding), (down.dilation, across.dilation))
            sizes = [_pair(shape[-2:], 2, 1) for shape in (taps.shape, target.shape)]
            part = _convolved(ctx, x, flipped, Im2col(sizes[0], (1, 1), *moves, sizes[1]), groups)
        if part is None:
            return None
        pieces.append((target, part))
    return pieces[0][1] if im2col.stride == (1, 1) else concatenated(type, Concatenation(pieces))


def _weight_gradient(
    ctx: OpContext, grad: Value, x: Value, weight: Value, im2col: Im2col, groups: int
) -> Value | None:
    """The result has its elements in row-major order, and the caller reshapes it."""
    caps, count, area = ctx.caps, x.shape[0], math.prod(im2col.result)
    if _is_depthwise(ctx, weight, groups):
        terms = windows(x, im2col, 0) * reshaped(grad, (*grad.shape[:2], 1, 1, *im2col.result))
        return reduce(ctx, "sum", terms, [0, 4, 5])
    each = x.shape[1] * math.prod(im2col.window) * area
    if weight.shape[0] // groups < caps.min_group_filters or hint(each) > caps.max_im2col_size:
        return None
    if _is_pointwise(x, im2col) and weight.numel < (x.shape[1] + grad.shape[1]) * hint(area) // 2:
        # A matmul for each image reads both operands without a copy.
        left, right = (reshaped(v, (count, groups, v.shape[1] // groups, area)) for v in (grad, x))
        return reduce(ctx, "sum", matmul(left, transposed(right)), [0])
    together = count
    if not isinstance(count, Sym):
        most = max(caps.im2col_chunk // hint(each), -(-count // caps.max_im2col_chunks))
        together = min(n for n in range(min(most, count), count + 1) if count % n == 0)
    operands = (permuted(grad, (1, 0, 2, 3)), permuted(windows(x, im2col, 0), (1, 2, 3, 0, 4, 5)))
    total = None
    for number in range(count // together):
        left, right = (
            reshaped(part, (groups, part.numel // (groups * together * area), together * area))
            for part in (narrowed(v, v.rank - 3, number * together, together) for v in operands)
        )
        total = matmul(left, transposed(right), total)
    return total
