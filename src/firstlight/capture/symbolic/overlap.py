"""Extends the recorder's overlap checks on writes from the real sizes to all sizes."""

from __future__ import annotations

from firstlight.capture.symbolic.annotations import Annotations, MismatchError
from firstlight.ir.assumptions import Assumptions
from firstlight.ir.graph import Node
from firstlight.ir.sizes import hint
from firstlight.ir.types import TensorType


def assume_safe_write(annotations: Annotations, node: Node) -> None:
    """Assume that no element is written twice, or both written and read through another view."""
    assumptions = annotations.assumptions
    for target in node.written:
        type = annotations.type_of(target)
        assume_no_overlap(assumptions, type)
        assume_no_overlap(assumptions, annotations.type_of(target.owner))
        for other in node.inputs:
            if other.owner is not target.owner:
                continue
            if not (type.is_symbolic or annotations.type_of(other).is_symbolic):
                continue
            if other.type is target.type:
                annotations.assign(other, type)
            elif not _lie_apart(assumptions, type, annotations.type_of(other)):
                raise MismatchError(f"{node.op} reads among the elements that it writes")


def assume_no_overlap(assumptions: Assumptions, type: TensorType) -> None:
    reach = 0
    dims = zip(type.strides, type.shape, strict=True)
    for stride, size in sorted(dims, key=lambda dim: hint(dim[0])):
        if size != 1 and type.is_symbolic and type.numel != 0:
            assumptions.at_least(stride, reach + 1)
            reach += (size - 1) * stride


def _lie_apart(assumptions: Assumptions, first: TensorType, second: TensorType) -> bool:
    if 0 in (first.numel, second.numel):
        return True
    low, high = sorted((first, second), key=lambda type: hint(type.offset))
    if hint(low.offset + low.span) <= hint(high.offset):
        return assumptions.at_least(high.offset, low.offset + low.span)
    # The views may be different columns of the same rows.
    outer = [
        max(zip(t.strides, t.shape, strict=True), key=_reach, default=None) for t in (low, high)
    ]
    if outer[0] is None or outer[0] != outer[1] or outer[0][1] == 1:
        return False
    low, high = (_one_row(type, outer[0]) for type in (low, high))
    fits = assumptions.at_least(low.offset + outer[0][0], high.offset + high.span)
    return fits and _lie_apart(assumptions, low, high)


def _reach(dim: tuple[int, int]) -> int:
    return 0 if dim[1] == 1 else hint(dim[0])


def _one_row(type: TensorType, outer: tuple[int, int]) -> TensorType:
    shape = [1 if dim == outer else dim[1] for dim in zip(type.strides, type.shape, strict=True)]
    return TensorType(type.dtype, shape, type.strides, type.offset)
