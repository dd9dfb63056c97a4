"""Estimates a call's total work from the iterations that its open loops have left."""

from __future__ import annotations

import operator
from typing import Any

from firstlight.interpreter.breaks.iterators import SEQUENCE_ITERATORS
from firstlight.interpreter.frame import Frame, chain_of

_MIN_ITERATIONS = 16  # Fewer iterations say too little about a loop.


class Forecast:
    def __init__(self) -> None:
        # Each iterator maps to the iterations left and the work done when it was first seen.
        self._first_seen: dict[Any, tuple[int, int]] = {}

    def total(self, top: Frame | None, done: int) -> float:
        """The total work, if each loop goes on at the rate seen so far."""
        loops = [x for frame in chain_of(top) for x in frame.stack if type(x) in SEQUENCE_ITERATORS]
        seen = self._first_seen
        self._first_seen = {x: seen.get(x, (operator.length_hint(x), done)) for x in loops}
        to_come = 0.0
        for loop, (left_then, done_then) in self._first_seen.items():
            left = operator.length_hint(loop)
            if left_then - left >= _MIN_ITERATIONS:
                to_come = max(to_come, left * (done - done_then) / (left_then - left))
        return done + to_come
