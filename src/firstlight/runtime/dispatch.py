"""Decides for each call of a compiled callable: replay, capture, or run eagerly."""

from __future__ import annotations

import sys
import types
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from firstlight.capture import ambient
from firstlight.capture.recording import Conditions, Recording, capture
from firstlight.diagnostics import (
    CaptureError,
    CheckFailedError,
    FallbackWarning,
    Location,
    Phases,
    Reason,
    Refusal,
    UnsupportedError,
    counters,
    is_strict,
    log,
)
from firstlight.interpreter.machine import SUPPORTED_VERSIONS
from firstlight.interpreter.numbers import History
from firstlight.interpreter.rules import Model
from firstlight.runtime import building, stances
from firstlight.runtime.building import Compiler
from firstlight.runtime.replay import Replay

MAX_CAPTURES = 16
_MANY_TENSORS = 300  # fewer do not repay building the native guard

# How the interpreter calls the wrappers that the API hands out.
OVERRIDES: dict[types.CodeType, Model] = {}
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


@dataclass(eq=False)
class Entry:
    """One capture: when it applies, and what to do then."""

    conditions: Conditions
    cause: str | None  # why the capture before it did not serve
    phases: Phases
    recording: Recording | None
    refusal: Refusal | None
    op_count: int = 0
    replay: Replay | None = None
    calls: int = 0
    failed_checks: int = 0


