"""Scaled dot-product attention, as matmuls around a softmax, while the scores fit in cache."""

from __future__ import annotations

import math

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.capabilities import Capabilities
from firstlight.ir.expressions import HALF_TYPES, Value, apply, constant, memory_of, where
from firstlight.ir.graph import Node
from firstlight.ir.sizes import Sym, hint
from firstlight.ir.types import Shape, Size, TensorType
from firstlight.ops.arithmetic import rsqrt
from firstlight.ops.layout import above_diagonal
from firstlight.ops.matmul import multiplied
from firstlight.ops.promotion import arithmetic_type
from firstlight.ops.shapes import MaybeTensor, broadcast, same, same_shape
from firstlight.ops.split_reductions import reduce
from firstlight.ops.table import IfFinite, Kind, OpContext, lowers
from firstlight.ops.views import narrowed, reshaped, split, transposed

_NAME = "_scaled_dot_product_flash_attention_for_cpu"
_KEYS = 4  # the dimension of the scores along which the keys run


def _is_suitable(query: Value, key: Value, value: Value, dropout: float) -> bool:
    is_regular = query.shape[0] == key.shape[0] and key.shape[:3] == value.shape[:3]
    return is_regular and not dropout


def _limits(node: Node, caps: Capabilities) -> list[Size]:
    query, key = node.inputs[1:3] if "backward" in node.op.name else node.inputs[:2]
    return [caps.max_attention_scores - math.prod(query.tensor.shape[:3]) * key.tensor.shape[2]]


_FACTS = {"kind": Kind.ATTENTION, "limits": _limits}


def _grouped(x: Value, key: Value) -> Value:
    """Split the heads in two dimensions: the key heads, and the query heads that share each."""
    return split(x, 1, min(key.shape[1], x.shape[1])).widened()


def _factor(query: Value, scale: float | None) -> Value:
    size, dtype = query.shape[-1], arithmetic_type(query.dtype)
    if scale is None and isinstance(size, Sym):
        return rsqrt(constant(size, torch.float64)).to(dtype)
    return constant(size**-0.5 if scale is None else scale, dtype)


def _scores(
    ctx: OpContext, query: Value, key: Value, is_causal: bool, mask: Value | None, scale: Value
) -> Value:
    scores = multiplied(ctx, _grouped(query, key), transposed(_grouped(key, key)), None) * scale
    if is_causal:
        scores = where(above_diagonal(scores.shape) > 0, -math.inf, scores)
    if mask is None:
        return scores
    mask = reshaped(mask, (*[1] * (4 - mask.rank), *mask.shape))
    return scores + _grouped(mask, key).to(scores.dtype)


def _by_position(shape: Shape) -> Shape:
    """Return strides that keep the heads of each position together, as ATen's results do."""
    _, groups, heads, length, size = shape
    position = groups * heads * size
    return length * position, heads * size, size, position, 1


def _mixed(
    ctx: OpContext, weights: Value, x: Value, key: Value, like: Value | None = None
) -> Value:
    """Compute ``weights @ x`` for each head, laid out by position unless ``like`` is not."""
    x = _grouped(x, key)
    shape = (*weights.shape[:-1], x.shape[-1])
    strides = memory_of(like)[1].strides if like is not None else (0, 0, 1)
    is_by_position = hint(strides[2]) > hint(strides[1])
    return multiplied(ctx, weights, x, None, _by_position(shape) if is_by_position else None)


def _samples(is_causal: bool, *results: Value) -> list[Value]:
    """Eager skips blocks above the diagonal. Here any inf or NaN in them reaches the first row."""
    return [narrowed(x, x.rank - 2, 0, 1) for x in results] if is_causal else []


def _rounded(x: Value, like: Value) -> Value:
    return x.to(like.dtype).widened()


def _shapes(
    a: Assumptions, query: TensorType, key: TensorType, value: TensorType, attn_mask: MaybeTensor
) -> list[Shape]:
    (batch, heads, length, width), keys = query.shape, same_shape(a, key.shape, value.shape)
    same_shape(a, (batch, width), (keys[0], keys[3]))
    if not a.equal(heads, keys[1]):
        same(a, heads, hint(heads) // hint(keys[1]) * keys[1])
    if attn_mask is not None:
        broadcast(a, [(batch, heads, length, keys[2]), attn_mask.shape])
    return [query.shape, query.shape[:-1]]


@lowers(_NAME, shape=_shapes, has_fast_binding=True, may_raise=False, **_FACTS)
def attention(
    ctx: OpContext,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: float | None,
) -> IfFinite | None:
    if not _is_suitable(query, key, value, dropout):
        return None
    scores = _scores(ctx, query, key, is_causal, attn_mask, _factor(query, scale))
    # A row that is wholly masked gives zeros.
    top = reduce(ctx, "amax", scores, [_KEYS])
    top = where(top.equals(-math.inf), 0, top)
    weights = apply("exp", scores - top)
    total = reduce(ctx, "sum", weights, [_KEYS])
    total = where(total.equals(0), 1, total)
    if query.dtype in HALF_TYPES:  # eager rounds the weights before it divides them
        mixed = _mixed(ctx, _rounded(weights, query), value, key, like=query)
        result = mixed * (1 / total)
    else:
        result = mixed = _mixed(ctx, weights * (1 / total), value, key, like=query)
    # As in eager, an infinite score leaves the backward a weight of 0 for each other key.
    log_total = where(top.equals(math.inf), top, top + apply("log", total))
    results = reshaped(result, ctx.out.shape), reshaped(log_total, ctx.out.shape[:3])
    return IfFinite(results, _samples(is_causal, mixed))


def _backward_shapes(
    a: Assumptions,
    x: TensorType,
    query: TensorType,
    key: TensorType,
    value: TensorType,
    attn_mask: MaybeTensor,
) -> list[Shape]:
    same_shape(a, x.shape, _shapes(a, query, key, value, attn_mask)[0])
    return [query.shape, key.shape, value.shape]


@lowers(f"{_NAME}_backward", shape=_backward_shapes, **_FACTS)
def attention_backward(
    ctx: OpContext,
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    result: Value,
    log_total: Value,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: float | None,
) -> IfFinite | None:
    if not _is_suitable(query, key, value, dropout):
        return None
    factor = _factor(query, scale)
    scores = _scores(ctx, query, key, is_causal, attn_mask, factor)
    weights = apply("exp", scores - reshaped(log_total, (*scores.shape[:_KEYS], 1)))
    weight_grad = multiplied(ctx, _grouped(grad, key), transposed(_grouped(value, key)), None)
    # The weights above would be less exact, as their sum is off 1 by the rounding of a logarithm.
    average = reduce(ctx, "sum", _grouped(grad, key) * _grouped(result, key), [_KEYS])
    score_grad = _rounded(weights * (weight_grad - average), query) * factor
    query_grad = _mixed(ctx, score_grad, key, key)
    key_grads = _mixed(ctx, transposed(score_grad), query, key)
    value_grads = _mixed(ctx, transposed(_rounded(weights, query)), grad, key)
    value_grad = reduce(ctx, "sum", value_grads, [2])
    pairs = ((query_grad, query), (reduce(ctx, "sum", key_grads, [2]), key), (value_grad, value))
    results = [reshaped(gradient, x.shape) for gradient, x in pairs]
    return IfFinite(results, _samples(is_causal, query_grad, key_grads))
