"""The limits on capturing, and the rules for when an instruction becomes a graph break."""

from __future__ import annotations

from firstlight.diagnostics import Location, Reason, Refusal
from firstlight.interpreter.breaks.frames import key_of, line_at
from firstlight.interpreter.breaks.regions import Breaks
from firstlight.interpreter.frame import Place
from firstlight.program.recording import Capture, Program
from firstlight.runtime.cache import Entry, Region

RECOMPILE_LIMIT = 16  # captures per region
# Entering a region costs as much as a few ops save, so past the free regions of a call they must
# average this many ops, or graph breaks are turned off.
FREE_REGIONS, OPS_PER_REGION = 32, 4
_MAX_BACKOFF = 1024  # calls
_MAX_FAILURES_PER_REPLAY = 4
# A cause becomes a graph break after this many captures, branch paths, or values of a size.
_UNUSED_CAPTURES, _BRANCH_PATHS, _SPECIALIZATIONS = 4, 4, 3
_IDLE_CAPTURES = 3


class Backoff:
    """Skips the guards for exponentially more calls while every call misses a full cache."""

    def __init__(self) -> None:
        self.misses = self.calls_to_skip = 0

    def note_miss(self) -> None:
        self.misses = min(self.misses + 1, RECOMPILE_LIMIT + _MAX_BACKOFF.bit_length())
        if self.misses > RECOMPILE_LIMIT:
            self.calls_to_skip = min(2 ** (self.misses - RECOMPILE_LIMIT), _MAX_BACKOFF)


def is_full(region: Region) -> bool:
    return len(region.entries) >= RECOMPILE_LIMIT


def is_idle(region: Region) -> bool:
    """Whether capturing is useless: no capture replays, has an op, or ends in a deeper frame."""
    if region.resumption is None or len(region.entries) < _IDLE_CAPTURES:
        return False
    depth = len(region.resumption.place)
    return not any(
        x.op_count or x.calls or x.refusal or len(x.program.end or ()) > depth
        for x in region.entries
    )


def note_failed_check(region: Region, entry: Entry) -> None:
    entry.failed_checks += 1
    region.history.sizes.data_sizes_vary |= entry.program.sizes_by_data
    # A failed replay costs most of a call, so a full region stops trying one that mostly fails.
    if is_full(region) and entry.failed_checks > _MAX_FAILURES_PER_REPLAY * entry.calls:
        region.to_try = tuple(other for other in region.to_try if other is not entry)


def watch_changing_reads(breaks: Breaks, region: Region) -> None:
    """If no recent capture has replayed, make the next break at the first value that differs."""
    recent = region.entries[-_UNUSED_CAPTURES:]
    if len(recent) == _UNUSED_CAPTURES and not any(entry.calls for entry in recent):
        breaks.unsettled = recent[-1].program.conditions.guards.reads


def break_at_refusal(breaks: Breaks, outcome: Capture) -> bool:
    """Add a graph break that avoids this capture's refusal. Return whether there is one."""
    refusal, graph_break = outcome.refusal, outcome.graph_break
    if refusal is None:
        return False
    if outcome.refused_at is not None and breaks.learn(outcome.refused_at, refusal):
        return True
    if graph_break and outcome.end and refusal.reason is Reason.ESCAPING_OBJECT:
        # The open frames cannot be saved, so the whole innermost call must run natively.
        detail = f"{graph_break.detail}, and {refusal.detail}"
        return breaks.learn(outcome.end[:-1], Refusal(refusal.reason, detail, graph_break.location))
    return False


def break_at_instability(breaks: Breaks, region: Region, program: Program) -> bool:
    """Add a graph break at a check or a size that keeps changing. Return whether there is one."""
    failed = [entry.program.checks for entry in region.entries if entry.failed_checks]
    pairs = zip(failed[-1] if failed else (), program.checks, strict=False)
    place, value = next((ours for theirs, ours in pairs if ours != theirs), (None, None))
    # A branch has few outcomes, but a number that has changed once will probably change again.
    if place and (type(value) is not bool or len(failed) + 1 >= _BRANCH_PATHS):
        return _break_at(breaks, place, Reason.DATA_DEPENDENT, "this depends on a tensor's values")
    for place, specialization in program.specializations.items():
        values = region.specialized.setdefault(key_of(place), set())
        values.add(specialization.value)
        if len(values) >= _SPECIALIZATIONS:
            reason = Reason.UNSUPPORTED_OP if specialization.is_in_op else Reason.TOO_MANY_CAPTURES
            detail = "this needs the value of a size that keeps changing"
            return _break_at(breaks, place, reason, detail)
    return False


def _break_at(breaks: Breaks, place: Place, reason: Reason, detail: str) -> bool:
    location = Location(place[-1][0].co_filename, line_at(place))
    return breaks.learn(place, Refusal(reason, detail, location))
