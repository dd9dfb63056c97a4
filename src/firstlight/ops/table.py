"""Finds the lowering of an ATen op.

A lowering takes the type of the op's first result, then the op's arguments as Python passes them,
with a Value for each tensor. It returns a Value or an Assembly for each result, in any dtype and
any shape that broadcasts to the recorded one, or None to leave this call to ATen. It also serves
the in-place and ``out=`` forms of its op. One that multiplies by padding returns ``IfFinite``.

Sizes and numbers may be Syms. A lowering that cannot do without the value of one leaves the call to
ATen, by comparing it in vain or by using it as a Python number.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from firstlight.ir.expressions import KERNEL_TYPES, Concatenation, Value
from firstlight.ir.graph import Node, map_nodes
from firstlight.ir.op import COPY, PICK, UPDATE, VIEW, AtenOp
from firstlight.ir.sizes import UndecidedError
from firstlight.ir.types import CPU, Size, TensorType

_Function = TypeVar("_Function", bound=Callable[..., Any])


class IfFinite(NamedTuple):
    """Results that are eager's unless zeros that eager may skip were multiplied by inf or NaN.

    That would show in the samples. A run in which any is not finite leaves the op to ATen.
    """

    results: Sequence[Value | None]
    samples: Sequence[Value]


class _Lowering(NamedTuple):
    function: Callable[..., Any]
    is_heavy: bool
    takes_empty: bool
    room: Callable[[Node], Sequence[Size]] | None


_lowerings: dict[str, _Lowering] = {}


def lowers(
    *names: str,
    is_heavy: bool = False,
    takes_empty: bool = False,
    room: Callable[[Node], Sequence[Size]] | None = None,
) -> Callable[[_Function], _Function]:
    """Enter a lowering for every overload of each ``name``, or for one, as ``name.overload``.

    A heavy op is made of matrix products, and so is never part of another kernel. A lowering that
    takes empty tensors must not read them. One with ``room`` serves only while all of those
    sizes are at least 0.
    """

    def enter(function: _Function) -> _Function:
        for name in names:
            assert name not in _lowerings, f"{name} is lowered twice"
            _lowerings[name] = _Lowering(function, is_heavy, takes_empty, room)
        return function

    return enter


class _Entry(NamedTuple):
    lowering: _Lowering
    positional: int
    keywords: dict[str, int]  # the position of each in a node's arguments


@functools.cache
def _entry_for_op(op: AtenOp) -> _Entry | None:
    namespace, name, overload = op.name.split(".")
    name = name.removesuffix("_")
    lowering = _lowerings.get(f"{name}.{overload}") or _lowerings.get(name)
    if lowering is None or namespace != "aten":
        return None
    positional, keywords = op.unbind(range(len(op.parameters)))
    keywords = {key: position for key, position in keywords.items() if position not in op.writes}
    try:
        inspect.signature(lowering.function).bind(None, *positional, **keywords)
    except TypeError:
        return None  # an overload that this lowering was not written for
    return _Entry(lowering, len(positional), keywords)


def has_lowering(op: AtenOp) -> bool:
    return _entry_for_op(op) is not None


def _entry(node: Node) -> _Entry | None:
    entry = _entry_for_op(node.op) if isinstance(node.op, AtenOp) else None
    return entry if entry and _has_kernel_types(node, entry.lowering.takes_empty) else None


def result_types(node: Node) -> tuple[Any, ...]:
    return node.type if isinstance(node.type, tuple) else (node.type,)


def _is_supported(type: Any) -> bool:
    return isinstance(type, TensorType) and type.dtype in KERNEL_TYPES and type.device == CPU


def fits_kernels(type: Any) -> bool:
    """Whether generated code can read and write a value of this type."""
    return _is_supported(type) and type.numel != 0


def is_fusible(node: Node) -> bool:
    """Whether the node has a lowering to loops, and so is cheap to compute inside a kernel.

    A lowering may still decline unusual arguments.
    """
    if node.op is PICK:
        return is_fusible(node.args[0])
    if node.op in (VIEW, COPY, UPDATE):
        return _has_kernel_types(node, takes_empty=False)
    entry = _entry(node)
    return entry is not None and not entry.lowering.is_heavy


def is_heavy(node: Node) -> bool:
    """Whether the node has a lowering to matrix products."""
    entry = _entry_for_op(node.op) if isinstance(node.op, AtenOp) else None
    return entry is not None and entry.lowering.is_heavy and _has_kernel_types(node, False)


def room_of(node: Node) -> Sequence[Size]:
    """For a heavy op, the sizes that are negative where it is too large for its lowering."""
    entry = _entry(node)
    return entry.lowering.room(node) if entry and entry.lowering.room else ()


def _has_kernel_types(node: Node, takes_empty: bool) -> bool:
    types = [type for type in result_types(node) if type is not None]
    if not types or not fits_kernels(types[0]) or not all(map(_is_supported, types)):
        return False
    fits = _is_supported if takes_empty else fits_kernels
    return all(fits(operand.type) for operand in node.inputs)


def lower_op(
    node: Node, value_of: Callable[[Node], Value]
) -> Sequence[Value | Concatenation | None] | IfFinite | None:
    """The results of an ATen node, or None if it stays a library call."""
    entry = _entry(node)
    if entry is None:
        return None
    args = map_nodes(node.args, value_of)
    if any(type(arg) is complex for arg in args):
        return None
    out = next(type for type in result_types(node) if type is not None)
    keywords = {name: args[position] for name, position in entry.keywords.items()}
    try:
        results = entry.lowering.function(out, *args[: entry.positional], **keywords)
    except (UndecidedError, TypeError):
        if not any(x.is_symbolic for x in (node, *node.inputs)):
            raise
        return None
    return [results] if isinstance(results, (Value, Concatenation)) else results


def size_limits(node: Node, capabilities: Any) -> Sequence[Size]:  # TEMPORARY
    return room_of(node)
