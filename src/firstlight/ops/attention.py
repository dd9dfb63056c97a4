"""Scaled dot-product attention, as products around a softmax, while the scores fit in cache."""

from __future__ import annotations

import math

import torch

from firstlight.ir.expressions import HALF_TYPES, Value, apply, constant, memory_of, where
from firstlight.ir.graph import Node
from firstlight.ir.sizes import Sym, hint
from firstlight.ir.types import Shape, Size, TensorType
from firstlight.ops.arithmetic import rsqrt
from firstlight.ops.layout import above_diagonal
from firstlight.ops.matmul import multiplied
from firstlight.ops.promotion import arithmetic_type
from firstlight.ops.split_reductions import reduce
from firstlight.ops.table import IfFinite, lowers
from firstlight.ops.views import narrowed, reshaped, split, transposed

_MAX_SCORES = 1 << 22  # with more, ATen's blocked kernel moves less memory
_KEYS = 4  # the dimension of the scores along which the keys run


def _is_suitable(query: Value, key: Value, value: Value, dropout: float) -> bool:
    is_regular = query.shape[0] == key.shape[0] and key.shape[:3] == value.shape[:3]
    return is_regular and not dropout


def _room(node: Node) -> list[Size]:
    query, key = node.inputs[1:3] if "backward" in node.op.name else node.inputs[:2]
    return [_MAX_SCORES - math.prod(query.tensor.shape[:3]) * key.tensor.shape[2]]


def _grouped(x: Value, key: Value) -> Value:
    """With the heads as two dimensions: one for each head of the keys, and those that share it."""
    return split(x, 1, min(key.shape[1], x.shape[1])).widened()


def _factor(query: Value, scale: float | None) -> Value:
    size, dtype = query.shape[-1], arithmetic_type(query.dtype)
    if scale is None and isinstance(size, Sym):
        return rsqrt(constant(size, torch.float64)).to(dtype)
    return constant(size**-0.5 if scale is None else scale, dtype)


def _scores(query: Value, key: Value, is_causal: bool, mask: Value | None, scale: Value) -> Value:
    scores = multiplied(_grouped(query, key), transposed(_grouped(key, key))) * scale
    if is_causal:
        scores = where(above_diagonal(scores.shape) > 0, -math.inf, scores)
    if mask is None:
        return scores
    mask = reshaped(mask, (*[1] * (4 - mask.rank), *mask.shape))
    return scores + _grouped(mask, key).to(scores.dtype)


def _by_position(shape: Shape) -> Shape:
    """Strides that keep the heads of each position together, as ATen's results do."""
    _, groups, heads, length, size = shape
    position = groups * heads * size
    return length * position, heads * size, size, position, 1


def _mixed(weights: Value, x: Value, key: Value, like: Value | None = None) -> Value:
    """``weights @ x`` for each head, laid out by position unless ``like`` is not."""
    x = _grouped(x, key)
    shape = (*weights.shape[:-1], x.shape[-1])
    strides = memory_of(like)[1].strides if like is not None else (0, 0, 1)
    return multiplied(
        weights, x, strides=_by_position(shape) if hint(strides[2]) > hint(strides[1]) else None
    )


def _samples(is_causal: bool, *products: Value) -> list[Value]:
    """Eager skips whole blocks above the diagonal. All of an operand goes into our first row."""
    return [narrowed(x, x.rank - 2, 0, 1) for x in products] if is_causal else []


def _rounded(x: Value, like: Value) -> Value:
    return x.to(like.dtype).widened()


@lowers("_scaled_dot_product_flash_attention_for_cpu", is_heavy=True, room=_room)
def attention(
    out: TensorType,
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
    scores = _scores(query, key, is_causal, attn_mask, _factor(query, scale))
    # A row that is masked altogether gives zeros.
    top = reduce("amax", scores, [_KEYS])
    top = where(top.equals(-math.inf), 0, top)
    weights = apply("exp", scores - top)
    total = reduce("sum", weights, [_KEYS])
    total = where(total.equals(0), 1, total)
    if query.dtype in HALF_TYPES:  # eager rounds the weights before it divides them
        mixed = _mixed(_rounded(weights, query), value, key, like=query)
        result = mixed * (1 / total)
    else:
        result = mixed = _mixed(weights * (1 / total), value, key, like=query)
    # As in eager, an infinite score leaves the backward a weight of 0 for each other key.
    log_total = where(top.equals(math.inf), top, top + apply("log", total))
    results = reshaped(result, out.shape), reshaped(log_total, out.shape[:3])
    return IfFinite(results, _samples(is_causal, mixed))


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward", is_heavy=True, room=_room)
def attention_backward(
    out: TensorType,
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
    scores = _scores(query, key, is_causal, attn_mask, factor)
    weights = apply("exp", scores - reshaped(log_total, (*scores.shape[:_KEYS], 1)))
    weight_grad = multiplied(_grouped(grad, key), transposed(_grouped(value, key)))
    # Not from the weights above: their sum is off 1 by the rounding of a logarithm.
    average = reduce("sum", _grouped(grad, key) * _grouped(result, key), [_KEYS])
    score_grad = _rounded(weights * (weight_grad - average), query) * factor
    query_grad = _mixed(score_grad, key, key)
    key_grads = _mixed(transposed(score_grad), query, key)
    value_grad = reduce("sum", _mixed(transposed(_rounded(weights, query)), grad, key), [2])
    pairs = ((query_grad, query), (reduce("sum", key_grads, [2]), key), (value_grad, value))
    results = [reshaped(gradient, x.shape) for gradient, x in pairs]
    return IfFinite(results, _samples(is_causal, query_grad, key_grads))
