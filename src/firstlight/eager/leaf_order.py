"""Keeps eager's order of accumulating into leaves, which hooks that all-reduce rely on.

One compiled node makes many leaves ready at once, and the engine would take them in heap order. So
each ``AccumulateGrad`` gets a sequence number, which is its priority, that restores eager's order.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from firstlight import _torch
from firstlight.program.tensor_guards import Edge

_FIRST = (1 << 64) - 1  # the sequence number that every AccumulateGrad starts with


class _Task(int):
    """Tasks compare by priority alone, so ``heapq`` breaks ties as the engine's heap does."""

    work: Any


def predict(
    edges: Mapping[Any, Sequence[tuple[Edge, Any]]], segment_of: Mapping[Any, Any]
) -> Iterator[tuple[Any, Edge]]:
    """Yield each edge that leaves the call, with its segment, in the order of eager's engine.

    ``edges`` pairs each node's edges with their target inside the call, or with None.
    """
    following = {
        node: [(segment_of[node], edge) if target is None else target for edge, target in leading]
        for node, leading in edges.items()
    }
    waiting = Counter(work for works in following.values() for work in works)
    ready: list[_Task] = []

    def push(work: Any) -> None:
        task = _Task(-_FIRST if type(work) is tuple else -_torch.sequence_number(work))
        task.work = work
        heapq.heappush(ready, task)

    for node in edges:
        if node not in waiting:
            push(node)
    while ready:
        if type(done := heapq.heappop(ready).work) is tuple:
            yield done
        for work in following.get(done, ()):
            waiting[work] -= 1
            if not waiting[work]:
                push(work)


def impose(exits: Sequence[Edge], order: Sequence[int]) -> None:
    """Make the leaves among ``exits`` run in this order once they are ready together."""
    accumulator, set_number = _torch.AccumulateGrad, _torch.set_sequence_number
    for priority, number in zip(range(_FIRST, 0, -1), order, strict=False):
        if type(node := exits[number][0]) is accumulator:
            set_number(node, priority)
