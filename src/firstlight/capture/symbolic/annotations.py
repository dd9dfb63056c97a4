"""The symbolic types and arguments of recorded nodes, kept aside until the call ends."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from firstlight.ir.assumptions import Assumptions, Condition
from firstlight.ir.graph import Node
from firstlight.ir.op import ASSUME, PICK
from firstlight.ir.sizes import Sym, Symbol, captured, may_be_small
from firstlight.ir.types import Shape, Size, TensorType, map_sizes


class MismatchError(Exception):
    """The retrace differs from the real call."""


class Annotations:
    def __init__(self) -> None:
        self.assumptions = Assumptions()
        self.arguments: dict[Node, tuple[Any, ...]] = {}  # for a view, those of its ATen call
        self.unbacked: dict[tuple[Node, int], Sym] = {}  # by result and dimension
        self.had_gaps: set[Node] = set()  # copies of tensors that are not contiguous
        self._types: dict[Node, TensorType] = {}
        self._resolved: dict[TensorType, TensorType] = {}
        self._solved = 0

    def resolved(self, type: TensorType) -> TensorType:
        if not type.is_symbolic:
            return type
        if self._solved != self.assumptions.solved:
            self._resolved, self._solved = {}, self.assumptions.solved
        if type not in self._resolved:
            self._resolved[type] = type.converted(self.assumptions.resolved)
        return self._resolved[type]

    def type_of(self, node: Node) -> TensorType:
        type = self.resolved(self._types.get(node) or node.tensor)
        if type.numel == 0 and _numbers(node.tensor) != tuple(map(captured, _numbers(type))):
            return laid_out_like(node.tensor, type.shape)  # A size was specialized to 0.
        return type

    def assign(self, node: Node, type: TensorType) -> None:
        """If the node has another type already, the two are assumed to be equal."""
        known = self._types.get(node)
        if known is type:
            return
        if not _is_instance(node.tensor, type):
            raise MismatchError(f"{node.tensor} is not {type}")
        if known is None:
            self._types[node] = type
        elif self.resolved(known) is not self.resolved(type):
            for sizes in zip(_numbers(known), _numbers(type), strict=True):
                # An empty tensor passes `_is_instance` with any strides.
                if not self.assumptions.equal(*sizes) and self.type_of(node).numel != 0:
                    raise MismatchError(f"{known} is not {type}")

    def unbacked_symbol(self, node: Node, dim: int, least: int) -> Size:
        size = node.tensor.shape[dim]
        if size >= least and (node, dim) not in self.unbacked:
            name = f"the size that {node.location} gives"
            self.unbacked[node, dim] = self.assumptions.dimension(size, least, name, True)
        return self.assumptions.resolved(self.unbacked[node, dim]) if size >= least else size

    def specialize(self, value: Any) -> None:
        map_sizes(value, self.assumptions.specialize)

    def apply(self) -> None:
        """Change the nodes' types in place, which is safe as no pass has seen them yet."""
        for node in self._types:
            node.type = self.type_of(node)
            if node.op is PICK:
                source, index = node.args
                source.type = (*source.type[:index], node.type, *source.type[index + 1 :])

    def with_checks(self, nodes: Iterable[Node], conditions: Sequence[Condition]) -> list[Node]:
        """Check each condition right after the node that defines its last unbacked symbol."""
        due: dict[Symbol, list[Condition]] = {}
        for condition in conditions:
            last = max(condition.size.symbols, key=lambda x: (x.is_unbacked, x.number))
            due.setdefault(last, []).append(condition)
        checks: dict[Node, list[Condition]] = {}
        for (node, _), size in self.unbacked.items():
            checks.setdefault(node, []).extend(due.get(next(iter(size.symbols)), ()))
        checked = []
        for node in nodes:
            checked.append(node)
            if checks.get(node):
                checked.append(Node(ASSUME, (node, *checks[node]), None, node.location))
        return checked


def _numbers(type: TensorType) -> Shape:
    return *type.shape, *type.strides, type.offset


def _is_instance(real: TensorType, type: TensorType) -> bool:
    if real.numel == 0:  # It has no element to show whether the strides are right.
        return real.dtype is type.dtype and real.shape == tuple(map(captured, type.shape))
    if not type.is_symbolic:
        return real is type
    # `expand` keeps the stride of a dimension that it does not lengthen.
    dims = zip(type.shape, type.strides, real.strides, strict=False)
    strides = [x if s == 0 and may_be_small(n) and captured(n) == 1 else s for n, s, x in dims]
    numbers = tuple(map(captured, (*type.shape, *strides, type.offset)))
    return real.dtype is type.dtype and _numbers(real) == numbers


def laid_out_like(real: TensorType, shape: Shape, others: Iterable[Size] = ()) -> TensorType:
    """Give a symbolic shape the dimension order of a real dense tensor.

    A stride that no element uses is arbitrary, but usually among the operands' strides, ``others``.
    """
    if tuple(map(captured, shape)) != real.shape:
        raise MismatchError(f"{real} has not the shape {shape}")
    if Sym not in map(type, shape):
        return real
    if any(map(may_be_small, shape)):  # The order of a short dimension cannot be seen.
        return TensorType(real.dtype, shape, None, real.offset, real.device)
    strides = dense_strides(real, shape)
    for dim in (dim for dim, stride in enumerate(strides) if stride is None):
        if shape[dim] != 1 and real.numel:
            raise MismatchError(f"{real} is not dense")
        strides[dim] = next(
            (n for n in others if captured(n) == real.strides[dim]), real.strides[dim]
        )
    return TensorType(real.dtype, shape, strides, real.offset, real.device)


def dense_strides(real: TensorType, shape: Shape) -> list[Size]:
    """Write each stride as the product of the inner sizes, or as None if it is not one."""
    products: dict[int, Size] = {1: 1}
    for dim in sorted(range(len(shape)), key=real.strides.__getitem__):
        if real.strides[dim] in products and real.shape[dim] > 1:
            product = products[real.strides[dim]] * shape[dim]
            products.setdefault(captured(product), product)
    return [products.get(stride) for stride in real.strides]
