"""Decides for each call of a compiled callable: replay, capture, or run eagerly."""

from __future__ import annotations

import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from firstlight import _torch
from firstlight.capture.capture import Options, capture
from firstlight.capture.privacy import Privacy
from firstlight.diagnostics import (
    CaptureError,
    CheckFailedError,
    FallbackWarning,
    Location,
    Reason,
    Refusal,
    UnsupportedError,
    counters,
    is_strict,
    log,
)
from firstlight.interpreter.breaks.frames import Suspension, key_of, revive
from firstlight.interpreter.breaks.regions import Breaker, Breaks, Resumption
from firstlight.interpreter.machine import SUPPORTED_VERSIONS, idle_machine
from firstlight.interpreter.models.rules import Model
from firstlight.interpreter.native import faults, signals, tracebacks
from firstlight.interpreter.native.catch_warnings import catching_warnings
from firstlight.ir import rng
from firstlight.program import torch_state
from firstlight.runtime import build, races, stances
from firstlight.runtime.build import Compiler
from firstlight.runtime.cache import MAX_CAPTURES, Captures, Entry, Region
from firstlight.runtime.interrupts import Interrupts
from firstlight.runtime.replay import Replay

# Entering a region costs more than a few ops save. A call cut finer than this is better left whole.
_FREE_REGIONS, _OPS_PER_REGION = 32, 4
_WITHOUT_OPS = {Reason.OPAQUE_CALL, Reason.OPAQUE_OBJECT, Reason.HIDDEN_CALLBACK}
_WITHOUT_OPS |= {Reason.UNSUPPORTED_CODE, Reason.DATA_DEPENDENT, Reason.ESCAPING_OBJECT}
_WITHOUT_OPS |= {Reason.TOO_MANY_CAPTURES}
_CALLS_UNTIL_HOT, _FEW_GUARDS = 8, 1000  # then so many guards repay being written out as Python
_UNSETTLED = 4  # captures in a row that never replay, after which their cause becomes a break
_LONGEST_REST = 1024  # in calls
_UNDONE = object()  # what a capture gives if it has left no trace, and the call is still to be made
_MANY_TENSORS = 300  # fewer do not repay building the native guard

# How the interpreter calls the wrappers that the API hands out.
OVERRIDES: dict[types.CodeType, Model] = {}
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]
_Roots = tuple[Any, _Args, _Kwargs]  # a callable and its arguments


