"""Decides when a call that misses a full region may replace the least recently used capture.

A dead capture, whose code or model has changed, is replaced at once. Otherwise only a kind of call
that recurs gets a capture, and only in the place of one that has fallen out of use.

Each replacement is a debt that replays repay. As the debt grows, a call must recur more often, so
traffic that drifts faster than a capture pays off ends up running eagerly. Time is in calls.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from firstlight.runtime.cache.misses import Miss, Redefinition

# A capture is unused once it has been idle this long, and for this many of its usual gaps.
_MIN_IDLE, _IDLE_GAPS = 16, 12
_SIGHTINGS_TO_DISPLACE = 20  # More of these are needed to replace one that is not unused.
# The replays that repay a replacement. People edit code and swap adapters by hand, and so seldom.
_COST, _COST_OF_DEAD, _COST_OF_DEAD_UNUSED = 256, 24, 64
_DEBT_PER_DOUBLING = 8 * _COST
# Past the free misses, each makes the pause until the next try longer.
_FREE_MISSES, _PAUSE_PER_MISS, _MAX_PAUSE, _MAX_UNSEEN = 32, 8, 1024, 128
_MISSES_PER_REPLAY, _REPLAYS_PER_MISS, _COSTLY_MISS = 4, 16, 8
_MAX_KINDS, _NEWEST = 256, 3


class Usage(Protocol):
    calls: int
    added: int
    last_used: int


@dataclass
class _Kind:
    """The calls of one signature."""

    since: int
    sightings: int = 0
    last_look: int = -1
    captures: int = 0  # A capture that did not end its misses is a reason to wait longer.


class Demand:
    """The calls that have missed one full region."""

    def __init__(self, backs_off: bool) -> None:
        self._backs_off = backs_off
        self.calls_to_skip = 0  # after the last miss, as their guards would probably fail too
        self._kinds: dict[int, _Kind] = {}
        self._replaced = weakref.WeakValueDictionary[int, Any]()  # classes and code
        self._last_miss = self._debt = 0
        # Misses since the last replacement, which replays cancel quickly and slowly.
        self._recent_misses = self._lasting_misses = 0
        self._looks = self._unseen = 0  # the misses that were compared, and the calls since

    def note_miss(self, now: int) -> bool:
        """Return whether to compare this call with the victim, which takes longer than guards."""
        replays, skipped = max(0, now - self._last_miss - 1), self.calls_to_skip
        self._last_miss, self._debt = now, max(0, self._debt - replays)
        self._recent_misses = _counted(self._recent_misses - replays * _MISSES_PER_REPLAY)
        self._lasting_misses = _counted(self._lasting_misses - replays // _REPLAYS_PER_MISS)
        self.calls_to_skip = _pause_after(self._recent_misses) if self._backs_off else 0
        self._unseen += 1 + skipped
        return skipped > 0 or self._unseen > min(_pause_after(self._lasting_misses), _MAX_UNSEEN)

    def note_costly_miss(self) -> None:
        """Count the last miss as several, so that only a large share of replays cancels it."""
        self._recent_misses += _COSTLY_MISS - 1

    def admits(self, miss: Miss, victim: Usage, entries: Sequence[Usage], now: int) -> bool:
        """Return whether the call should be captured in the place of the victim."""
        calls, self._unseen = self._unseen, 0
        kind = self._sight(miss.signature, calls, victim, now, 2 * max(len(entries), _MIN_IDLE))
        patience = 2 ** (1 + self._debt // _DEBT_PER_DOUBLING)
        have_replayed = any(entry.calls for entry in entries[-_NEWEST:])  # so such traffic settles
        is_unused = now - victim.last_used >= _idle_time_of_unused(victim)
        # Among samples, two equal calls are more often a coincidence.
        needed = patience * 4**kind.captures * (2 if calls > 1 else 1)
        needed += 0 if is_unused else _SIGHTINGS_TO_DISPLACE
        # The model has moved on from a state that was in use, as when an adapter is swapped.
        is_outdated = miss.is_in_state and have_replayed and is_unused and not kind.captures
        if patience == 2 and (self._is_edit(miss.redefinition, have_replayed) or is_outdated):
            self._debt += _COST_OF_DEAD if have_replayed else _COST_OF_DEAD_UNUSED
        elif kind.sightings >= needed:
            self._debt += _COST
        else:
            return False
        if edit := miss.redefinition:
            self._replaced[id(edit.old)] = edit.old
        kind.sightings, kind.captures = 0, kind.captures + 1
        self._recent_misses = self._lasting_misses = self.calls_to_skip = 0
        return True

    def _is_edit(self, edit: Redefinition | None, have_replayed: bool) -> bool:
        """Not if the program makes a class for each call, or comes back to an old definition."""
        if edit is None or id(edit.new) in self._replaced:
            return False
        return have_replayed or edit.has_new_code

    def _sight(self, signature: int, calls: int, victim: Usage, now: int, window: int) -> _Kind:
        """Count this kind's calls since the victim was last used, unless they are far apart."""
        self._looks += 1
        if len(self._kinds) >= _MAX_KINDS:
            self._kinds = {}
        kind = self._kinds.setdefault(signature, _Kind(now))
        if kind.since < victim.last_used or self._looks - kind.last_look > window:
            kind.since, kind.sightings = now, 1
        else:  # The calls between two equal ones were probably equal too.
            kind.sightings += calls if kind.last_look == self._looks - 1 else 1
        kind.last_look = self._looks
        return kind


def _counted(misses: int) -> int:
    """Add a miss, up to the number that gives the longest pause."""
    return min(max(0, misses) + 1, _FREE_MISSES + _MAX_PAUSE // _PAUSE_PER_MISS)


def _pause_after(misses: int) -> int:
    return max(0, misses - _FREE_MISSES) * _PAUSE_PER_MISS


def _idle_time_of_unused(entry: Usage) -> float:
    gap = (entry.last_used - entry.added) / max(1, entry.calls)
    return max(_MIN_IDLE, _IDLE_GAPS * gap)
