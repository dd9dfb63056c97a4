"""The op table: one record for each op, and the questions that the compiler asks of it.

A *lowering* takes an OpContext and the op's arguments, with a Value for each tensor. It returns a
Value or a Concatenation for each result, in any dtype and any shape that broadcasts to the recorded
one. It leaves a call to ATen by returning None, or by raising UndecidedError, as a comparison of
symbolic sizes does. It serves only the overloads whose arguments fit its signature.

A *shape rule* takes the Assumptions, the op's first argument, and any others by their names in the
schema, with a TensorType for each tensor. It returns a shape or a TensorType, or a list with one
for each result. It must assume all that the op requires of sizes, as kernels do not check them.
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.capabilities import Capabilities
from firstlight.ir.expressions import Concatenation, RuntimeNumber, Value
from firstlight.ir.graph import Node
from firstlight.ir.op import (
    ASSUME,
    CHECK,
    COPY,
    DERIVE,
    PICK,
    REQUIRE,
    UPDATE,
    VIEW,
    WRITE,
    AtenOp,
    Op,
)
from firstlight.ir.sizes import UndecidedError, exact_quotient, may_be_small, proves
from firstlight.ir.types import Size, TensorType
from firstlight.ops.shapes import NoRuleError, elementwise
from firstlight.trees import map_leaves

_Function = TypeVar("_Function", bound=Callable[..., Any])

Kind = enum.Enum("Kind", "ELEMENTWISE MATMUL CONVOLUTION ATTENTION OTHER")
GEMM_KINDS = (Kind.MATMUL, Kind.CONVOLUTION, Kind.ATTENTION)  # never fused into another kernel


class OpRecord(NamedTuple):
    """What is known about one overload. Torch's tags give the facts that no family states."""

    lowering: Callable[..., Any] | None = None
    takes_empty: bool = False  # the lowering accepts empty operands, which it must not read
    limits: Callable[[Node, Capabilities], Sequence[Size]] | None = None  # see ``size_limits``
    shape: Callable[..., Any] | None = None  # without a rule, the op specializes its sizes
    canonical: Callable[[Node], Node] | None = None  # gives a simpler node of equal value

    kind: Kind = Kind.OTHER
    is_view: bool = False
    stores_operands: Callable[[Node], bool] | None = None  # whether no operand is fused into it
    has_fast_binding: bool = False  # ``torch.<name>`` reaches this overload in half the time

    may_raise: bool | Callable[[Node], bool] = True  # on some data, so it runs even if unused
    is_ordered: bool = False  # it runs exactly once, in program order, as random ops must
    is_recordable: bool = True  # False if it reads or changes more than its schema says
    writes_partly: bool = False  # in place, it may leave some elements of its target alone
    undo: Callable[..., Callable[[], Any]] | None = None  # saves what a call would overwrite


class OpContext(NamedTuple):
    out: TensorType  # the type of the op's first result
    caps: Capabilities


class IfFinite(NamedTuple):
    """Results that equal eager's only if all the samples are finite; otherwise ATen runs the op.

    A lowering returns this if it multiplies by zeros that eager skips, which spreads inf and NaN.
    """

    results: Sequence[Value | None]
    samples: Sequence[Value]


_facts: dict[str, dict[str, Any]] = {}


def define(names: str, **facts: Any) -> None:
    """Set fields of the record for each name. ``add`` covers the in-place and ``out=`` forms too.

    The narrower names ``add.Tensor`` and then ``add_`` add to that, or override it.
    """
    for name in names.split():
        assert name not in _facts, f"{name} is defined twice"
        _facts[name] = facts
    record_of.cache_clear()


def _defining(field: str, names: str, **facts: Any) -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        define(names, **facts, **{field: function})
        return function

    return decorate


# These decorators call ``define`` with the decorated function as the lowering or the shape rule.
lowers = functools.partial(_defining, "lowering")
shapes = functools.partial(_defining, "shape")


@functools.cache
def record_of(op: Op) -> OpRecord:
    if not isinstance(op, AtenOp):
        return OpRecord(may_raise=op in (ASSUME, CHECK, DERIVE, REQUIRE), is_ordered=op is WRITE)
    is_pointwise, name = torch.Tag.pointwise in op.tags, op.base_name
    stem = name if name.startswith("__") else name.removesuffix("_")
    facts: dict[str, Any] = {
        "kind": Kind.ELEMENTWISE if is_pointwise else Kind.OTHER,
        "is_view": op.overload.is_view or op.changes_layout,
        "may_raise": op.is_custom or not (is_pointwise or torch.Tag.reduction in op.tags),
        "is_ordered": op.is_random or op.is_custom,
        "writes_partly": op.is_custom,
    }
    for key in dict.fromkeys((stem, f"{stem}.{op.name.rpartition('.')[2]}", name)):
        facts |= _facts.get(key, {})
    if op.numbers and facts["kind"] in GEMM_KINDS:  # Their kernels are chosen by constants.
        facts = {key: facts[key] for key in ("may_raise", "is_ordered")}
    if "lowering" in facts and not _accepts(facts["lowering"], op):
        del facts["lowering"]
    if "shape" not in facts and (is_pointwise or _has_pointwise_form(op, stem)):
        facts["shape"] = elementwise
    if facts.get("shape") not in (None, elementwise) and _positions(facts["shape"], op) is None:
        del facts["shape"]
    return OpRecord(**facts)


