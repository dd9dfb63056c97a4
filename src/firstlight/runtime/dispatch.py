"""Decides for each call of a compiled callable: replay, capture, or run eagerly."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
import weakref
from collections import Counter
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
from firstlight.interpreter.breaks.frames import Suspension, key_of, restore_iterators
from firstlight.interpreter.breaks.regions import Breaker, Breaks, Resumption
from firstlight.interpreter.calls import Interpreter
from firstlight.interpreter.decoding import SUPPORTED_VERSIONS
from firstlight.interpreter.machine import Args, Kwargs, Model
from firstlight.interpreter.native import faults, signals, tracebacks
from firstlight.interpreter.native.catch_warnings import catching_warnings
from firstlight.ir import rng
from firstlight.program.recording import Capture
from firstlight.program.torch_state import TorchState, snapshot, with_python_warnings
from firstlight.runtime import policy, races, stances
from firstlight.runtime.build import Compiler, exclusively
from firstlight.runtime.cache import Cache, Cause, Entry, Region
from firstlight.runtime.interrupts import Interrupts
from firstlight.runtime.replay import Replay

# A graph break for one of these reasons does not count as running tensor ops eagerly.
_WITHOUT_OPS = {Reason.OPAQUE_CALL, Reason.OPAQUE_OBJECT, Reason.HIDDEN_CALLBACK}
_WITHOUT_OPS |= {Reason.UNSUPPORTED_CODE, Reason.DATA_DEPENDENT, Reason.ESCAPING_OBJECT}
_WITHOUT_OPS |= {Reason.TOO_MANY_CAPTURES}
_CALLS_UNTIL_HOT, _FEW_GUARDS = 8, 1000  # when it pays to generate Python for the guards
_MANY_TENSORS = 300  # when it pays to build the native tensor guard

# The interpreter's models of wrapper functions, by code or by torch's file and function name.
OVERRIDES: dict[Any, Model] = {}
dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
_Roots = tuple[Any, Args, Kwargs]  # a callable and its arguments


class Dispatcher:
    def __init__(self, compiler: Compiler, fullgraph: bool, name: str, origin: Location) -> None:
        self.compiler, self.fullgraph, self.name, self.origin = compiler, fullgraph, name, origin
        self._privacy = Privacy()  # outlives a reset, as do the numbers read from tensors
        self.forget()
        dispatchers.add(self)

    def forget(self) -> None:
        self.standing_refusals = Counter[Refusal]()  # those that belong to no entry
        self._cache = Cache(allows_breaks=not self.fullgraph)
        self.entries = self._cache.entries
        self._backoff = policy.Backoff()
        self._has_set_up = self._has_warned = False
        self._interrupted_captures = 0  # consecutive ones

    def build_pending(self) -> None:
        with _torch.DisableFunctions():
            for region in self._cache.regions:
                for entry in region.to_try:
                    replay = entry.replay or self._build(region, entry)
                    for segment in replay.segments if replay else ():
                        segment.build()

    def call(self, target: Any, args: Args, kwargs: Kwargs) -> Any:
        counters.calls += 1
        if self._backoff.calls_to_skip > 0:
            self._backoff.calls_to_skip -= 1
            counters.eager_calls += 1
            return target(*args, **kwargs)
        state, interrupts = snapshot(), Interrupts()
        try:
            result = self._run(self._cache.start, state, interrupts, (target, args, kwargs))
            return self._resume(result, interrupts) if type(result) is Suspension else result
        except BaseException as error:
            rng.rewind_spare()
            if interrupts.has_struck or faults.is_interruption(error):
                interrupts.restore(state, error)
            raise
        finally:
            if interrupts.is_engaged:
                try:
                    interrupts.disengage()
                finally:
                    if interrupts.is_engaged:  # a restored signal handler has raised
                        interrupts.disengage()

    def _resume(self, result: Any, interrupts: Interrupts) -> Any:
        """Alternately run a graph break and the region after it, until the call returns."""
        interrupts.hold()
        vm, cache, region = Interpreter(host=None), self._cache, self._cache.start
        stepper = vm.breaker = Breaker(vm, Breaks(), lambda: True)
        credit = policy.FREE_REGIONS * policy.OPS_PER_REGION
        captures_before, ran_ops = counters.captures, False
        while type(result) is Suspension:
            if result.has_saved_iterators:
                restore_iterators(result)
            if interrupts.is_pending:
                result = _deliver_signals(stepper, result, interrupts)
                continue
            if result.is_before_break or cache.is_break(key := key_of(result.place)):
                ran_ops |= self._note_break(region)
                result = interrupts.during(stepper.step, result)
                continue
            region = cache.region_at(key, result.place)
            assert region.resumption is not None
            if credit < 0:
                cache.forbid_breaks()
            if cache.breaks is None:
                counters.eager_calls += 1
                return interrupts.during(region.resumption, *result.values)
            if policy.is_idle(region) and (newest := region.entries[-1:]):
                result = interrupts.during(stepper.step_to, newest[0].program.end, result)
                continue
            state = snapshot()
            result = self._run(region, state, interrupts, (region.resumption, result.values, {}))
            credit += (tried[0].op_count if (tried := region.to_try) else 0) - policy.OPS_PER_REGION
        if ran_ops and counters.captures == captures_before:
            counters.eager_calls += 1
        return result

    def _note_break(self, region: Region) -> bool:
        """Return whether the region's graph break runs tensor ops, and warn if unintended."""
        cause = tried[0].program.graph_break if (tried := region.to_try) else None
        if cause is None or cause.reason in _WITHOUT_OPS:
            return False
        if cause.reason is not Reason.DISABLED:
            self._warn(cause, "part of ")
        return True

    def _run(self, region: Region, state: TorchState, interrupts: Interrupts, roots: _Roots) -> Any:
        """Replay the first entry that matches. Failing that, capture or run eagerly."""
        # Another thread may drop a region's captures at any time, so each list is read once.
        failed, refusal, has_raced, to_try = None, None, False, region.to_try
        with _torch.DisableFunctions():  # the graph already has the ops of `__torch_function__`
            for entry in to_try:
                conditions = entry.program.conditions
                if conditions.state is not state and conditions.state != state:
                    continue
                match = conditions.match(*roots)
                if match is None:
                    continue
                if entry.has_effects or entry.replay is None:
                    interrupts.hold()
                replay = entry.replay or self._build(region, entry)
                if replay is None:
                    refusal = entry.refusal
                    entry.calls += 1
                    break
                try:
                    if entry.program.warns:  # the effects repeat the ops' warnings
                        values = catching_warnings([], with_python_warnings, replay.compute, *match)
                    else:
                        values = replay.compute(*match)
                except CheckFailedError:
                    policy.note_failed_check(region, entry)
                    continue
                except Exception as error:
                    signals.reraise_if_asynchronous(error)
                    failed = entry, error.with_traceback(None)  # a traceback would hold tensors
                    continue
                if conditions.guards.can_go_stale and threading.active_count() > 1:
                    match = races.refreshed(conditions, replay, match, roots)
                    if match is None:
                        has_raced = True
                        break
                if rng.spare:
                    rng.rewind_spare()
                entry.calls += 1
                self._backoff.misses = 0
                if entry.op_count or not (entry.program.graph_break or region.resumption):
                    counters.replays += 1
                if entry.calls <= _CALLS_UNTIL_HOT:
                    self._optimize_guards(entry, replay, match[1])
                if entry is not to_try[0] and entry in region.to_try:
                    region.put_first(entry)
                return replay.commit(match[0], values)
        match = values = None  # or these would keep objects alive that the program drops
        rng.rewind_spare()
        interrupts.hold()
        if has_raced:  # this depends on timing, so it is no error under `fullgraph`
            detail = "another thread has changed what the call reads and then writes"
            self.standing_refusals[Refusal(Reason.OPAQUE_OBJECT, detail, self.origin)] += 1
            return _run_eagerly(interrupts, roots)
        if refusal is None:
            why = functools.partial(self._miss_cause, region, state, roots)
            if not stances.may_capture(self.name, why):
                return _run_eagerly(interrupts, roots)
            refusal = self._refuse_capture(region, state)
        if refusal is None:
            return self._capture(region, state, failed, interrupts, roots)
        if self.fullgraph:
            raise CaptureError(refusal)
        self._privacy.note_eager_call()
        self._warn(refusal)
        return _run_eagerly(interrupts, roots)

    def _optimize_guards(self, entry: Entry, replay: Replay, tensors: Any) -> None:
        conditions, timing = entry.program.conditions, entry.program.phases.timing
        if entry.calls == _CALLS_UNTIL_HOT and len(conditions.guards) <= _FEW_GUARDS:
            with timing("guards"):
                conditions.guards.generate_check()
        # With `background=True`, no call may wait for LLVM.
        if entry.calls == 1 and len(tensors) >= _MANY_TENSORS and not self.compiler.background:
            with timing("guards"):
                executable = replay.program.program
                conditions.passes = executable.bulk_guard(conditions.tensor_check, tensors)

    def _build(self, region: Region, entry: Entry) -> Replay | None:
        program = entry.program

        def work() -> None:
            if (recording := program.recording) is not None:
                is_private = self._privacy.is_private(recording)
                compiler = self.compiler.private() if is_private else self.compiler
                entry.replay = Replay(recording, program.conditions.state, compiler, program.phases)
                program.recording = None

        try:
            if program.recording is not None:
                exclusively(work)
        except UnsupportedError as error:
            region.refuse(entry, error.refusal)
        except Exception as error:
            signals.reraise_if_asynchronous(error)
            self._fault(region, entry, error)
        return entry.replay

    def _fault(self, region: Region, entry: Entry, error: Exception) -> None:
        detail = f"the compiler raised {faults.describe_error(error)}"
        refusal = Refusal(Reason.COMPILER_FAULT, detail, self.origin)
        region.refuse(entry, refusal)
        self._report_fault(refusal, error)

    def _report_fault(self, refusal: Refusal, error: Exception | None) -> None:
        if self.fullgraph or is_strict():
            raise CaptureError(refusal) from error
        self._warn(refusal)

    def _miss_cause(self, region: Region, state: TorchState, roots: _Roots) -> Cause | None:
        with _torch.DisableFunctions():
            return region.miss_cause(state, roots, shows_numbers=not self._privacy.may_hold_data)

    def _refuse_capture(self, region: Region, state: TorchState) -> Refusal | None:
        if sys.version_info[:2] not in SUPPORTED_VERSIONS:
            version = "{}.{}".format(*sys.version_info)
            reason, detail = Reason.PLATFORM, f"Python {version} is not supported"
        elif state.interception is not None:
            reason, detail = Reason.TORCH_STATE, f"{state.interception} is on"
        elif policy.is_full(region) and (last := region.entries[-1:]):
            reason, limit = Reason.TOO_MANY_CAPTURES, policy.RECOMPILE_LIMIT
            detail = f"{limit} captures were made, the last because {last[0].cause}"
            if region.resumption is None and not self.fullgraph:
                self._backoff.note_miss()
        else:
            return None
        refusal = Refusal(reason, detail, self.origin)
        self.standing_refusals[refusal] += 1
        return refusal

    def _capture(
        self,
        region: Region,
        state: TorchState,
        failed: tuple[Entry, Exception] | None,  # a replay in which an op has raised
        interrupts: Interrupts,
        roots: _Roots,
    ) -> Any:
        known, cause = len(region.entries), self._miss_cause(region, state, roots)
        log("captures", lambda: f"{self.name}: {cause or 'first call'}")
        if breaks := self._cache.breaks:
            policy.watch_changing_reads(breaks, region)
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
        outcome = capture(*roots, options)
        self._has_set_up |= outcome.was_set_up
        self._privacy.note_capture(outcome)
        if type(outcome.result) is Suspension:
            outcome.result.drop_copies()
        has_recorded = outcome.recording is not None or outcome.was_set_up
        # An interrupted capture is discarded, unless every capture is interrupted.
        self._interrupted_captures = self._interrupted_captures + 1 if interrupts.has_struck else 0
        is_void = 0 < self._interrupted_captures <= policy.RECOMPILE_LIMIT
        breaks = self._cache.breaks
        if is_void:
            has_recorded = False
        # An op raised in a replay but not in the real call, so the compiled code is at fault.
        elif failed is not None and outcome.recording and outcome.end == failed[0].program.end:
            self._fault(region, *failed)
        # An op that fails only on some data does not justify a graph break.
        elif not failed and breaks and policy.break_at_refusal(breaks, outcome):
            has_recorded = True
        # If another thread has added an entry meanwhile, this one is most likely a duplicate.
        elif outcome.program is not None and len(region.entries) <= known:
            self._cache.add(region, Entry(outcome.program, outcome.refusal, cause))
            if breaks and policy.break_at_instability(breaks, region, outcome.program):
                self._cache.clear(region)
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
            if outcome.graph_break is not None:  # later calls will not reach the next region
                rest = Resumption(outcome.result.place)
                return interrupts.during(rest, *outcome.result.values)
        return self._run(region, state, interrupts, roots) if outcome.is_undone else outcome.result

    def _warn(self, refusal: Refusal, share: str = "") -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"firstlight: {share}{self.name} runs eagerly. {refusal}"
            warnings.warn_explicit(message, FallbackWarning, *refusal.location)


def _run_eagerly(interrupts: Interrupts, roots: _Roots) -> Any:
    counters.eager_calls += 1
    return interrupts.during(_call, *roots)


def _call(target: Any, args: Args, kwargs: Kwargs) -> Any:
    # A resumed call must reopen its frames first, so that they can catch what a handler raises.
    if type(target) is not Resumption:
        signals.run_pending()
    return target(*args, **kwargs)


def _deliver_signals(stepper: Breaker, state: Suspension, interrupts: Interrupts) -> Any:
    """Run deferred handlers, and raise their errors in the program's frames, which can clean up."""
    try:
        interrupts.during(signals.run_pending)
    except BaseException as error:
        return interrupts.during(stepper.step, state, error)
    return state


def _reraise(outcome: Capture) -> None:
    error, outcome.error = outcome.error, None
    assert error is not None
    context = error.__context__
    tracebacks.drop_own_frames(error)
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context


def forget_all() -> None:
    for dispatcher in list(dispatchers):
        dispatcher.forget()
