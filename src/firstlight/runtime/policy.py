"""The limits on capturing."""

from __future__ import annotations

from typing import Any

from firstlight.diagnostics import Reason, Refusal
from firstlight.ir import work
from firstlight.program.torch_state import TorchState
from firstlight.runtime.cache import Cache, Entry, Region, misses

# Entering a region costs as much as a few ops save, so past the free regions of a call they must
# average this many ops, or graph breaks are turned off.
_FREE_REGIONS, _OPS_PER_REGION = 32, 4
_MAX_OVERDRAFT = 1024  # ops that the rest of a call may yet make up for
_OPS_WORTH_KEEPING = 64  # With fewer before a region that never settles, the whole call is eager.
# A miss after a break is interpreted, which takes longer than a replay of fewer ops saves.
_OPS_WORTH_MISSING = 512
# A break at a changing value was our choice, so in the long run it must cost less than is gained.
_OPS_PER_CHOSEN_BREAK, _MAX_LOSING_CALLS = 12, 128
_WORK_PER_OP = 20 * work.PER_OP  # A break is hardly felt beside large ops either.
MAX_FRUITLESS = 16  # captures in a row that leave nothing to replay
_MAX_TRY_GAP = 1024
_MAX_FAILURES_PER_REPLAY = 4
_IDLE_CAPTURES = 3


class Balance:
    """Weighs the regions of one call against what its graph breaks cost."""

    def __init__(self, first: Region) -> None:
        self._credit, self._gain, self._chosen_breaks = 0, 0.0, 0
        self._blamed: Refusal | None = None
        self.add_region(first)
        self._credit = _FREE_REGIONS * _OPS_PER_REGION  # The first region is always free.

    def add_region(self, region: Region) -> None:
        self._credit -= _OPS_PER_REGION
        for entry in region.to_try[:1]:
            gain = entry.op_count + entry.captured.cost.forward / _WORK_PER_OP
            has_missed = region.overflow is not None and entry.last_used != region.clock
            if has_missed and not self.has_gained and gain < _OPS_WORTH_MISSING:
                region.demand.note_costly_miss()
            self._credit += entry.op_count
            self._gain += gain

    def add_break(self, cause: Refusal | None) -> None:
        if cause is not None and cause.reason is Reason.TOO_MANY_CAPTURES:
            self._chosen_breaks, self._blamed = self._chosen_breaks + 1, cause

    @property
    def has_gained(self) -> bool:
        return self._gain >= _OPS_WORTH_KEEPING

    @property
    def is_hopeless(self) -> bool:
        return self._credit < -_MAX_OVERDRAFT

    def settle(self, cache: Cache) -> Refusal | None:
        """Turn off graph breaks that do not pay. Return the changing value to blame, if any."""
        is_losing = self._gain < self._chosen_breaks * _OPS_PER_CHOSEN_BREAK
        cache.losing_calls = max(0, cache.losing_calls + (1 if is_losing else -1))
        if self._credit >= 0 and cache.losing_calls < _MAX_LOSING_CALLS:
            return None
        cache.forbid_breaks()
        return self._blamed if is_losing else None


def make_room(cache: Cache, region: Region, state: TorchState, roots: tuple[Any, ...]) -> bool:
    """Evict a capture from a full region if this call deserves its place, or else back off."""
    demand, entries = region.demand, region.entries
    if demand.note_miss(region.clock) and entries:  # Another thread may have cleared the region.
        victim = min(entries, key=lambda entry: entry.last_used)
        miss = misses.compare(victim.conditions, state, roots)
        if demand.admits(miss, victim, entries, region.clock):
            cache.evict(region, victim)
            return True
    region.calls_to_skip = demand.calls_to_skip
    return False


def is_worth_trying(count: int) -> bool:
    """Whether to capture after so many in vain. Rare tries notice when the traffic has changed."""
    return count <= MAX_FRUITLESS or count.bit_count() == 1 or count % _MAX_TRY_GAP == 0


def is_edited(region: Region, state: TorchState, roots: tuple[Any, ...]) -> bool:
    """Whether code that the newest capture ran has been defined again."""
    newest = region.entries[-1:]
    return any(misses.compare(x.conditions, state, roots).redefinition for x in newest)


def is_idle(region: Region) -> bool:
    """Whether capturing is useless: no capture replays, has an op, or ends in a deeper frame."""
    if region.resumption is None or len(region.entries) < _IDLE_CAPTURES:
        return False
    depth = len(region.resumption.place)
    return not any(
        x.op_count or x.calls or x.refusal or len(x.program.end or ()) > depth
        for x in region.entries
    )


def note_failed_check(region: Region, entry: Entry, is_full: bool) -> None:
    entry.failed_checks += 1
    # A failed replay costs most of a call, so a full region stops trying one that mostly fails.
    if is_full and entry.failed_checks > _MAX_FAILURES_PER_REPLAY * entry.calls:
        region.to_try = tuple(other for other in region.to_try if other is not entry)