def _has_pointwise_form(op: AtenOp, stem: str) -> bool:
    """Some in-place and ``out=`` overloads lack the tag that their other forms have."""
    packet = getattr(torch.ops.aten, stem, None) if op.writes and not op.is_custom else None
    tags = {tag for x in packet.overloads() for tag in getattr(packet, x).tags} if packet else ()
    return torch.Tag.pointwise in tags and torch.Tag.reduction not in tags


def has_effect(node: Node) -> bool:
    """Whether the node must run even if nothing reads its result."""
    record = record_of(node.op)
    if node.op.numbers and (record.lowering is None or _converts_to_integer(node)):
        return True  # Its kernel may reject the next number.
    may_raise = record.may_raise
    return record.is_ordered or (may_raise(node) if callable(may_raise) else may_raise)


@functools.cache
def _positions(rule: Callable[..., Any], op: AtenOp) -> dict[str, int] | None:
    """Find a shape rule's named parameters in the schema. None means that one is missing."""
    wanted = list(inspect.signature(rule).parameters.values())[2:]
    found = {p.name: op.parameters.index(p.name) for p in wanted if p.name in op.parameters}
    return found if all(p.name in found or p.default is not p.empty for p in wanted) else None


def result_shapes(a: Assumptions, op: AtenOp, args: Sequence[Any]) -> list[Any]:
    rule = record_of(op).shape
    if rule is None:
        raise NoRuleError
    if rule is elementwise:
        return [elementwise(a, args)]
    results = rule(a, args[0], **{key: args[i] for key, i in (_positions(rule, op) or {}).items()})
    return results if type(results) is list else [results]


def _arguments(op: AtenOp, args: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Split the arguments as a lowering takes them, which is without any ``out=``."""
    positional, keywords = op.unbind(args)
    for position in op.writes:
        keywords.pop(op.parameters[position], None)
    return positional, keywords


def _accepts(lowering: Callable[..., Any], op: AtenOp) -> bool:
    positional, keywords = _arguments(op, op.parameters)
    try:
        inspect.signature(lowering).bind(None, *positional, **keywords)
    except TypeError:
        return False
    return True


def _has_kernel_types(node: Node, caps: Capabilities, takes_empty: bool = False) -> bool:
    types = [type for type in node.result_types if type is not None]
    if not types or not caps.can_access(types[0]) or not all(map(caps.supports, types)):
        return False
    fits = caps.supports if takes_empty else caps.can_access
    return all(fits(operand.type) for operand in node.inputs)


def _vanishes_with_operands(node: Node) -> bool:
    """Kernels skip an empty axis, which is right only if all the results are then empty too."""
    sizes = [
        n for x in node.inputs for n in x.tensor.shape if may_be_small(n) and not proves(n - 1)
    ]
    counts = [type.numel for type in node.result_types if type is not None]
    return all(exact_quotient(count, n) is not None for n in sizes for count in counts)


def _is_lowered(node: Node, caps: Capabilities) -> bool:
    record = record_of(node.op)
    if record.lowering is None or not _has_kernel_types(node, caps, record.takes_empty):
        return False
    return not _converts_to_integer(node) and _vanishes_with_operands(node)


def _converts_to_integer(node: Node) -> bool:
    """Whether a run-time number must fit an integer dtype, which only ATen checks."""
    dtypes = [type.dtype for type in node.result_types if type] if node.op.numbers else ()
    return not all(dtype.is_floating_point or dtype is torch.bool for dtype in dtypes)


def is_fusible(node: Node, caps: Capabilities) -> bool:
    """Whether the node has a lowering to fused loops, which may still decline its arguments."""
    if node.op is PICK:
        return is_fusible(node.args[0], caps)
    if node.op in (VIEW, COPY, UPDATE):
        return _has_kernel_types(node, caps)
    return record_of(node.op).kind not in GEMM_KINDS and _is_lowered(node, caps)


def is_gemm(node: Node, caps: Capabilities) -> bool:
    return record_of(node.op).kind in GEMM_KINDS and _is_lowered(node, caps)


def size_limits(node: Node, caps: Capabilities) -> Sequence[Size]:
    """Return sizes that are all at least 0 while a GEMM op is small enough for its lowering."""
    limits = record_of(node.op).limits
    return limits(node, caps) if limits else ()


def lower_op(
    node: Node, caps: Capabilities, value_of: Callable[[Node], Value]
) -> Sequence[Value | Concatenation | None] | IfFinite | None:
    """Return the results of an ATen node as lazy values, or None if ATen must compute them."""
    op, lowering = node.op, record_of(node.op).lowering
    if lowering is None or not _is_lowered(node, caps) or complex in map(type, node.args):
        return None
    assert isinstance(op, AtenOp)
    args = list(map_leaves(node.args, Node, value_of))
    for position, _ in op.numbers:
        args[position] = RuntimeNumber(args[position])
    positional, keywords = _arguments(op, args)
    out = next(filter(None, node.result_types))
    try:
        results = lowering(OpContext(out, caps), *positional, **keywords)
    except UndecidedError:
        return None
    return [results] if isinstance(results, (Value, Concatenation)) else results
