"""Keeps a replay from undoing what another thread has written while its graph ran.

In eager, ``batch, self.pending = self.pending, []`` writes right after it reads. A replay runs its
whole graph between the two.
"""

from __future__ import annotations

import operator
from typing import Any

from firstlight.program.recording import Conditions
from firstlight.runtime.replay import Replay
from firstlight.trees import same_value

Match = tuple[list[Any], Any, list[int] | None]


def refreshed(
    conditions: Conditions, replay: Replay, match: Match, roots: tuple[Any, ...]
) -> Match | None:
    """Return the values that the effects should use, or None to discard the graph's results."""
    guards, (found, tensors, sizes) = conditions.guards, match
    is_overwritten = not guards.still_hold(guards.overwritten, found)
    if not is_overwritten and guards.still_hold(guards.counters, found):
        return match
    fresh = conditions.match(*roots)
    inputs = [*tensors, *replay.generators_in(found)]
    now = [] if fresh is None else [*fresh[1], *replay.generators_in(fresh[0])]
    if fresh is not None and fresh[2] == sizes and all(map(operator.is_, now, inputs)):
        # A counter's update is atomic, so the graph may have seen an earlier count.
        numbers = replay.numbers_in(found), replay.numbers_in(fresh[0])
        if not is_overwritten or same_value(*numbers):
            return fresh
    is_irreversible = conditions.tensor_check.watches_memory or replay.uses_rng
    return match if is_irreversible else None
