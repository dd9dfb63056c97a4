"""The captures that compiled callables with one outline and equal options share.

Each callable tries only its own captures. It looks here when they all miss, and takes over one
whose guards hold.
"""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from firstlight.capture.capture import History
from firstlight.capture.privacy import Privacy
from firstlight.interpreter.breaks.frames import Key
from firstlight.interpreter.breaks.regions import Breaks
from firstlight.interpreter.state.records import Expect
from firstlight.interpreter.state.values import is_immutable_class
from firstlight.program.recording import Program
from firstlight.runtime.account import Cost
from firstlight.runtime.build import Compiler
from firstlight.runtime.replay import Replay

_SHELF_SIZE = 32  # captures of one region
_KEPT_FAMILIES = 8  # that may have no callable left, as between two folds of a cross-validation
_KEPT_REGIONS = 512  # of one family, whose callables may each run new code
_HISTORY_LENGTH = 256  # captures
# Generating Python for the guards takes as long as it saves in a few hundred calls.
_FEW_GUARDS, _CALLS_FOR_FEW, _CALLS_FOR_MANY = 1000, 8, 512

Value = TypeVar("Value")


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
        has_few_guards = len(program.conditions.guards) <= _FEW_GUARDS
        self.calls_until_hot = _CALLS_FOR_FEW if has_few_guards else _CALLS_FOR_MANY
        self.first_calls = 0  # the first few replays of each callable
        self._is_private = recording is None or privacy.is_private(recording)
        self._replay: weakref.ref[Replay] | None = None
        self._kept: Replay | None = None
        # Shelves must not keep a local class alive, as it may hold a model. Only the collector
        # frees a class, so a cycle lets such a capture be shared for just as long.
        self.has_local_class = not _has_only_global_classes(program)
        self._cycle = self if self.has_local_class else None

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
        self._references: list[weakref.ref[Captured]] = []
        self._owned: list[Captured] = []

    @property
    def captures(self) -> list[Captured]:
        return [captured for reference in self._references if (captured := reference())]

    def add(self, captured: Captured) -> None:
        self._hold([captured, *self._without(captured)[: _SHELF_SIZE - 1]])

    def remove(self, captured: Captured) -> None:
        self._hold(self._without(captured))

    def _without(self, captured: Captured) -> list[Captured]:
        return [other for other in self.captures if other is not captured]

    def _hold(self, captures: list[Captured]) -> None:
        self._owned = [captured for captured in captures if not captured.has_local_class]
        self._references = list(map(weakref.ref, captures))


class Family:
    """What the callables of one outline and equal options have in common."""

    def __init__(self, compiler: Compiler) -> None:
        self.users: weakref.WeakSet[object] = weakref.WeakSet()  # one for each live callable
        self.idle_callables = 0  # that have missed since a capture was last replayed by a new one
        self.has_warned = False
        self._shelves: dict[Key, Shelf] = {}  # by the region's place
        self._histories: dict[Key, _CountedHistory] = {}
        self._compiler = compiler  # This keeps the id of the user's backend from being reused.
        # A backend of the user's is not kept alive either, except by a cycle.
        self._cycle = self if type(compiler.backend_key) is int else None

    def shelf(self, region: Key) -> Shelf:
        return _get(self._shelves, region, Shelf(), _KEPT_REGIONS)

    def history_for_capture(self, region: Key) -> History:
        """Both sides of a branch share one. It grows with each capture, so it starts again."""
        counted = _get(self._histories, region[:-1], _CountedHistory(), _KEPT_REGIONS)
        if counted.length >= _HISTORY_LENGTH:
            counted.history, counted.length = History(), 0
        counted.length += 1
        return counted.history

    def keep_for_later(self) -> None:
        if self._cycle is None:
            _kept.pop(self, None)
            _get(_kept, self, self, _KEPT_FAMILIES)


@dataclass
class _CountedHistory:
    history: History = field(default_factory=History)
    length: int = 0


def _get(items: dict[Any, Value], key: Hashable, default: Value, size: int) -> Value:
    """Like ``setdefault``, for a dict that keeps only its newest items."""
    value = items.setdefault(key, default)
    for old in list(items)[:-size]:
        items.pop(old, None)
    return value


_families: weakref.WeakValueDictionary[Hashable, Family] = weakref.WeakValueDictionary()
_kept: dict[Family, Family] = {}  # the least recently used first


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
