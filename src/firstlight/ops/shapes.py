"""The helpers in which shape rules are written. Each adds what it needs to the Assumptions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.sizes import captured
from firstlight.ir.types import Shape, Size, TensorType
from firstlight.trees import leaves

MaybeTensor = TensorType | None


class NoRuleError(Exception):
    """No rule covers this op with these arguments."""


def elementwise(a: Assumptions, args: Sequence[Any]) -> Shape:
    return broadcast(a, [type.shape for type in leaves(args, TensorType)])


def unchanged(a: Assumptions, x: TensorType) -> Shape:
    return x.shape


def like_input(a: Assumptions, grad: TensorType, self: TensorType) -> Shape:
    """The rule of a backward op that is passed its forward's input."""
    return self.shape


def same(a: Assumptions, first: Size, *others: Size) -> Size:
    if not all(a.equal(first, other) for other in others):
        raise NoRuleError
    return first


def same_shape(a: Assumptions, first: Shape, *others: Shape) -> Shape:
    if any(len(other) != len(first) for other in others):
        raise NoRuleError
    return tuple([same(a, *sizes) for sizes in zip(first, *others, strict=True)])


def same_numel(a: Assumptions, count: Size, *vectors: MaybeTensor) -> Shape:
    return (same(a, count, *[x.numel for x in vectors if x is not None and x.numel != 0]),)


def at_least(a: Assumptions, first: Size, second: Size) -> None:
    if not a.at_least(first, second):
        raise NoRuleError


def broadcast(a: Assumptions, shapes: Iterable[Shape]) -> Shape:
    result: list[Size] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                result[dim] = size if result[dim] == 1 else _broadcast(a, result[dim], size)
    return tuple(result)


def _broadcast(a: Assumptions, first: Size, second: Size) -> Size:
    """A size-oblivious dimension that does broadcast is specialized."""
    for size, other in ((first, second), (second, first)):
        if captured(size) == 1 != captured(other):
            a.specialize(size)
            return other
    return same(a, first, second)


def wrapped(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def with_size(shape: Sequence[Size], dim: int, *sizes: Size) -> Shape:
    """Replace one dimension by any number of others."""
    dim = wrapped(dim, len(shape))
    return (*shape[:dim], *sizes, *shape[dim + 1 :])
