"""The memory plan: when each buffer dies, and where in the arena it lies until then."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from firstlight.ir.capabilities import Capabilities
from firstlight.ir.expressions import Buffer
from firstlight.ir.sizes import Sym, hint, proves
from firstlight.ir.types import Size
from firstlight.schedule.steps import Step


class MemoryPlan(NamedTuple):
    """The arena holds the buffers of constant size, and then a row of slots for the others."""

    size: int  # the bytes before the slots
    offsets: dict[Buffer, int]
    slot_sizes: list[list[Size]]  # each slot takes the largest size in its list
    slots: dict[Buffer, int]
    last_use: dict[Buffer, int]  # the number of the last step that touches each buffer

    @property
    def hinted_size(self) -> int:
        return self.size + sum(max(map(hint, sizes)) for sizes in self.slot_sizes)


def is_temporary(buffer: Buffer) -> bool:
    return buffer.origin == "planned" and not buffer.escapes


def _fits_arena(buffer: Buffer) -> bool:
    """The arena is leased before any unbacked size is known, so it cannot hold such buffers."""
    span = buffer.type.span
    return is_temporary(buffer) and not (isinstance(span, Sym) and span.is_unbacked)


def plan_memory(
    steps: Sequence[Step], caps: Capabilities, holds: Callable[[Buffer], bool] = _fits_arena
) -> MemoryPlan:
    """Place the buffers for which ``holds`` is true."""
    touched = [dict.fromkeys(step.buffers) for step in steps]
    last_use = {buffer: number for number, buffers in enumerate(touched) for buffer in buffers}
    heap, row = _Heap(), _Slots()
    offsets: dict[Buffer, int] = {}
    slots: dict[Buffer, int] = {}
    for number, buffers in enumerate(touched):
        ours = list(filter(holds, buffers))
        for buffer in ours:
            if buffer in offsets or buffer in slots:
                continue
            if isinstance(buffer.type.span, Sym):
                slots[buffer] = row.take(buffer.type.nbytes)
            else:
                offsets[buffer] = heap.take(_padded_size(buffer, caps.alignment_bytes))
        for buffer in ours:
            if last_use[buffer] != number:
                continue
            if buffer in slots:
                row.give_back(slots[buffer])
            else:
                heap.give_back(offsets[buffer], _padded_size(buffer, caps.alignment_bytes))
    return MemoryPlan(heap.size, offsets, row.sizes, slots, last_use)


def _padded_size(buffer: Buffer, alignment: int) -> int:
    return -(-max(buffer.type.nbytes, 1) // alignment) * alignment


class _Slots:
    """Slots for buffers of symbolic size. Each is as large as the largest buffer that it holds."""

    def __init__(self) -> None:
        self.sizes: list[list[Size]] = []  # for each slot, the sizes that may be its largest
        self._hints: list[int] = []
        self._free: list[int] = []

    def take(self, length: Size) -> int:
        def misfit(slot: int) -> tuple[bool, bool, int]:
            spare = self._hints[slot] - hint(length)
            return spare < 0, spare == 0 and length not in self.sizes[slot], abs(spare)

        if not self._free:
            self._free.append(len(self.sizes))
            self.sizes.append([length])
            self._hints.append(hint(length))
        slot = min(self._free, key=misfit)
        self._free.remove(slot)
        sizes = self.sizes[slot]
        if length not in sizes and not proves(sizes[0] - length, depth=0):
            sizes.insert(0 if hint(length) > self._hints[slot] else len(sizes), length)
            self._hints[slot] = hint(sizes[0])
        return slot

    def give_back(self, slot: int) -> None:
        self._free.append(slot)


class _Heap:
    """A best-fit allocator that merges adjacent holes."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # (length, start), sorted
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, length: int) -> int:
        position = bisect.bisect_left(self._holes, (length, 0))
        if position < len(self._holes):
            start = self._holes[position][1]
        else:
            start = self._start_of.get(self.size, self.size)
        end = self._remove(start) if start in self._end_of else start
        if end > start + length:
            self._insert(start + length, end)
        self.size = max(self.size, start + length)
        return start

    def give_back(self, start: int, length: int) -> None:
        end = start + length
        if end in self._end_of:
            end = self._remove(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        self._insert(start, end)

    def _insert(self, start: int, end: int) -> None:
        bisect.insort(self._holes, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._holes[bisect.bisect_left(self._holes, (end - start, start))]
        return end
