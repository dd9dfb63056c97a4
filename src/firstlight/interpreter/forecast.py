"""Foresees how much work a call will do, from the turns that its open loops have left."""

from __future__ import annotations

import operator
from typing import Any

from firstlight.interpreter.frame import Frame, chain_of

_COUNTING = {type(iter(())), type(iter([0])), type(iter(range(0)))}
_FEWEST_TURNS = 16  # to judge a loop by


class Forecast:
    def __init__(self) -> None:
        self._first_seen: dict[Any, tuple[int, int]] = {}  # by iterator: turns left, and work done

    def total(self, top: Frame | None, done: int) -> float:
        """The work at the end, if each loop goes on as it has since this first saw it."""
        loops = [x for frame in chain_of(top) for x in frame.stack if type(x) in _COUNTING]
        seen = self._first_seen
        self._first_seen = {x: seen.get(x, (operator.length_hint(x), done)) for x in loops}
        to_come = 0.0
        for loop, (left_then, done_then) in self._first_seen.items():
            left = operator.length_hint(loop)
            if left_then - left >= _FEWEST_TURNS:
                to_come = max(to_come, left * (done - done_then) / (left_then - left))
        return done + to_come
