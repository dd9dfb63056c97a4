"""What a compiled callable keeps: for each region, the captures that were made of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from firstlight.capture import ambient
from firstlight.capture.recording import Conditions, Recording
from firstlight.diagnostics import Phases, Refusal
from firstlight.interpreter.numbers import History
from firstlight.interpreter.regions import Resumption
from firstlight.interpreter.suspension import Place
from firstlight.runtime.replay import Replay

MAX_CAPTURES = 16  # of one region


@dataclass(eq=False)
class Entry:
    """One capture: when it applies, and what to do then."""

    conditions: Conditions
    cause: str | None  # why the capture before it did not serve
    phases: Phases
    recording: Recording | None
    refusal: Refusal | None
    split: Refusal | None  # why it ends before the call does
    checks: list[Any]  # the place and the outcome of each check on a tensor's values
    end: Place | None = None
    op_count: int = 0
    replay: Replay | None = None
    calls: int = 0
    failed_checks: int = 0


@dataclass(eq=False)
class Region:
    resumption: Resumption | None = None  # None for the region that a call starts with
    entries: list[Entry] = field(default_factory=list)  # in the order of capture
    to_try: tuple[Entry, ...] = ()  # those that replay first, the latest used at the front
    history: History = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        return len(self.entries) >= MAX_CAPTURES

    @property
    def is_idle(self) -> bool:
        """Whether its captures are in vain: none replays, runs an op, or ends in a deeper frame."""
        if self.resumption is None or len(self.entries) < 3:
            return False
        depth = len(self.resumption.place)
        return not any(
            entry.op_count or entry.refusal or entry.calls or len(entry.end or ()) > depth
            for entry in self.entries
        )

    def put_first(self, first: Entry) -> None:
        others = [entry for entry in self.to_try if entry is not first]
        self.to_try = tuple(sorted((first, *others), key=lambda entry: entry.refusal is not None))

    def note_failed_check(self, entry: Entry) -> None:
        entry.failed_checks += 1
        # Each try costs most of a call, so a graph that keeps failing goes once no other can come.
        if self.is_full and entry.failed_checks > 4 * entry.calls:
            self.to_try = tuple(other for other in self.to_try if other is not entry)

    def why_none_serves(self, state: ambient.Ambient, *roots: Any) -> str | None:
        return self.to_try[0].conditions.mismatch(state, *roots) if self.to_try else None

    def wavering_check(self, newest: Entry) -> Any:
        """Once values have led several ways, the place of the check at which the last two part."""
        failed = [entry for entry in self.entries if entry.failed_checks]
        if len(failed) < 3:
            return None
        pairs = zip(failed[-1].checks, newest.checks, strict=False)
        return next((ours[0] for theirs, ours in pairs if ours != theirs), None)