@dataclass(eq=False)
class Dispatcher:
    compiler: Compiler
    fullgraph: bool
    name: str
    origin: Location
    standing_refusals: dict[Refusal, int] = field(default_factory=dict)  # of no entry, with counts

    def __post_init__(self) -> None:
        _dispatchers.add(self)
        self._privacy = Privacy()  # the program's objects keep their numbers across a reset
        self.forget()

    def forget(self) -> None:
        self.standing_refusals = {}
        self._captures = Captures(may_split=not self.fullgraph)
        self._has_set_up = self._has_warned = False
        self._interrupted_captures = 0  # in a row
        self._misses = self._rest = 0  # calls past the capture limit, and those to run unchecked

    @property
    def entries(self) -> list[Entry]:
        return self._captures.entries

    def build_pending(self) -> None:
        with _torch.DisableFunctions():
            for region in self._captures.regions:
                for entry in region.to_try:
                    replay = entry.replay or self._build(region, entry)
                    for segment in replay.segments if replay else ():
                        segment.build()

    def call(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        counters.calls += 1
        if self._rest > 0:
            self._rest -= 1
            counters.eager_calls += 1
            return target(*args, **kwargs)
        state, interrupts = torch_state.snapshot(), Interrupts()
        try:
            result = self._run(self._captures.start, state, interrupts, (target, args, kwargs))
            return self._go_on(result, interrupts) if type(result) is Suspension else result
        except BaseException as error:
            rng.rewind_spare()
            if interrupts.has_struck or faults.is_interruption(error):
                interrupts.put_back(state, error)
            raise
        finally:
            if interrupts.is_engaged:
                try:
                    interrupts.disengage()
                finally:
                    if interrupts.is_engaged:  # a handler that was back in place has raised
                        interrupts.disengage()

    def _go_on(self, result: Any, interrupts: Interrupts) -> Any:
        """Run the break and the region after it, by turns, until the call returns."""
        interrupts.hold()
        vm, captures, region = idle_machine(), self._captures, self._captures.start
        stepper = vm.breaker = Breaker(vm, Breaks(), lambda: True)
        credit, recorded, ran_ops = _FREE_REGIONS * _OPS_PER_REGION, counters.captures, False
        while type(result) is Suspension:
            if result.has_recipes:
                revive(result)
            if interrupts.is_pending:
                result = _interrupted(stepper, result, interrupts)
                continue
            if result.is_before_break or captures.is_break(key := key_of(result.place)):
                ran_ops |= self._note_break(region)
                result = interrupts.during(stepper.step, result)
                continue
            region = captures.region_at(key, result.place)
            assert region.resumption is not None
            if credit < 0:
                captures.stop_splitting()
            if captures.breaks is None:
                counters.eager_calls += 1
                return interrupts.during(region.resumption, *result.values)
            if region.is_idle and (newest := region.entries[-1:]):
                result = interrupts.during(stepper.step_to, newest[0].end, result)
                continue
            state = torch_state.snapshot()
            result = self._run(region, state, interrupts, (region.resumption, result.values, {}))
            credit += (tried[0].op_count if (tried := region.to_try) else 0) - _OPS_PER_REGION
        if ran_ops and counters.captures == recorded:
            counters.eager_calls += 1
        return result

    def _note_break(self, region: Region) -> bool:
        """Whether the break that ended this region runs tensor ops. If unasked, that is said."""
        cause = tried[0].graph_break if (tried := region.to_try) else None
        if cause is None or cause.reason in _WITHOUT_OPS:
            return False
        if cause.reason is not Reason.DISABLED:
            self._warn(cause, "part of ")
        return True

    def _run(
        self, region: Region, state: torch_state.TorchState, interrupts: Interrupts, roots: _Roots
    ) -> Any:
        # Another thread may drop a region's captures at any time, so each list is read once.
        failed, refusal, has_raced, to_try = None, None, False, region.to_try
        with _torch.DisableFunctions():  # a graph holds what the overrides did
            for entry in to_try:
                conditions = entry.conditions
                if conditions.state is not state and conditions.state != state:
                    continue
                match = conditions.match(*roots)
                if match is None:
                    continue
                if entry.has_effects or entry.recording is not None:
                    interrupts.hold()
                replay = entry.replay or self._build(region, entry)
                if replay is None:
                    refusal = entry.refusal
                    entry.calls += 1
                    break
                try:
                    if entry.warns:
                        computed = catching_warnings(
                            [], torch_state.with_python_warnings, replay.compute, *match
                        )
                    else:
                        computed = replay.compute(*match)
                except CheckFailedError:
                    region.note_failed_check(entry)
                    continue
                except Exception as error:
                    signals.reraise_if_asynchronous(error)
                    failed = entry, error.with_traceback(None)  # which would hold the tensors
                    continue
                if conditions.guards.can_go_stale and threading.active_count() > 1:
                    match = races.refreshed(conditions, replay, match, roots)
                    if match is None:
                        has_raced = True
                        break
                if rng.spare:
                    rng.rewind_spare()
                entry.calls += 1
                self._misses = 0
                if entry.op_count or (entry.graph_break is None and region.resumption is None):
                    counters.replays += 1
                if entry.calls <= _CALLS_UNTIL_HOT:
                    self._quicken_guards(entry, replay, match[1])
                if entry is not to_try[0] and entry in region.to_try:
                    region.put_first(entry)
                return replay.commit(match[0], computed)
        match = computed = None  # or these would outlive the program's last reference
        rng.rewind_spare()
        interrupts.hold()
        if refusal is not None:
            return self._run_eagerly(refusal, interrupts, roots)
        if has_raced:
            return self._run_after_race(interrupts, roots)
        result = self._capture(region, state, failed, interrupts, roots)
        return self._run(region, state, interrupts, roots) if result is _UNDONE else result

    def _quicken_guards(self, entry: Entry, replay: Replay, tensors: Any) -> None:
        conditions = entry.conditions
        if entry.calls == _CALLS_UNTIL_HOT and len(conditions.guards) <= _FEW_GUARDS:
            with entry.phases.timing("guards"):
                conditions.guards.straighten()
        # In the background no call may wait for LLVM.
        is_bulky = len(tensors) >= _MANY_TENSORS and replay.is_native
        if entry.calls == 1 and is_bulky and not self.compiler.background:
            from firstlight.backends.cpu.tensor_guard import in_bulk

            with entry.phases.timing("guards"):
                conditions.passes = in_bulk(conditions.tensor_check, tensors)

    def _build(self, region: Region, entry: Entry) -> Replay | None:
        def work() -> None:
            recording, state = entry.recording, entry.conditions.state
            if recording is not None:
                is_private = self._privacy.is_private(recording)
                compiler = self.compiler.private() if is_private else self.compiler
                entry.replay = Replay(recording, state, compiler, entry.phases)
                entry.recording = None

        try:
            if entry.recording is not None:
                build.exclusively(work)
        except UnsupportedError as error:
            self._give_up(region, entry, error.refusal)
        except Exception as error:
            signals.reraise_if_asynchronous(error)
            self._fault(region, entry, error)
        return entry.replay

    def _give_up(self, region: Region, entry: Entry, refusal: Refusal) -> None:
        entry.refusal, entry.recording, entry.replay = refusal, None, None
        region.put_first(entry)

    def _fault(self, region: Region, entry: Entry, error: Exception) -> None:
        detail = f"the compiler raised {faults.describe_error(error)}"
        refusal = Refusal(Reason.COMPILER_FAULT, detail, self.origin)
        self._give_up(region, entry, refusal)
        self._report_fault(refusal, error)

    def _report_fault(self, refusal: Refusal, error: Exception | None) -> None:
        if self.fullgraph or is_strict():
            raise CaptureError(refusal) from error
        self._warn(refusal)

    def _capture(
        self,
        region: Region,
        state: torch_state.TorchState,
        failed: tuple[Entry, Exception] | None,
        interrupts: Interrupts,
        roots: _Roots,
    ) -> Any:
        """``failed`` is a replay in which an op raised. Unless it raises here too, we are wrong."""
        (target, args, kwargs), known = roots, len(region.entries)

        def why() -> str | None:
            shows_numbers = not self._privacy.may_hold_data
            return region.why_none_serves(state, *roots, shows_numbers=shows_numbers)

        if not stances.may_capture(self.name, why):
            counters.eager_calls += 1
            return interrupts.during(_call, *roots)
        refusal = self._obstacle(region, state)
        if refusal is not None:
            self.standing_refusals[refusal] = self.standing_refusals.get(refusal, 0) + 1
            if refusal.reason is Reason.TOO_MANY_CAPTURES and region.resumption is None:
                self._note_miss()
            return self._run_eagerly(refusal, interrupts, roots)

        with _torch.DisableFunctions():
            cause = why()
        log("captures", lambda: f"{self.name}: {cause or 'first call'}")
        recent, breaks = region.entries[-_UNSETTLED:], self._captures.breaks
        if breaks and len(recent) == _UNSETTLED and not any(entry.calls for entry in recent):
            breaks.unsettled = recent[-1].conditions.guards.reads
        options = Options(
            OVERRIDES,
            self.origin,
            spares_memory=self.compiler.memory_budget < 1 and failed is None,
            skips_set_up=not self._has_set_up,
            breaks=breaks,
            on_overflow=None if self.fullgraph else self._warn,
            history=region.history,
            variation=self.compiler.variation,
            privacy=self._privacy,
            signals=interrupts,
        )
        outcome = capture(target, args, kwargs, options)
        self._has_set_up |= outcome.was_set_up
        self._privacy.note_capture(outcome)
        if type(outcome.result) is Suspension:
            outcome.result.drop_copies()
        has_recorded = outcome.recording is not None or outcome.was_set_up
        # An interrupt says nothing about later calls, unless it comes every time.
        self._interrupted_captures = self._interrupted_captures + 1 if interrupts.has_struck else 0
        is_void = 0 < self._interrupted_captures <= MAX_CAPTURES
        if is_void:
            has_recorded = False
        elif failed is not None and outcome.recording and outcome.end == failed[0].end:
            self._fault(region, *failed)
        # An op that fails on some data only is no cause for a break.
        elif outcome.error is None and failed is None and self._captures.learn_from(outcome):
            has_recorded = True
        # What another thread has kept meanwhile is most likely the same, and captures are few.
        elif outcome.conditions is not None and len(region.entries) <= known:
            self._captures.keep(region, outcome, cause)
        counters.captures += has_recorded
        counters.eager_calls += not has_recorded
        if outcome.error is not None:
            _reraise(outcome)

        if outcome.refusal is not None:
            log("captures", lambda: f"{self.name} runs eagerly: {outcome.refusal}")
            if outcome.refusal.reason is Reason.COMPILER_FAULT and not is_void:
                self._report_fault(outcome.refusal, outcome.fault)
            elif self.fullgraph and not is_void:
                raise CaptureError(outcome.refusal)
            if outcome.graph_break is not None:  # no later call comes this way to the next region
                rest = Resumption(outcome.result.place, idle_machine)
                return interrupts.during(rest, *outcome.result.values)
        return _UNDONE if outcome.is_undone else outcome.result

    def _note_miss(self) -> None:
        """While no capture fits call after call, the guards are tried ever more rarely."""
        self._misses += 1
        if self._misses > MAX_CAPTURES and not self.fullgraph:
            self._rest = min(2 ** (self._misses - MAX_CAPTURES), _LONGEST_REST)
            self._misses = min(self._misses, MAX_CAPTURES + _LONGEST_REST.bit_length())

    def _obstacle(self, region: Region, state: torch_state.TorchState) -> Refusal | None:
        if sys.version_info[:2] not in SUPPORTED_VERSIONS:
            version = "{}.{}".format(*sys.version_info)
            return Refusal(Reason.PLATFORM, f"Python {version} is not supported", self.origin)
        if state.interception is not None:
            return Refusal(Reason.TORCH_STATE, f"{state.interception} is on", self.origin)
        if region.is_full and (newest := region.entries[-1:]):
            detail = f"{MAX_CAPTURES} captures were made, the last because {newest[0].cause}"
            return Refusal(Reason.TOO_MANY_CAPTURES, detail, self.origin)
        return None

    def _run_eagerly(self, refusal: Refusal, interrupts: Interrupts, roots: _Roots) -> Any:
        if self.fullgraph:
            raise CaptureError(refusal)
        counters.eager_calls += 1
        self._privacy.note_eager_call()
        self._warn(refusal)
        return interrupts.during(_call, *roots)

    def _run_after_race(self, interrupts: Interrupts, roots: _Roots) -> Any:
        """This is no error under ``fullgraph``, as only chance decides which calls it strikes."""
        detail = "another thread has changed what the call reads and then writes"
        refusal = Refusal(Reason.OPAQUE_OBJECT, detail, self.origin)
        self.standing_refusals[refusal] = self.standing_refusals.get(refusal, 0) + 1
        counters.eager_calls += 1
        return interrupts.during(_call, *roots)

    def _warn(self, refusal: Refusal, share: str = "") -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"firstlight: {share}{self.name} runs eagerly. {refusal}"
            warnings.warn_explicit(message, FallbackWarning, *refusal.location)


def _call(target: Any, args: _Args, kwargs: _Kwargs) -> Any:
    if type(target) is not Resumption:  # whose frames must be open to catch what a handler raises
        signals.run_pending()
    return target(*args, **kwargs)


def _interrupted(stepper: Breaker, state: Suspension, interrupts: Interrupts) -> Any:
    """An interrupt that has waited strikes in the program's frames, which can then clean up."""
    try:
        interrupts.during(signals.run_pending)
    except BaseException as error:
        return interrupts.during(stepper.throw, state, error)
    return state


def _reraise(outcome: Any) -> None:
    error, outcome.error = outcome.error, None
    context = error.__context__
    tracebacks.drop_own_frames(error)
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context


def for_each_dispatcher(action: Callable[[Dispatcher], None]) -> None:
    for dispatcher in list(_dispatchers):
        action(dispatcher)
