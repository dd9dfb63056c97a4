"""The captures that compiled callables with one outline and equal options share.

Each callable tries only its own captures. It looks here when they all miss, and takes over one
whose guards hold.
"""

from __future__ import annotations

import collections
import sys
import types
import weakref
from collections.abc import Hashable
from typing import Any

from firstlight.capture.capture import History
from firstlight.capture.privacy import Privacy
from firstlight.interpreter.breaks.frames import Key
from firstlight.interpreter.breaks.regions import Breaks
from firstlight.interpreter.state.records import Expect
from firstlight.interpreter.state.values import is_immutable_class
from firstlight.program.recording import Capture, Program
from firstlight.runtime.account import Cost
from firstlight.runtime.build import Compiler
from firstlight.runtime.replay import Replay

_SHELF_SIZE = 32  # captures of one region
_KEPT_FAMILIES = 8  # that may have no callable left, as between two folds of a cross-validation
_HISTORY_LENGTH = 256  # captures


class Captured:
    """One capture, and its replay for as long as a callable uses that."""

    def __init__(
        self, program: Program, cost: Cost, privacy: Privacy, breaks: Breaks | None
    ) -> None:
        recording = program.recording
        self.program, self.recording, self.cost = program, recording, cost
        self.op_count = len(recording.graph.nodes) if recording else 0
        writes_inputs = program.conditions.tensor_check.watches_memory
        self.has_effects = writes_inputs or bool(recording and recording.effect_count)
        self.breaks = breaks if program.graph_break else None  # those that its callable learns
        self.may_hold_data = privacy.may_hold_data
        self.first_calls = 0  # the first few replays of each callable
        self._is_private = recording is None or privacy.is_private(recording)
        self._replay: weakref.ref[Replay] | None = None
        self._kept: Replay | None = None

    def build(self, compiler: Compiler) -> Replay:
        """Kernels are freed with their last callable, unless they were needed again after that."""
        replay = self._replay() if self._replay else None
        if replay is None:
            assert self.recording is not None
            program, compiler = self.program, compiler.private() if self._is_private else compiler
            replay = Replay(self.recording, program.conditions.state, compiler, program.phases)
            self._kept = replay if self._replay else None
            self._replay, program.recording = weakref.ref(replay), None
        return replay


class Shelf:
    """The latest captures of one region, the newest first."""

    def __init__(self) -> None:
        self.captures: tuple[Captured, ...] = ()

    def add(self, captured: Captured) -> None:
        self.remove(captured)
        self.captures = (captured, *self.captures[: _SHELF_SIZE - 1])

    def remove(self, captured: Captured) -> None:
        self.captures = tuple([other for other in self.captures if other is not captured])


class Family:
    def __init__(self, compiler: Compiler) -> None:
        self.shelves = collections.defaultdict[Key, Shelf](Shelf)  # by the region's place
        self.idle_callables = 0  # that have missed since a capture was last replayed by a new one
        self._histories: dict[Key, tuple[History, int]] = {}  # each with its number of captures
        self._compiler = compiler  # This keeps the id of the user's backend from being reused.
        self._cycle: Family | None = None

    def history_for_capture(self, region: Key) -> History:
        """Both sides of a branch share one. It grows with each capture, so it starts again."""
        history, length = self._histories.get(region[:-1], (History(), 0))
        if length >= _HISTORY_LENGTH:
            history, length = History(), 0
        self._histories[region[:-1]] = history, length + 1
        return history

    def forget_region(self, region: Key) -> None:
        self.shelves.pop(region, None)
        self._histories.pop(region[:-1], None)

    def note_capture(self, outcome: Capture) -> None:
        """A family must not keep a local class or a backend of the user's alive.

        Only the collector frees a class, so a cycle lets such a family last just as long.
        """
        has_local_class = outcome.program and not _has_only_global_classes(outcome.program)
        if has_local_class or outcome.error is not None or type(self._compiler.backend_key) is int:
            self._cycle = self
        self.keep_for_later()

    def keep_for_later(self) -> None:
        _kept.pop(self, None)
        if self._cycle is None:
            _kept[self] = None
        for old in list(_kept)[:-_KEPT_FAMILIES]:
            _kept.pop(old, None)


_families: weakref.WeakValueDictionary[Hashable, Family] = weakref.WeakValueDictionary()
_kept: dict[Family, None] = {}  # the least recently used first


def family_of(outline: int, compiler: Compiler, fullgraph: bool) -> Family:
    key = outline, fullgraph, compiler.key
    return _families.get(key) or _families.setdefault(key, Family(compiler))


def forget_families() -> None:
    _families.clear()
    _kept.clear()


def _has_only_global_classes(program: Program) -> bool:
    classes: dict[int, type] = {}
    for read in program.conditions.guards.reads:
        expected: Any = read.expected if read.expect is Expect.CONSTANT else read.expected.kind
        for value in expected if type(expected) is tuple else (expected,):
            if issubclass(type(value), type):
                classes[id(value)] = value
    return all(map(_is_global, classes.values()))


def _is_global(cls: type) -> bool:
    """Whether the class lives on anyway, as a module holds it by its name or as its type."""
    holder: Any = sys.modules.get(vars(cls).get("__module__", ""))
    for name in vars(type)["__qualname__"].__get__(cls).split("."):
        holder = getattr(holder, "__dict__", {}).get(name)
    is_built_in = is_immutable_class(cls) or "__module__" not in vars(cls)
    return holder is cls or is_built_in or issubclass(cls, types.ModuleType)
