"""What a compiled callable keeps: for each region, the captures that were made of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from firstlight.capture.capture import History
from firstlight.diagnostics import Location, Phases, Reason, Refusal
from firstlight.interpreter.breaks.frames import Key, Place, key_of, line_at
from firstlight.interpreter.breaks.regions import Breaks, Resumption
from firstlight.interpreter.machine import idle_machine
from firstlight.program import torch_state
from firstlight.program.recording import Capture, Conditions, Recording, Specialization
from firstlight.runtime.replay import Replay

MAX_CAPTURES = 16  # of one region
_PINS_UNTIL_BREAK = 3


@dataclass(eq=False)
class Entry:
    """One capture: when it applies, and what to do then."""

    conditions: Conditions
    cause: str | None  # why the capture before it did not serve
    phases: Phases
    recording: Recording | None
    refusal: Refusal | None
    graph_break: Refusal | None  # why it ends before the call does
    checks: list[Any]  # the place and the outcome of each check on a tensor's values
    end: Place | None = None
    op_count: int = 0
    warns: bool = False  # its effects repeat what its ops warn of, so those are to keep quiet
    has_effects: bool = False  # on tensors or on Python objects
    sizes_by_data: bool = False  # whether the size of some op's result depends on values
    replay: Replay | None = None
    calls: int = 0
    failed_checks: int = 0


@dataclass(eq=False)
class Region:
    resumption: Resumption | None = None  # None for the region that a call starts with
    entries: list[Entry] = field(default_factory=list)  # in the order of capture
    to_try: tuple[Entry, ...] = ()  # those that replay first, the latest used at the front
    history: History = field(default_factory=History)
    specialized: dict[Key, set[int]] = field(default_factory=dict)  # the sizes fixed at each place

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
        self.history.sizes.data_sizes_vary |= entry.sizes_by_data
        # Each try costs most of a call, so a graph that keeps failing goes once no other can come.
        if self.is_full and entry.failed_checks > 4 * entry.calls:
            self.to_try = tuple(other for other in self.to_try if other is not entry)

    def why_none_serves(
        self, state: torch_state.TorchState, *roots: Any, shows_numbers: bool
    ) -> str | None:
        """By the capture that comes nearest."""
        for entry in self.to_try:
            entry.conditions.guards.messages.shows_numbers = shows_numbers
        mismatches = [entry.conditions.mismatch(state, *roots) for entry in self.to_try]
        return max(mismatches, key=lambda mismatch: mismatch[0])[1]() if mismatches else None

    def wavering_check(self, newest: Entry) -> Any:
        """Once values have led several ways, the check at which the last two part."""
        failed = [entry for entry in self.entries if entry.failed_checks]
        pairs = zip(failed[-1].checks if failed else (), newest.checks, strict=False)
        place, outcome = next((ours for theirs, ours in pairs if ours != theirs), (None, None))
        # A branch has two ways. A number that has changed once is likely to go on changing.
        if not place or (type(outcome) is bool and len(failed) < 3):
            return None
        return place, Reason.DATA_DEPENDENT, "a tensor's values decide the way"

    def wavering_pin(self, specializations: dict[Place, Specialization]) -> Any:
        """A place that needs the value of a size, once it has had several."""
        for place, specialize in specializations.items():
            values = self.specialized.setdefault(key_of(place), set())
            values.add(specialize.value)
            if len(values) >= _PINS_UNTIL_BREAK:
                reason = Reason.UNSUPPORTED_OP if specialize.is_in_op else Reason.TOO_MANY_CAPTURES
                return place, reason, "this needs the value of a size that keeps changing"
        return None


class Captures:
    """All the regions of one callable, and the breaks between them."""

    def __init__(self, may_split: bool) -> None:
        self.entries: list[Entry] = []  # of all regions, in the order of capture
        self.start = Region()
        self.breaks = Breaks() if may_split else None
        self._later: dict[Key, Region] = {}  # by where they start

    @property
    def regions(self) -> list[Region]:
        return [self.start, *self._later.values()]

    def is_break(self, key: Key) -> bool:
        return self.breaks is not None and key in self.breaks.causes

    def region_at(self, key: Key, place: Place) -> Region:
        if key not in self._later:
            self._later[key] = Region(Resumption(place, idle_machine))
        return self._later[key]

    def stop_splitting(self) -> None:
        whole = [entry for entry in self.start.entries if entry.graph_break is None]
        self.start = Region(entries=whole, to_try=tuple(whole), history=self.start.history)
        self._later, self.breaks, self.entries[:] = {}, None, whole

    def learn_from(self, outcome: Capture) -> bool:
        """Whether a new break lets the next capture do better."""
        breaks, refusal, graph_break = self.breaks, outcome.refusal, outcome.graph_break
        if breaks is None or refusal is None:
            return False
        if outcome.spoiled_at is not None and breaks.learn(outcome.spoiled_at, refusal):
            return True
        if graph_break and outcome.end and refusal.reason is Reason.ESCAPING_OBJECT:
            # These frames cannot be saved, so all of the innermost call must run natively.
            detail = f"{graph_break.detail}, and {refusal.detail}"
            return breaks.learn(
                outcome.end[:-1], Refusal(refusal.reason, detail, graph_break.location)
            )
        return False

    def keep(self, region: Region, outcome: Capture, cause: str | None) -> None:
        assert outcome.conditions is not None
        recording, refusal = outcome.recording, outcome.refusal
        if refusal is not None and refusal.reason is Reason.ESCAPING_OBJECT:
            refusal = outcome.graph_break or refusal
        entry = Entry(
            outcome.conditions,
            cause,
            outcome.phases,
            recording,
            refusal,
            outcome.graph_break,
            outcome.checks,
            outcome.end,
            op_count=len(recording.graph.nodes) if recording else 0,
            warns=outcome.warns,
            has_effects=outcome.conditions.tensor_check.watches_memory
            or bool(recording and recording.effect_count),
            sizes_by_data=outcome.sizes_by_data,
        )
        wavering = region.wavering_check(entry) or region.wavering_pin(outcome.specializations)
        region.entries.append(entry)
        self.entries.append(entry)
        region.put_first(entry)
        if wavering and self.breaks is not None:
            place, reason, detail = wavering
            location = Location(place[-1][0].co_filename, line_at(place))
            if self.breaks.learn(place, Refusal(reason, detail, location)):
                self.entries[:] = [x for x in self.entries if x not in region.entries]
                region.entries, region.to_try, region.specialized = [], (), {}
