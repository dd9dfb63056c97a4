"""Fusion: one sweep from the last value to the first.

By the time the sweep reaches a value, every reader has said which kernel needs which of its
elements. The value is then computed inside its readers, or computed by the first and stored for
the rest, or given a kernel of its own. A value only ever moves later, up to its first reader, so
there are no cycles to look for.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

from firstlight.ir.capabilities import Capabilities
from firstlight.ir.expressions import Buffer, Value, Window
from firstlight.ir.loops import REDUCTIONS
from firstlight.ir.sizes import hint, proves
from firstlight.ir.types import TensorType, contiguous_strides
from firstlight.schedule.domain import Site
from firstlight.schedule.group import Element, Group, Recipe, dim_order
from firstlight.schedule.steps import Fused, Gemm, Plan, Store


class _Overwrite(NamedTuple):
    """The next step that changes a buffer."""

    rank: int
    store: Store | None = None
    address: Site | None = None


def fuse(plan: Plan, caps: Capabilities) -> list[Fused]:
    return _Fusion(plan, caps).run()


def _group(site: Site) -> Group:
    return cast(Group, site.domain)


class _Fusion:
    """A step's rank is the number of steps after it, so a higher rank runs earlier."""

    def __init__(self, plan: Plan, caps: Capabilities) -> None:
        self._caps = caps
        self._sequence = plan.sequence
        self._homes = dict(plan.homes)
        self._outputs = {ref.buffer for ref in plan.outputs}
        self._steps: list[Group | Fused] = []
        self._wanted: dict[Value, dict[Site, None]] = {}
        self._first_read: dict[Buffer, int] = {}
        self._overwrites: dict[Buffer, _Overwrite] = {}
        self._after_reduction: dict[Value, int] = {}  # the distance from a reduction, in ops
        self._holding: set[Value] = set()  # the values that read a temporary buffer
        for item in plan.sequence:
            if isinstance(item, Value):
                self._survey(item)

    def run(self) -> list[Fused]:
        for item in reversed(self._sequence):
            if isinstance(item, Value):
                self._value(item)
            elif isinstance(item, Store):
                self._store(item)
            elif not isinstance(item, Gemm) or self._is_needed(item.result.buffer):
                rank = len(self._steps)
                self._steps.append(item)
                self._first_read.update(dict.fromkeys(item.buffers, rank))
                self._overwrites.update(dict.fromkeys(item.writes, _Overwrite(rank)))
        return [step.loop_nest() if isinstance(step, Group) else step for step in self._steps[::-1]]

    def _survey(self, value: Value) -> None:
        source = value.source
        if isinstance(source, Buffer) and source.origin != "given":
            self._holding.add(value)
        for operand in (source,) if isinstance(source, Value) else value.operands:
            if operand in self._holding:
                self._holding.add(value)
            distance = self._after_reduction.get(operand, self._caps.row_epilogue)
            if distance < self._caps.row_epilogue and operand.numel == value.numel:
                self._after_reduction[value] = distance + 1
        if value.op in REDUCTIONS:
            self._after_reduction[value] = 0

    def _is_needed(self, buffer: Buffer) -> bool:
        is_outside = buffer.origin == "given" or buffer.escapes or buffer in self._outputs
        return is_outside or buffer in self._first_read

    def _store(self, store: Store) -> None:
        buffer = store.buffer
        if not self._is_needed(buffer):
            return
        group = self._neighbour(buffer, store.window)
        later = self._overwrites.get(buffer)
        if group and later and later.rank == group.rank:
            is_sibling = store.is_piece and later.store is not None and later.store.is_piece
            group = group if is_sibling else None
        group = group or self._new_group(store.window)
        address = self._add_store(store.value, group.root, buffer, store.window, store.mask)
        self._overwrites[buffer] = _Overwrite(group.rank, store, address)
        self._want(store.value, group.root)

    def _add_store(
        self, value: Value, site: Site, buffer: Buffer, window: Window, mask: Value | None = None
    ) -> Site:
        address = site.address(window.strides, window.offset)
        element = (value, site)
        operands = [element] if mask is None else [element, self._want(mask, site)]
        _group(site).stores.append(Recipe(element, "store", operands, address, buffer))
        return address

    def _new_group(self, window: Window) -> Group:
        group = Group(window, len(self._steps))
        self._steps.append(group)
        return group

    def _neighbour(self, buffer: Buffer, window: Window) -> Group | None:
        """Return the very next step, if it is a kernel that can also fill this window."""
        group = self._steps[-1] if self._steps else None
        if (
            isinstance(group, Group)
            and group.shape == window.shape
            and group.dim_order == dim_order(window)
            and not group.inner
            and len(group.recipes) < self._caps.max_kernel_values // 2
            and self._can_store(group, buffer)
        ):
            return group
        return None

    def _can_store(self, group: Group, buffer: Buffer | None) -> bool:
        first_read = self._first_read.get(buffer, -1) if buffer else -1
        return first_read < group.rank and len(group.stores) < self._caps.max_kernel_stores

    def _want(self, value: Value, site: Site) -> Element:
        if value.op != "const":
            self._wanted.setdefault(value, {})[site] = None
        return value, site

    def _value(self, value: Value) -> None:
        sites: Sequence[Site] = list(self._wanted.pop(value, ()))
        home = self._homes.get(value)
        home = home if home and self._is_needed(home) else None
        if value.op == "view" and not value.operands:
            # The remaining sites would read the buffer after it has changed, so they need a copy.
            sites = [site for site in sites if not self._compute(value, site)]
            if sites:
                self._materialize(value, sites, may_move=False)
        elif home is None and value.cost <= self._caps.cheap_cost:
            for site in sites:
                self._compute(value, site)
        elif home is not None or len(sites) > 1 or (sites and not self._absorb(value, sites[0])):
            self._materialize(value, sites, may_move=home is not None or len(sites) > 1)

    def _materialize(self, value: Value, sites: Sequence[Site], may_move: bool) -> None:
        """Compute a value once and store it, in its first reader if that sees all of it."""
        home = self._home(value)
        window = Window.of(home.type)
        ranks = [_group(site).rank for site in sites]
        first = max(ranks, default=-1)
        maker = None
        if may_move and ranks.count(first) == 1:
            site = sites[ranks.index(first)]
            is_eligible = self._can_store(_group(site), home) and site.covers(value.shape)
            if is_eligible and _runs_for(site) and self._absorb(value, site):
                maker = site
        if may_move and maker is None:
            group = self._neighbour(home, window)
            if group and group.rank > first and self._absorb(value, group.root):
                maker = group.root
        if maker is None:
            maker = self._new_group(window).root
            self._compute(value, maker)
        self._add_store(value, maker, home, window)
        for site in sites:
            if site is not maker:
                self._load((value, site), home, site.address(window.strides))

    def _home(self, value: Value) -> Buffer:
        if value not in self._homes:
            has_layout = value.op not in ("view", "index")
            strides = value.layout() if has_layout else contiguous_strides(value.shape)
            self._homes[value] = Buffer(TensorType(value.dtype, value.shape, strides))
        return self._homes[value]

    def _absorb(self, value: Value, site: Site) -> bool:
        """Compute a value in a kernel that exists, if that is possible and pays."""
        group = _group(site)
        if len(group.recipes) >= self._caps.max_kernel_values:
            return False
        is_far = len(self._steps) - group.rank > self._caps.max_delay
        if is_far and value in self._holding and hint(value.numel) >= self._caps.large_value:
            return False
        if value.op in REDUCTIONS and group.reductions >= self._caps.max_kernel_reductions:
            return False
        is_whole = site is group.root and not group.inner
        return (is_whole or not self._is_wasteful(value, site)) and self._compute(value, site)

    def _is_wasteful(self, value: Value, site: Site) -> bool:
        """Whether the kernel would compute each element many times over."""
        group, axes = _group(site), site.axes
        if len(axes) == len(group.order) or value.cost <= self._caps.cheap_cost:
            return False
        if hint(group.count(group.order)) <= self._caps.few_iterations:
            return False
        if group.inner:
            return not axes.isdisjoint(group.inner)
        return group.fastest_axis in axes and value not in self._after_reduction

    def _compute(self, value: Value, site: Site) -> bool:
        """Add a value to a kernel and ask for its operands. Return whether that was possible."""
        group, op = _group(site), value.op
        if op == "view":
            return self._view(value, site)
        address = site.address(value.layout(), value.offset) if op == "index" else None
        if op in REDUCTIONS:
            inside = group.enter_reduction(site, value.operands[0].shape, value.detail)
            if inside is None:
                return False
            group.reductions += 1
            operands = [self._want(value.operands[0], inside)]
        else:
            operands = self._operands(value, site)
        op = "copy" if op == "checked" else op
        group.recipes.append(Recipe((value, site), op, operands, address))
        return True

    def _operands(self, value: Value, site: Site) -> list[Element]:
        return [
            self._want(x, site)
            if x.shape == value.shape or x.op == "const"
            else self._want(x, site.broadcast(x.shape))
            for x in value.operands
        ]

    def _view(self, value: Value, site: Site) -> bool:
        group, source = _group(site), value.source
        address = site.address(value.layout(), value.offset)
        if isinstance(source, Value):
            inside = (
                None if value.operands else group.locate(address, source.shape, source.layout())
            )
            if inside is not None:
                group.recipes.append(Recipe((value, site), "copy", [self._want(source, inside)]))
                return True
            source = self._home(source)
        assert source is not None
        overwrite = self._overwrites.get(source)
        if overwrite is not None and overwrite.rank >= group.rank:
            if not _is_same_element(value, address, overwrite):
                return False
            group.in_place = True
        self._load((value, site), source, address, self._operands(value, site))
        return True

    def _load(
        self, element: Element, buffer: Buffer, address: Site, shift: Sequence[Element] = ()
    ) -> None:
        group = _group(address)
        group.recipes.append(Recipe(element, "load", shift, address, buffer))
        self._first_read[buffer] = max(group.rank, self._first_read.get(buffer, -1))


def _runs_for(site: Site) -> bool:
    """A kernel with an empty axis is skipped, so it may store only what is then empty too."""
    group = _group(site)
    return proves(group.count(set(group.order) - site.axes) - 1)


def _is_same_element(view: Value, address: Site, overwrite: _Overwrite) -> bool:
    """Whether each iteration loads just the element that it, and no other, then stores."""
    store = overwrite.store
    if store is None or address is not overwrite.address or view.operands:
        return False
    layout = TensorType(store.value.dtype, store.window.shape, store.window.strides)
    return view.dtype is layout.dtype and not layout.may_overlap
