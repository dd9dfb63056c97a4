"""Shape rules for products, attention, convolutions, pooling, norms and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.sizes import hint
from firstlight.ir.types import Shape, Size, TensorType
from firstlight.ops.shapes.table import at_least, broadcast, same, same_shape, shapes, with_size

_Optional = TensorType | None
_NO_REDUCTION = 0


def _fit(a: Assumptions, count: Size, *vectors: _Optional) -> Shape:
    """Each of those that are given has this many elements."""
    return (same(a, count, *[x.numel for x in vectors if x is not None and x.numel != 0]),)


# Products


@shapes("mm bmm")
def _product(a: Assumptions, x: TensorType, mat2: TensorType) -> Shape:
    same(a, x.shape[-1], mat2.shape[-2])
    return *same_shape(a, x.shape[:-2], mat2.shape[:-2]), x.shape[-2], mat2.shape[-1]


@shapes("addmm")
def _addmm(a: Assumptions, x: TensorType, mat1: TensorType, mat2: TensorType) -> Shape:
    return broadcast(a, [_product(a, mat1, mat2), x.shape])


@shapes("baddbmm")
def _baddbmm(a: Assumptions, x: TensorType, batch1: TensorType, batch2: TensorType) -> Shape:
    return _addmm(a, x, batch1, batch2)


@shapes("mv")
def _matrix_by_vector(a: Assumptions, x: TensorType, vec: TensorType) -> Shape:
    same(a, x.shape[1], vec.shape[0])
    return x.shape[:1]


@shapes("dot")
def _dot(a: Assumptions, x: TensorType, tensor: TensorType) -> Shape:
    same_shape(a, x.shape, tensor.shape)
    return ()


@shapes("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    a: Assumptions, query: TensorType, key: TensorType, value: TensorType, attn_mask: _Optional
) -> list[Shape]:
    (batch, heads, length, width), keys = query.shape, same_shape(a, key.shape, value.shape)
    same_shape(a, (batch, width), (keys[0], keys[3]))
    if not a.equal(heads, keys[1]):
        same(a, heads, hint(heads) // hint(keys[1]) * keys[1])
    if attn_mask is not None:
        broadcast(a, [(batch, heads, length, keys[2]), attn_mask.shape])
    return [query.shape, query.shape[:-1]]


@shapes("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    a: Assumptions,
    x: TensorType,
    query: TensorType,
    key: TensorType,
    value: TensorType,
    attn_mask: _Optional,
) -> list[Shape]:
    same_shape(a, x.shape, _attention(a, query, key, value, attn_mask)[0])
    return [query.shape, key.shape, value.shape]


# Sliding windows


def _each(values: Sequence[Size], count: int) -> Sequence[Size]:
    return tuple(values) * count if len(values) == 1 else values


@shapes("convolution")
def _convolution(
    a: Assumptions,
    x: TensorType,
    weight: TensorType,
    bias: _Optional,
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
    options = [
        map(a.specialize, _each(n, len(window)))
        for n in (stride, padding, dilation, output_padding)
    ]
    sizes = []
    for size, taps, step, pad, gap, extra in zip(x.shape[2:], window, *options, strict=True):
        reach = gap * (taps - 1) + 1 - 2 * pad
        sizes.append(
            (size - 1) * step + reach + extra if transposed else (size - reach) // step + 1
        )
    return x.shape[0], *_fit(a, outputs, bias), *sizes


@shapes("convolution_backward")
def _convolution_backward(
    a: Assumptions, x: TensorType, input: TensorType, weight: TensorType
) -> list[Shape]:
    return [input.shape, weight.shape, x.shape[1:2]]


def _pooling(rank: int) -> None:
    @shapes(f"max_pool{rank}d_with_indices avg_pool{rank}d")
    def pooled(
        a: Assumptions,
        x: TensorType,
        kernel_size: Shape,
        stride: Shape,
        padding: Shape,
        ceil_mode: bool,
        dilation: Shape = (1,),
    ) -> list[Shape]:
        options = [_each(n, rank) for n in (kernel_size, stride or kernel_size, padding, dilation)]
        sizes = []
        for size, taps, step, pad, gap in zip(x.shape[-rank:], *options, strict=True):
            count = (size + 2 * pad - gap * (taps - 1) - 1 + ceil_mode * (step - 1)) // step + 1
            starts_outside = ceil_mode and a.at_least((count - 1) * step, size + pad)
            sizes.append(count - starts_outside)
        return [(*x.shape[:-rank], *sizes)] * 2


_pooling(2)
_pooling(3)

_RESIZING = [f"upsample_{how}{n}d" for how in ("nearest",) for n in (1, 2, 3)]
_RESIZING += [f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)]
_RESIZING += ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"]
_RESIZING += ["upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]


@shapes(" ".join(_RESIZING) + " _adaptive_avg_pool2d _adaptive_avg_pool3d")
def _resized(a: Assumptions, x: TensorType, output_size: Shape) -> Shape:
    return *x.shape[: -len(output_size)], *output_size


@shapes(" ".join(f"{name}_backward" for name in _RESIZING))
def _resized_back(a: Assumptions, x: TensorType, input_size: Shape) -> Shape:
    return input_size


@shapes(
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward "
    "avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward glu_backward "
    "reflection_pad1d_backward reflection_pad2d_backward replication_pad1d_backward "
    "replication_pad2d_backward nll_loss2d_backward binary_cross_entropy_backward"
)
def _as_in_forward(a: Assumptions, x: TensorType, self: TensorType) -> Shape:
    return self.shape


@shapes("glu")
def _glu(a: Assumptions, x: TensorType, dim: int) -> Shape:
    return with_size(x.shape, dim, same(a, x.shape[dim] // 2 * 2, x.shape[dim]) // 2)


# Norms


@shapes("native_layer_norm")
def _layer_norm(
    a: Assumptions, x: TensorType, normalized_shape: Shape, weight: _Optional, bias: _Optional
) -> list[Shape]:
    rank = len(normalized_shape)
    same_shape(a, x.shape[-rank:], normalized_shape, *[p.shape for p in (weight, bias) if p])
    return [x.shape, *[(*x.shape[:-rank], *[1] * rank)] * 2]


@shapes("native_layer_norm_backward")
def _layer_norm_backward(
    a: Assumptions, x: TensorType, input: TensorType, normalized_shape: Shape
) -> list[Shape]:
    return [same_shape(a, x.shape, input.shape), normalized_shape, normalized_shape]


@shapes("native_group_norm")
def _group_norm(
    a: Assumptions, x: TensorType, weight: _Optional, bias: _Optional, HxW: Size, group: int
) -> list[Shape]:
    same(a, x.shape[1] % group, 0)
    _fit(a, x.shape[1], weight, bias)
    same(a, math.prod(x.shape[2:]), HxW)
    return [x.shape, *[(x.shape[0], group)] * 2]


@shapes("native_group_norm_backward native_batch_norm_backward")
def _channel_norm_backward(a: Assumptions, x: TensorType, input: TensorType) -> list[Shape]:
    return [same_shape(a, x.shape, input.shape), x.shape[1:2], x.shape[1:2]]


@shapes("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training")
def _batch_norm(
    a: Assumptions,
    x: TensorType,
    weight: _Optional,
    bias: _Optional,
    running_mean: _Optional = None,
    running_var: _Optional = None,
    training: bool = False,
) -> list[Shape]:
    channels = _fit(a, x.shape[1], weight, bias, running_mean, running_var)
    return [x.shape, *[channels if training else (0,)] * 2]


@shapes("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(a: Assumptions, x: TensorType, output: TensorType) -> Shape:
    return same_shape(a, x.shape, output.shape)


# Losses


@shapes("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits")
def _distance(a: Assumptions, x: TensorType, target: TensorType, reduction: int) -> Shape:
    shape = broadcast(a, [x.shape, target.shape])
    return shape if reduction == _NO_REDUCTION else ()


@shapes("mse_loss_backward smooth_l1_loss_backward huber_loss_backward")
def _distance_backward(
    a: Assumptions, x: TensorType, self: TensorType, target: TensorType
) -> Shape:
    return broadcast(a, [x.shape, self.shape, target.shape])


@shapes("nll_loss_forward nll_loss2d_forward")
def _likelihood(
    a: Assumptions, x: TensorType, target: TensorType, weight: _Optional, reduction: int
) -> list[Shape]:
    is_batch = len(x.shape) > 1
    _fit(a, x.shape[is_batch], weight)
    if is_batch:
        same_shape(a, target.shape, with_size(x.shape, 1))
    else:
        at_least(a, 1, target.numel)
    return [target.shape if is_batch and reduction == _NO_REDUCTION else (), ()]


@shapes("nll_loss_backward")
def _likelihood_backward(a: Assumptions, x: TensorType, self: TensorType) -> Any:
    return self.shape
