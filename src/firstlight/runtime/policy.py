"""The limits on capturing."""

from __future__ import annotations

from typing import Any

from firstlight.program.torch_state import TorchState
from firstlight.runtime import misses
from firstlight.runtime.cache import Cache, Entry, Region

# Entering a region costs as much as a few ops save, so past the free regions of a call they must
# average this many ops, or graph breaks are turned off.
FREE_REGIONS, OPS_PER_REGION = 32, 4
MAX_OVERDRAFT = 1024  # ops that the rest of a call may yet make up for
OPS_WORTH_A_BREAK = 64  # With fewer before a region that never settles, the whole call is eager.
MAX_FRUITLESS = 16  # captures in a row that leave nothing to replay
_MAX_FAILURES_PER_REPLAY = 4
_IDLE_CAPTURES = _NEWEST = 3


def make_room(cache: Cache, region: Region, state: TorchState, roots: tuple[Any, ...]) -> bool:
    """Evict a capture from a full region if this call deserves its place, or else back off."""
    victim = min(region.entries, key=lambda entry: entry.last_used, default=None)
    if victim is None:  # another thread has cleared the region
        return True
    miss = misses.compare(victim.program.conditions, state, roots)
    have_replayed = any(entry.calls for entry in region.entries[-_NEWEST:])
    if region.demand.admits(miss, victim, region.clock, have_replayed):
        cache.evict(region, victim)
        return True
    region.calls_to_skip = region.demand.calls_to_skip
    return False


def is_edited(region: Region, state: TorchState, roots: tuple[Any, ...]) -> bool:
    """Whether code that the newest capture ran has been defined again."""
    newest = region.entries[-1:]
    return any(misses.compare(x.program.conditions, state, roots).redefinition for x in newest)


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