@dataclass(eq=False)
class Dispatcher:
    compiler: Compiler
    fullgraph: bool
    name: str
    origin: Location
    entries: list[Entry] = field(default_factory=list)  # in the order of capture
    standing_refusals: dict[Refusal, int] = field(default_factory=dict)  # of no entry, with counts
    _to_try: tuple[Entry, ...] = ()  # those that replay first, the latest used at the front
    _history: History = field(default_factory=dict)
    _has_set_up: bool = False
    _has_warned: bool = False

    def __post_init__(self) -> None:
        _dispatchers.add(self)

    def call(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        counters.calls += 1
        state = ambient.snapshot()
        for entry in self._to_try:
            if entry.conditions.state != state:
                continue
            match = entry.conditions.match(target, args, kwargs)
            if match is None:
                continue
            replay = entry.replay or self._build(entry)
            if replay is None:
                assert entry.refusal is not None
                entry.calls += 1
                return self._run_eagerly(entry.refusal, target, args, kwargs)
            try:
                values, seeds = replay.compute(*match)
            except CheckFailedError:
                self._note_failed_check(entry)
                continue
            except Exception as error:
                failure = error
                break
            entry.calls += 1
            counters.replays += 1
            if entry.calls == 1 and len(match[1]) >= _MANY_TENSORS and replay.is_native:
                _guard_in_bulk(entry, match[1])
            if entry is not self._to_try[0]:
                self._order(entry)
            return replay.commit(match[0], values, seeds)
        else:
            return self._capture(state, target, args, kwargs)
        return self._after_failure(entry, failure, target, args, kwargs)

    def forget(self) -> None:
        self.entries, self.standing_refusals, self._to_try = [], {}, ()
        self._history, self._has_set_up, self._has_warned = {}, False, False

    def build_pending(self) -> None:
        for entry in self._to_try:
            replay = entry.replay or self._build(entry)
            for segment in replay.segments if replay else ():
                segment.build()

    def _order(self, first: Entry) -> None:
        others = [entry for entry in self._to_try if entry is not first]
        self._to_try = tuple(sorted((first, *others), key=lambda entry: entry.refusal is not None))

    def _note_failed_check(self, entry: Entry) -> None:
        entry.failed_checks += 1
        # Each try costs most of a call, so a graph that keeps failing goes once no other can come.
        if len(self.entries) >= MAX_CAPTURES and entry.failed_checks > 4 * entry.calls:
            self._to_try = tuple(other for other in self._to_try if other is not entry)

    def _build(self, entry: Entry) -> Replay | None:
        def work() -> None:
            recording, state = entry.recording, entry.conditions.state
            if recording is not None:
                entry.replay = Replay(recording, state, self.compiler, entry.phases)
                entry.recording = None

        try:
            if entry.recording is not None:
                building.exclusively(work)
        except UnsupportedError as error:
            self._give_up(entry, error.refusal)
        except Exception as error:
            self._fault(entry, error)
        return entry.replay

    def _give_up(self, entry: Entry, refusal: Refusal) -> None:
        entry.refusal, entry.recording, entry.replay = refusal, None, None
        self._order(entry)

    def _fault(self, entry: Entry, error: Exception) -> None:
        refusal = Refusal(Reason.COMPILER_FAULT, f"the compiler raised {error!r}", self.origin)
        self._give_up(entry, refusal)
        self._report_fault(refusal, error)

    def _report_fault(self, refusal: Refusal, error: Exception | None) -> None:
        if self.fullgraph or is_strict():
            raise CaptureError(refusal) from error
        self._warn(refusal)

    def _after_failure(
        self, entry: Entry, failure: Exception, target: Any, args: _Args, kwargs: _Kwargs
    ) -> Any:
        """An op failed and nothing was changed. Eager raises the true error, or we are wrong."""
        counters.eager_calls += 1
        result = target(*args, **kwargs)
        if not _is_op_error(failure):
            self._fault(entry, failure)
        return result

    def _capture(self, state: ambient.Ambient, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        if not stances.may_capture(self.name, lambda: self._cause(state, target, args, kwargs)):
            counters.eager_calls += 1
            return target(*args, **kwargs)
        refusal = self._obstacle(state, target, args, kwargs)
        if refusal is not None:
            self.standing_refusals[refusal] = self.standing_refusals.get(refusal, 0) + 1
            return self._run_eagerly(refusal, target, args, kwargs)

        cause = self._cause(state, target, args, kwargs)
        log("captures", lambda: f"{self.name}: {cause or 'first call'}")
        history = self._history if self.compiler.lets_numbers_vary else None
        spares_memory = self.compiler.memory_budget < 1
        options = spares_memory, history, not self._has_set_up
        outcome = capture(target, args, kwargs, OVERRIDES, self.origin, *options)
        self._has_set_up |= outcome.was_set_up
        if outcome.recording is None and not outcome.was_set_up:
            counters.eager_calls += 1
        else:
            counters.captures += 1
        if outcome.error is not None:
            _reraise(outcome)
        if outcome.conditions is not None:
            entry = Entry(
                outcome.conditions, cause, outcome.phases, outcome.recording, outcome.refusal
            )
            entry.op_count = len(outcome.recording.graph.nodes) if outcome.recording else 0
            self.entries.append(entry)
            self._order(entry)
        if outcome.refusal is not None:
            log("captures", lambda: f"{self.name} runs eagerly: {outcome.refusal}")
            if outcome.refusal.reason is Reason.COMPILER_FAULT:
                self._report_fault(outcome.refusal, outcome.fault)
            elif self.fullgraph:
                raise CaptureError(outcome.refusal)
        if outcome.is_undone:
            counters.calls -= 1
            return self.call(target, args, kwargs)
        return outcome.result

    def _obstacle(self, state: ambient.Ambient, *roots: Any) -> Refusal | None:
        if sys.version_info[:2] not in SUPPORTED_VERSIONS:
            version = "{}.{}".format(*sys.version_info)
            return Refusal(Reason.PLATFORM, f"Python {version} is not supported", self.origin)
        if state.interception is not None:
            return Refusal(Reason.TORCH_STATE, f"{state.interception} is on", self.origin)
        if len(self.entries) >= MAX_CAPTURES:
            detail = f"{MAX_CAPTURES} captures were made, the last because {self.entries[-1].cause}"
            return Refusal(Reason.TOO_MANY_CAPTURES, detail, self.origin)
        return None

    def _cause(self, state: ambient.Ambient, *roots: Any) -> str | None:
        return self._to_try[0].conditions.mismatch(state, *roots) if self._to_try else None

    def _run_eagerly(self, refusal: Refusal, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        if self.fullgraph:
            raise CaptureError(refusal)
        counters.eager_calls += 1
        self._warn(refusal)
        return target(*args, **kwargs)

    def _warn(self, refusal: Refusal) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"firstlight: {self.name} runs eagerly. {refusal}"
            warnings.warn_explicit(message, FallbackWarning, *refusal.location)


def _guard_in_bulk(entry: Entry, tensors: Any) -> None:
    from firstlight.runtime.bulk_guard import in_bulk

    with entry.phases.timing("guards"):
        entry.conditions.passes = in_bulk(entry.conditions.tensor_check, tensors)


def _is_op_error(error: Exception) -> bool:
    """Whether the program may have caught this error from an op, as it would in eager."""
    return isinstance(error, IndexError) or type(error).__module__.startswith("torch")


def _reraise(outcome: Any) -> None:
    error, outcome.error = outcome.error, None
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context


def for_each_dispatcher(action: Callable[[Dispatcher], None]) -> None:
    for dispatcher in list(_dispatchers):
        action(dispatcher)
