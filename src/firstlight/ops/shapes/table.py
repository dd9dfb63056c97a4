"""Finds the shape rule of an ATen op.

A rule takes the assumptions, the op's first argument, and then any others by their names in the
schema, with a TensorType for each tensor. It returns a shape or a TensorType, or a list with one
for each result. It serves the in-place and ``out=`` forms too.

The recorded call has succeeded, so a rule checks nothing. It *assumes* all that the op requires of
sizes, since a generated kernel will not check that either.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.graph import leaves
from firstlight.ir.op import AtenOp
from firstlight.ir.types import Shape, Size, TensorType

_Function = TypeVar("_Function", bound=Callable[..., Any])
_rules: dict[str, Callable[..., Any]] = {}


class NoRuleError(Exception):
    """No rule covers this op with these arguments."""


def shapes(names: str) -> Callable[[_Function], _Function]:
    """Enter a rule for every overload of each name, or for one, as ``name.overload``."""

    def enter(rule: _Function) -> _Function:
        for name in names.split():
            assert name not in _rules, f"{name} has two shape rules"
            _rules[name] = rule
        return rule

    return enter


def results_of(a: Assumptions, op: AtenOp, args: Sequence[Any]) -> list[Any]:
    results = _rule_for(op)(a, args)
    return results if type(results) is list else [results]


@functools.cache
def _rule_for(op: AtenOp) -> Callable[[Assumptions, Sequence[Any]], Any]:
    namespace, name, overload = op.name.split(".")
    name = name if name.startswith("__") else name.removesuffix("_")
    rule = _rules.get(f"{name}.{overload}") or _rules.get(name) if namespace == "aten" else None
    if rule is None:
        return elementwise if _is_pointwise(op, name) else _no_rule
    if rule is elementwise:
        return rule
    wanted = list(inspect.signature(rule).parameters.values())[2:]
    places = {p.name: op.parameters.index(p.name) for p in wanted if p.name in op.parameters}
    if any(p.default is p.empty and p.name not in places for p in wanted):
        return _no_rule
    return lambda a, args: rule(a, args[0], **{key: args[i] for key, i in places.items()})


def _is_pointwise(op: AtenOp, name: str) -> bool:
    """Some forms that write lack the tag of their op."""
    packet = getattr(torch.ops.aten, name, None) if op.name.startswith("aten.") else None
    forms = packet.overloads() if packet is not None and op.writes else ()
    tags = {tag for form in forms for tag in getattr(packet, form).tags}
    is_untagged = torch.Tag.pointwise in tags and torch.Tag.reduction not in tags
    return is_untagged or torch.Tag.pointwise in op.tags


def _no_rule(a: Assumptions, args: Sequence[Any]) -> Any:
    raise NoRuleError


def elementwise(a: Assumptions, args: Sequence[Any]) -> Shape:
    return broadcast(a, [type.shape for type in leaves(args, TensorType)])


def same(a: Assumptions, first: Size, *others: Size) -> Size:
    if not all(a.equal(first, other) for other in others):
        raise NoRuleError
    return first


def same_shape(a: Assumptions, first: Shape, *others: Shape) -> Shape:
    if any(len(other) != len(first) for other in others):
        raise NoRuleError
    return tuple([same(a, *sizes) for sizes in zip(first, *others, strict=True)])


def at_least(a: Assumptions, first: Size, second: Size) -> None:
    if not a.at_least(first, second):
        raise NoRuleError


def broadcast(a: Assumptions, shapes: Iterable[Shape]) -> Shape:
    result: list[Size] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                result[dim] = size if result[dim] == 1 else same(a, result[dim], size)
    return tuple(result)


def wrapped(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def with_size(shape: Sequence[Size], dim: int, *sizes: Size) -> Shape:
    """With one dimension replaced by any number of others."""
    dim = wrapped(dim, len(shape))
    return (*shape[:dim], *sizes, *shape[dim + 1 :])
