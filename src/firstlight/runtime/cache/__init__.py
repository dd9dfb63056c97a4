"""The captures that a compiled callable keeps, by region: the code between two graph breaks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from firstlight.diagnostics import Location, Reason, Refusal
from firstlight.interpreter.breaks.frames import Key
from firstlight.interpreter.breaks.regions import MAX_BREAKS, Breaks, Resumption
from firstlight.interpreter.frame import Place
from firstlight.program.recording import Mismatch
from firstlight.program.torch_state import TorchState
from firstlight.program.variables import names_in
from firstlight.runtime.cache.eviction import Demand
from firstlight.runtime.cache.screens import Screen
from firstlight.runtime.cache.sharing import Captured, Family, Shelf
from firstlight.runtime.replay import Replay

_REGIONS_PER_SWEEP = 512


class Cause(NamedTuple):
    """Why no earlier capture matched a call."""

    mismatch: Mismatch
    text: str
    location: Location | None  # where the value is used, if that is known

    def __str__(self) -> str:
        return self.text


class Entry:
    """A capture in the cache of one callable, and what has become of it: a replay or a refusal."""

    def __init__(self, captured: Captured, refusal: Refusal | None, cause: Cause | None) -> None:
        program = captured.program
        if refusal is not None and refusal.reason is Reason.ESCAPING_OBJECT:
            refusal = program.graph_break or refusal  # the graph break made the object escape
        self.captured, self.program, self.refusal, self.cause = captured, program, refusal, cause
        self.conditions = program.conditions
        self.op_count, self.has_effects = captured.op_count, captured.has_effects
        self.replay: Replay | None = None
        self.claim: object = None  # on the idle arenas, once it has a replay
        self.screen = Screen(captured)
        self.calls = self.failed_checks = 0
        self.hot_work = 0.0  # that of a replay, once adding it up is all there is to note
        self.added = self.last_used = 0  # on the region's clock


@dataclass(eq=False)
class Region:
    key: Key
    shelf: Shelf
    demand: Demand
    resumption: Resumption | None = None  # None for the region that a call starts with
    entries: list[Entry] = field(default_factory=list)  # in capture order
    to_try: tuple[Entry, ...] = ()  # most recently used first, and refused ones last
    specialized: dict[Key, set[int]] = field(default_factory=dict)  # size values, by instruction
    clock: int = 0  # counts its calls
    calls_to_skip: int = 0  # These run eagerly, and try no guards.
    errors: int = 0  # consecutive captures in which the program raised
    overflow: Refusal | None = None  # why a call first found it full

    def put_first(self, first: Entry) -> None:
        entries = first, *[entry for entry in self.to_try if entry is not first]
        self.to_try = tuple(sorted(entries, key=lambda entry: entry.refusal is not None))

    def refuse(self, entry: Entry, refusal: Refusal) -> None:
        """Make the calls that match an entry run eagerly."""
        entry.refusal, entry.replay = refusal, None
        self.shelf.remove(entry.captured)
        self.put_first(entry)

    def miss_cause(self, state: TorchState, roots: Any, shows_numbers: bool) -> Cause | None:
        """Describe the failing guard of the entry that passes the most guards."""
        tried = [entry.conditions for entry in self.to_try]
        if not tried:
            return None
        failures = [(*each.mismatch(state, *roots), each.guards.messages) for each in tried]
        mismatch, describe, messages = max(failures, key=lambda failure: failure[0])
        messages.shows_numbers, messages.names = shows_numbers, names_in(roots[0], len(roots[1]))
        text = describe()
        return Cause(
            mismatch, text, messages.location if mismatch is Mismatch.PYTHON_STATE else None
        )


class Cache:
    def __init__(self, family: Family, fullgraph: bool) -> None:
        self.family = family
        family.users.add(self)
        self.entries: list[Entry] = []  # of all regions, in capture order
        self.start = Region((), family.shelf(()), Demand(backs_off=not fullgraph))
        self.breaks = None if fullgraph else Breaks()
        self.losing_calls = 0  # calls whose graph breaks did not pay, minus those whose did
        self._resumed: dict[Key, Region] = {}  # by the place where each starts
        self._swept: dict[Key, int] = {}  # the clocks of the regions that the last sweep left

    @property
    def regions(self) -> list[Region]:
        return [self.start, *self._resumed.values()]

    def cause_of_break(self, key: Key) -> Refusal | None:
        known = self.breaks.causes.get(key) if self.breaks else None
        return known[0] if known else None

    def region_at(self, key: Key, place: Place) -> Region:
        if (region := self._resumed.get(key)) is not None:
            return region
        if len(self._resumed) >= len(self._swept) + _REGIONS_PER_SWEEP:
            self._sweep()
        region = Region(key, self.family.shelf(key), Demand(backs_off=True), Resumption(place))
        return self._resumed.setdefault(key, region)

    def _sweep(self) -> None:
        """Drop the regions that no call has entered lately, such as those of edited functions."""
        for key, region in list(self._resumed.items()):
            if self._swept.get(key) == region.clock:
                self.clear(region)
                self._resumed.pop(key, None)
        self._swept = {region.key: region.clock for region in self.regions[1:]}

    def add(self, region: Region, entry: Entry) -> None:
        entry.added = entry.last_used = region.clock
        region.entries.append(entry)
        self.entries.append(entry)
        region.put_first(entry)
        if entry.refusal is None:
            region.shelf.add(entry.captured)

    def shared_match(self, region: Region, state: TorchState, roots: Any) -> Captured | None:
        """Find a capture of another callable whose guards hold, if there is one.

        A graph break may have been learned for traffic that this one lacks, so those come last.
        """
        for captured in sorted(region.shelf.captures, key=lambda each: each.breaks is not None):
            program = captured.program
            if (
                program.conditions.state == state
                and (self.breaks is not None or program.graph_break is None)
                and not any(entry.captured is captured for entry in region.entries)
                and program.conditions.match(*roots) is not None
            ):
                return captured
        return None

    def inherit_breaks(self, captured: Captured) -> None:
        """The captures of the later regions fit only if calls are cut at the same places."""
        if self.breaks is not None and captured.breaks is not None:
            for key, (cause, place) in list(captured.breaks.causes.items()):
                if key not in self.breaks.causes:
                    self.breaks.learn(place, cause)

    def note_edit(self) -> None:
        """The graph breaks of old code would in time leave no room for new ones."""
        if self.breaks is not None and len(self.breaks.causes) > MAX_BREAKS // 2:
            self.breaks = Breaks()

    def evict(self, region: Region, entry: Entry) -> None:
        region.to_try = tuple([other for other in region.to_try if other is not entry])
        region.entries = [other for other in region.entries if other is not entry]
        self.entries[:] = [other for other in self.entries if other is not entry]
        region.shelf.remove(entry.captured)

    def clear(self, region: Region) -> None:
        for entry in region.entries:
            self.evict(region, entry)
        region.specialized = {}

    def forbid_breaks(self) -> None:
        """Keep only captures of whole calls. A call that needs a graph break now runs eagerly."""
        start = self.start
        start.entries = [entry for entry in start.entries if entry.program.graph_break is None]
        start.to_try, start.specialized = tuple(start.entries), {}
        self._resumed, self.breaks, self.entries[:] = {}, None, start.entries
