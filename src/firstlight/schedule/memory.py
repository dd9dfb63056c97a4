"""The memory plan: when each buffer dies, and where in the arena it lies until then."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from firstlight.ir.expressions import Buffer
from firstlight.schedule.steps import Step

ALIGNMENT = 64


class MemoryPlan(NamedTuple):
    size: int
    offsets: dict[Buffer, int]  # of the buffers in the arena
    last_use: dict[Buffer, int]  # the number of the last step that touches each buffer


def plan_memory(steps: Sequence[Step]) -> MemoryPlan:
    touched = [dict.fromkeys(step.buffers) for step in steps]
    last_use = {buffer: number for number, buffers in enumerate(touched) for buffer in buffers}
    heap = _Heap()
    offsets: dict[Buffer, int] = {}
    for number, buffers in enumerate(touched):
        ours = [buffer for buffer in buffers if buffer.origin == "planned" and not buffer.escapes]
        for buffer in ours:
            if buffer not in offsets:
                offsets[buffer] = heap.take(_padded_size(buffer))
        for buffer in ours:
            if last_use[buffer] == number:
                heap.give_back(offsets[buffer], _padded_size(buffer))
    return MemoryPlan(heap.size, offsets, last_use)


def _padded_size(buffer: Buffer) -> int:
    return -(-max(buffer.type.nbytes, 1) // ALIGNMENT) * ALIGNMENT


class _Heap:
    """Best fit, with neighbouring holes merged."""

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
