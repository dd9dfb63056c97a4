"""A group of values that one kernel computes, and its translation to the loop IR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from firstlight.ir.expressions import Buffer, Value, Window
from firstlight.ir.loops import Affine, Kernel, Statement
from firstlight.ir.sizes import terms_of
from firstlight.ir.types import Shape, Size
from firstlight.schedule.domain import Domain, Site, magnitude
from firstlight.schedule.steps import LoopNest, Pointer

Element: TypeAlias = tuple[Value, Site]


class Recipe(NamedTuple):
    """How a group computes one element. The op ``copy`` just forwards its operand."""

    element: Element
    op: str
    operands: Sequence[Element] = ()
    address: Site | None = None
    buffer: Buffer | None = None


class Group(Domain):
    """Fusion fills a group from its last value to its first."""

    def __init__(self, window: Window, rank: int) -> None:
        super().__init__(window.shape)
        self.rank = rank  # how many steps run after it
        self.shape = window.shape
        self.dim_order = dim_order(window)
        self.recipes: list[Recipe] = []
        self.stores: list[Recipe] = []
        self.in_place = False
        self.reductions = 0
        by_dim = [self.root.index[dim] for dim in self.dim_order]
        self.fastest_axis = by_dim[0][1][0][0] if by_dim else None

    def loop_nest(self) -> LoopNest:
        recipes = [*reversed(self.recipes), *reversed(self.stores)]
        # The root store decides the order of the loops, then the other accesses.
        accesses = [r.address for r in (*self.stores, *recipes) if r.address is not None]
        extents, parallel, indices = self._loops(list(dict.fromkeys(accesses)))
        body = _Body(recipes, indices)
        kernel = Kernel(extents, parallel, tuple(body.statements), self.in_place)
        return LoopNest(kernel, body.pointers, [r.buffer for r in self.stores if r.buffer])

    def _loops(self, addresses: list[Site]) -> tuple[Shape, int, dict[Site, Affine]]:
        """Order the axes as memory is laid out, and merge those that are contiguous together."""
        steps = [dict(address.index[0][1]) for address in addresses]
        columns = {axis: [step.get(axis, 0) for step in steps] for axis in self.order}
        outer = self._merged([a for a in self.order if a not in self.inner], columns)
        inner = self._merged([a for a in self.order if a in self.inner], columns)
        outer = outer or [(1, [0] * len(addresses))]
        loops = [*outer, *inner]
        indices = {
            address: Affine(address.index[0][0], tuple(column[i] for _, column in loops))
            for i, address in enumerate(addresses)
        }
        return tuple(extent for extent, _ in loops), len(outer), indices

    def _merged(
        self, axes: list[int], columns: dict[int, list[int]]
    ) -> list[tuple[int, list[int]]]:
        rows = zip(*(columns[axis] for axis in axes), strict=True)
        leader = next((row for row in rows if 0 not in row), None)
        if leader is not None:
            strides = dict(zip(axes, leader, strict=True))
            axes = sorted(axes, key=lambda axis: -magnitude(strides[axis]))
        loops: list[tuple[int, list[int]]] = []
        for axis in axes:
            extent, column = self.extents[axis], columns[axis]
            if loops and loops[-1][1] == [stride * extent for stride in column]:
                extent *= loops.pop()[0]
            loops.append((extent, column))
        return loops


def dim_order(window: Window) -> list[int]:
    """List the dimensions longer than 1, starting from the one with the smallest stride."""
    dims = [dim for dim, size in enumerate(window.shape) if size != 1]
    return sorted(dims, key=lambda dim: magnitude(window.strides[dim]))


class _Body:
    """Numbers the statements and the pointers, so that equal groups give equal kernels."""

    def __init__(self, recipes: list[Recipe], indices: dict[Site, Affine]) -> None:
        self.statements: dict[Statement, int] = {}
        self.pointers: list[Pointer] = []
        self._indices = indices
        self._numbers: dict[Element, int] = {}
        self._origins: dict[tuple[Buffer, torch.dtype, Size], tuple[int, Size]] = {}
        # A load waits for its first reader, which keeps it out of the registers until then.
        self._waiting: dict[Element, Recipe] = {}
        for recipe in recipes:
            if not recipe.operands:
                self._waiting[recipe.element] = recipe
            elif recipe.op == "store":
                self._add(recipe)
            else:
                self._numbers[recipe.element] = self._add(recipe)

    def _number(self, element: Element) -> int:
        value = element[0]
        if value.op == "const":
            literal = value.detail.hex() if value.dtype.is_floating_point else value.detail
            return self._intern(Statement("const", value.dtype, literal=literal))
        number = self._numbers.get(element)
        if number is None:
            number = self._numbers[element] = self._add(self._waiting[element])
        return number

    def _add(self, recipe: Recipe) -> int:
        operands = tuple([self._number(operand) for operand in recipe.operands])
        if recipe.op == "copy":
            return operands[0]
        dtype = recipe.element[0].dtype
        if recipe.address is None:
            return self._intern(Statement(recipe.op, dtype, operands))
        at = self._indices[recipe.address]
        if recipe.buffer is None:
            return self._intern(Statement(recipe.op, dtype, operands, at))
        # The first offset goes into the pointer, so that other slices can share the kernel. An
        # offset at a symbolic distance from the others gets a pointer of its own.
        key = (recipe.buffer, dtype, at.offset - terms_of(at.offset).get((), 0))
        if key not in self._origins:
            self._origins[key] = (len(self.pointers), at.offset)
            self.pointers.append(Pointer(recipe.buffer, at.offset * dtype.itemsize))
        pointer, origin = self._origins[key]
        at = Affine(at.offset - origin, at.strides)
        return self._intern(Statement(recipe.op, dtype, operands, at, pointer))

    def _intern(self, statement: Statement) -> int:
        return self.statements.setdefault(statement, len(self.statements))
