"""The captures that a compiled callable keeps, by region: the code between two graph breaks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from firstlight.capture.capture import History
from firstlight.diagnostics import Reason, Refusal
from firstlight.interpreter.breaks.frames import Key
from firstlight.interpreter.breaks.regions import Breaks, Resumption
from firstlight.interpreter.frame import Place
from firstlight.program.recording import Mismatch, Program
from firstlight.program.torch_state import TorchState
from firstlight.runtime.replay import Replay


class Cause(NamedTuple):
    """Why no earlier capture matched a call."""

    mismatch: Mismatch
    text: str

    def __str__(self) -> str:
        return self.text


class Entry:
    """One captured program, and what has become of it: a replay or a refusal."""

    def __init__(self, program: Program, refusal: Refusal | None, cause: Cause | None) -> None:
        if refusal is not None and refusal.reason is Reason.ESCAPING_OBJECT:
            refusal = program.graph_break or refusal  # the graph break made the object escape
        self.program, self.refusal, self.cause = program, refusal, cause
        self.replay: Replay | None = None
        self.calls = self.failed_checks = 0
        # These are computed now because the recording is dropped once the replay is built.
        recording = program.recording
        self.op_count = len(recording.graph.nodes) if recording else 0
        writes_inputs = program.conditions.tensor_check.watches_memory
        self.has_effects = writes_inputs or bool(recording and recording.effect_count)


@dataclass(eq=False)
class Region:
    resumption: Resumption | None = None  # None for the region that a call starts with
    entries: list[Entry] = field(default_factory=list)  # in capture order
    to_try: tuple[Entry, ...] = ()  # most recently used first, and refused ones last
    history: History = field(default_factory=History)
    specialized: dict[Key, set[int]] = field(default_factory=dict)  # size values, by instruction

    def put_first(self, first: Entry) -> None:
        entries = first, *[entry for entry in self.to_try if entry is not first]
        self.to_try = tuple(sorted(entries, key=lambda entry: entry.refusal is not None))

    def refuse(self, entry: Entry, refusal: Refusal) -> None:
        """Make the calls that match an entry run eagerly."""
        entry.refusal, entry.program.recording, entry.replay = refusal, None, None
        self.put_first(entry)

    def miss_cause(self, state: TorchState, roots: Any, shows_numbers: bool) -> Cause | None:
        """Describe the failing guard of the entry that passes the most guards."""
        mismatches = []
        for entry in self.to_try:
            entry.program.conditions.guards.messages.shows_numbers = shows_numbers
            mismatches.append(entry.program.conditions.mismatch(state, *roots))
        if not mismatches:
            return None
        mismatch, describe = max(mismatches, key=lambda pair: pair[0])
        return Cause(mismatch, describe())


class Cache:
    def __init__(self, allows_breaks: bool) -> None:
        self.entries: list[Entry] = []  # of all regions, in capture order
        self.start = Region()
        self.breaks = Breaks() if allows_breaks else None
        self._resumed: dict[Key, Region] = {}  # by the place where each starts

    @property
    def regions(self) -> list[Region]:
        return [self.start, *self._resumed.values()]

    def is_break(self, key: Key) -> bool:
        return self.breaks is not None and key in self.breaks.causes

    def region_at(self, key: Key, place: Place) -> Region:
        if key not in self._resumed:
            self._resumed[key] = Region(Resumption(place))
        return self._resumed[key]

    def add(self, region: Region, entry: Entry) -> None:
        region.entries.append(entry)
        self.entries.append(entry)
        region.put_first(entry)

    def clear(self, region: Region) -> None:
        self.entries[:] = [entry for entry in self.entries if entry not in region.entries]
        region.entries, region.to_try, region.specialized = [], (), {}

    def forbid_breaks(self) -> None:
        """Keep only captures of whole calls. A call that needs a graph break now runs eagerly."""
        whole = [entry for entry in self.start.entries if entry.program.graph_break is None]
        self.start = Region(entries=whole, to_try=tuple(whole), history=self.start.history)
        self._resumed, self.breaks, self.entries[:] = {}, None, whole
