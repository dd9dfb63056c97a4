"""The order in which leaves get their gradients, which hooks can see.

Ranks that all-reduce in such hooks rely on it. One compiled node makes many leaves ready at once,
and the engine would take them in the order of its heap. So each leaf's ``AccumulateGrad`` gets a
sequence number, which is its priority, that puts it in eager's turn.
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
    """It compares by priority alone. ``heapq`` then breaks ties as the engine's heap does."""

    work: Any


def predict(
    edges: Mapping[Any, Sequence[tuple[Edge, Any]]], part_of: Mapping[Any, Any]
) -> Iterator[tuple[Any, Edge]]:
    """Each part with each edge by which it leaves the call, as eager's engine finishes them.

    ``edges`` has each node's edges, with the node in the call that waits for it, or None.
    """
    following = {
        node: [(part_of[node], edge) if target is None else target for edge, target in leading]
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
    for turn, number in zip(range(_FIRST, 0, -1), order, strict=False):
        if type(node := exits[number][0]) is accumulator:
            set_number(node, turn)
