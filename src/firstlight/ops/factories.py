"""Tensors made from nothing."""

from __future__ import annotations

from typing import Any

import torch

from firstlight.ir.expressions import (
    Concatenation,
    Number,
    Operand,
    Value,
    constant,
    converted,
    positions,
)
from firstlight.ir.sizes import Sym
from firstlight.ir.types import Shape, TensorType
from firstlight.ops.table import lowers


@lowers("empty_strided")
def empty(out: TensorType, shape: Shape, strides: Shape, **options: Any) -> Concatenation:
    return Concatenation([])


@lowers("full")
def full(out: TensorType, shape: Shape, fill: Number, **options: Any) -> Value:
    return constant(fill, out.dtype)


@lowers("fill")
def fill(out: TensorType, x: Value, value: Operand) -> Value:
    return converted(value, out.dtype)


@lowers("zero")
def zero(out: TensorType, x: Value) -> Value:
    return constant(0, out.dtype)


@lowers("arange")
def arange(out: TensorType, *bounds: Number, **options: Any) -> Value | None:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not {type(start), type(step)} <= {int, Sym} or out.dtype is not torch.int64:
        return None  # how eager rounds these depends on its vectors and threads
    return positions(out.shape, 0) * step + start
