"""The iteration space of a kernel that is being formed, and affine positions in it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from firstlight.ir.sizes import Sym, exact_quotient, hint, proves
from firstlight.ir.types import Shape, Size, contiguous_strides

# ``(offset, ((axis, step), ...))`` stands for ``offset + sum(step * position along axis)``.
Linear: TypeAlias = tuple[Size, tuple[tuple[int, Size], ...]]
ZERO: Linear = (0, ())


def magnitude(stride: Size) -> int:
    """Give a sort key for strides. It uses hints, so correctness may not depend on it."""
    return abs(hint(stride))


class Site:
    """Which element of a tensor each iteration needs: one expression for each dimension.

    Sites are interned by their domain. One with a single expression may stand for an address.
    """

    __slots__ = ("domain", "index")

    def __init__(self, domain: Domain, index: tuple[Linear, ...]) -> None:
        self.domain = domain
        self.index = index

    @property
    def axes(self) -> set[int]:
        return {axis for _, terms in self.index for axis, _ in terms}

    def broadcast(self, shape: Shape) -> Site:
        """Return the site of an operand of this shape, which broadcasts."""
        index = self.index[len(self.index) - len(shape) :]
        return self.domain.site(ZERO if n == 1 else x for n, x in zip(shape, index, strict=True))

    def address(self, strides: Shape, offset: int = 0) -> Site:
        steps: dict[int, int] = {}
        for (start, terms), stride in zip(self.index, strides, strict=True):
            offset += start * stride
            for axis, step in terms:
                steps[axis] = steps.get(axis, 0) + step * stride
        terms = tuple(sorted(term for term in steps.items() if term[1] != 0))
        return self.domain.site([(offset, terms)])

    def covers(self, shape: Shape) -> bool:
        """Whether the axes that it uses reach each element of a tensor exactly once."""
        ((_, terms),) = self.address(contiguous_strides(shape)).index
        reached = 1
        for axis, step in sorted(terms, key=lambda term: magnitude(term[1])):
            if step not in (reached, -reached):
                return False
            reached *= self.domain.extents[axis]
        return reached == math.prod(shape)


def _whole_steps(offset: Size, stride: Size) -> Size:
    """Guess how many times a stride goes into an offset."""
    if not isinstance(stride, Sym):
        return offset // stride
    for beyond in (0, *[x for x in (hint(offset) % hint(stride), -1) if x]):
        steps = exact_quotient(offset - beyond, stride)
        if steps is not None:
            return steps - (beyond < 0)
    return hint(offset) // hint(stride)


class Domain:
    """Axes are numbered as they appear. A view that merges dimensions splits an axis in two."""

    def __init__(self, shape: Shape) -> None:
        self.extents: list[Size] = []
        self.order: list[int] = []  # the axes, in the order of the dimensions they came from
        self.inner: set[int] = set()  # the axes that reductions run over
        self._sites: dict[tuple[Linear, ...], Site] = {}
        self.root = self.site(self._new_axes(shape))

    def site(self, expressions: Iterable[Linear]) -> Site:
        index = tuple(expressions)
        site = self._sites.get(index)
        if site is None:
            site = self._sites[index] = Site(self, index)
        return site

    def count(self, axes: Iterable[int]) -> Size:
        return math.prod(self.extents[axis] for axis in axes)

    def locate(self, address: Site, shape: Shape, strides: Shape) -> Site | None:
        """Find the element at an address in a dense tensor, if its index is affine in the axes.

        The sizes at capture suggest a position along each dimension. Those are right if they add
        up to the address and each stays in its range, which the outermost then does by itself.
        """
        dims = sorted((d for d, n in enumerate(shape) if n != 1), key=lambda d: -hint(strides[d]))
        while True:
            ((offset, terms),) = address.index
            found: list[list[tuple[int, Size]]] = [[] for _ in shape]
            for axis, stride in terms:
                dim = next((d for d in dims if hint(strides[d]) <= magnitude(stride)), None)
                step = None if dim is None else exact_quotient(stride, strides[dim])
                if dim is None or step is None:
                    return None
                extent, length = self.extents[axis], -step if hint(step) < 0 else step
                if dim != dims[0] and not proves(shape[dim] - 1 - length * (extent - 1)):
                    fitting = exact_quotient(shape[dim], length)
                    parts = None if fitting is None else exact_quotient(extent, fitting)
                    if fitting != 1 and parts not in (None, 1):
                        self._split(axis, fitting)
                        break
                found[dim].append((axis, step))
            else:
                break
        index = [ZERO] * len(shape)
        for dim in dims:
            start = _whole_steps(offset, strides[dim])
            offset -= start * strides[dim]
            if dim != dims[0] and not self._stays_within(start, found[dim], shape[dim]):
                return None
            index[dim] = (start, tuple(found[dim]))
        return self.site(index) if offset == 0 else None

    def _stays_within(self, start: Size, terms: Iterable[tuple[int, Size]], size: Size) -> bool:
        lowest = highest = start
        for axis, step in terms:
            reach = step * (self.extents[axis] - 1)
            if proves(step):
                highest += reach
            elif proves(-step):
                lowest += reach
            else:
                return False
        return proves(lowest) and proves(size - 1 - highest)

    def enter_reduction(self, site: Site, shape: Shape, dims: Sequence[int]) -> Site | None:
        """Return the site of a reduction's operand, or None if this domain cannot hold it.

        The axes that ``site`` does not use become the inner ones, shared by all reductions.
        """
        sizes = tuple(shape[dim] for dim in dims)
        others = set(self.order) - site.axes
        if self.inner and others != self.inner:
            return None
        if not others:
            self._new_axes(sizes)
            others = set(self.order) - site.axes
        if self.count(others) != math.prod(sizes):
            return None
        axes = [axis for axis in self.order if axis in others]
        steps = contiguous_strides(tuple(self.extents[axis] for axis in axes))
        flat = self.site([(0, tuple(sorted(zip(axes, steps, strict=True))))])
        reduced = self.locate(flat, sizes, contiguous_strides(sizes))
        if reduced is None:
            return None
        self.inner = flat.axes
        index = list(site.index)
        for dim, expression in zip(dims, reduced.index, strict=True):
            index[dim] = expression
        return self.site(index)

    def _new_axes(self, shape: Shape) -> list[Linear]:
        index: list[Linear] = []
        for extent in shape:
            axis = len(self.extents)
            index.append(ZERO if extent == 1 else (0, ((axis, 1),)))
            if extent != 1:
                self.order.append(axis)
                self.extents.append(extent)
        return index

    def _split(self, axis: int, extent: Size) -> None:
        """Shorten an axis to ``extent``, with a new one outside it. Sites keep their meaning."""
        outer = len(self.extents)
        self.extents.append(self.extents[axis] // extent)
        self.extents[axis] = extent
        self.order.insert(self.order.index(axis), outer)
        if axis in self.inner:
            self.inner.add(outer)
        for site in self._sites.values():
            site.index = tuple(
                (offset, (*terms, *[(outer, step * extent) for a, step in terms if a == axis]))
                for offset, terms in site.index
            )
        self._sites = {site.index: site for site in self._sites.values()}
