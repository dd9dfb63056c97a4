"""Decides for each call of a compiled callable: replay, capture, or run eagerly."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections import Counter
from typing import Any

from firstlight import _torch
from firstlight.capture.capture import Options, capture
from firstlight.capture.privacy import Privacy
from firstlight.diagnostics import (
    CaptureError,
    CheckFailedError,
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
from firstlight.runtime import breaking, policy, races, stances, turns
from firstlight.runtime.account import Account, Cost, cost_of
from firstlight.runtime.build import Compiler, exclusively, is_out_of_memory
from firstlight.runtime.cache import Cache, Cause, Entry, Region
from firstlight.runtime.interrupts import Interrupts
from firstlight.runtime.outline import outline
from firstlight.runtime.replay import Replay
from firstlight.runtime.sharing import Captured, family_of, forget_families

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
_Failed = tuple[Entry, Exception] | None  # a replay in which an op has raised
_RACE = Reason.OPAQUE_OBJECT, "another thread has changed what the call reads and then writes"
_NO_MEMORY = Reason.PLATFORM, "the compiled call ran out of memory"
_BUSY = Reason.TOO_MANY_CAPTURES, "another thread is still capturing it"
_FORBIDDEN = Reason.TORCH_STATE, "the stance, or the limit for a method, allows no capture"
_FRUITLESS = Reason.TOO_MANY_CAPTURES, "its captures raise, or it is compiled anew for each call"


class Dispatcher:
    def __init__(
        self, target: Any, compiler: Compiler, fullgraph: bool, name: str, origin: Location
    ) -> None:
        self._outline = outline(target)
        self.compiler, self.fullgraph, self.name, self.origin = compiler, fullgraph, name, origin
        self._privacy = Privacy()  # outlives a reset, as do the numbers read from tensors
        self.account = Account(name, origin)
        self.forget()
        dispatchers.add(self)

    def forget(self) -> None:
        self.standing_refusals = Counter[Refusal]()  # those that belong to no entry
        self._cache = Cache(family_of(self._outline, self.compiler, self.fullgraph), self.fullgraph)
        self.entries, self._start = self._cache.entries, self._cache.start
        self.account.forget()
        self._has_set_up = False
        self._unlucky_captures = 0  # consecutive ones

    def build_pending(self) -> None:
        with _torch.DisableFunctions():
            for region in self._cache.regions:
                for entry in region.to_try:
                    replay = entry.replay or self._build(region, entry)
                    for segment in replay.segments if replay else ():
                        segment.build()

    def call(self, target: Any, args: Args, kwargs: Kwargs) -> Any:
        counters.calls += 1
        start = self._start
        if start.calls_to_skip > 0:
            start.calls_to_skip -= 1
            counters.eager_calls += 1
            self.account.repeat_eager_run()
            return target(*args, **kwargs)
        state, interrupts = snapshot(), Interrupts()
        try:
            result = self._run(start, state, interrupts, (target, args, kwargs))
            if type(result) is Suspension:
                result = self._resume(result, interrupts)
            if interrupts.is_engaged:  # It is not in a plain replay, which must stay quick.
                self.account.end_call()
            return result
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
        captures_before, ran_ops, ops = counters.captures, False, _latest_ops(region)
        cause = None  # of the latest graph break
        while type(result) is Suspension:
            if result.has_saved_iterators:
                restore_iterators(result)
            if interrupts.is_pending:
                result = _deliver_signals(stepper, result, interrupts)
                continue
            learned = (
                None
                if result.is_before_break
                else cache.cause_of_break(key := key_of(result.place))
            )
            if result.is_before_break or learned:
                cause = learned or _latest_break(region) or cause
                ran_ops |= cause is not None and cause.reason not in _WITHOUT_OPS
                with self.account.at_break(cause):
                    result = interrupts.during(stepper.step, result)
                continue
            region = cache.region_at(key, result.place)
            assert region.resumption is not None
            if credit < -policy.MAX_OVERDRAFT:
                cache.forbid_breaks()
            if region.calls_to_skip > 0 and ops < policy.OPS_WORTH_A_BREAK:
                cache.start.calls_to_skip, region.calls_to_skip = region.calls_to_skip, 1
            if cache.breaks is None or region.calls_to_skip > 0:
                region.calls_to_skip -= 1
                counters.eager_calls += 1
                rest = region.overflow or cause or Refusal(*_FORBIDDEN, self.origin)
                with self.account.eagerly(rest):
                    return interrupts.during(region.resumption, *result.values)
            if policy.is_idle(region) and (newest := region.entries[-1:]):
                with self.account.at_break(cause):
                    result = interrupts.during(stepper.step_to, newest[0].program.end, result)
                continue
            state = snapshot()
            result = self._run(region, state, interrupts, (region.resumption, result.values, {}))
            ops += (latest := _latest_ops(region))
            credit += latest - policy.OPS_PER_REGION
        if credit < 0:
            cache.forbid_breaks()
        if ran_ops and counters.captures == captures_before:
            counters.eager_calls += 1
        return result

    def _run(self, region: Region, state: TorchState, interrupts: Interrupts, roots: _Roots) -> Any:
        """Replay the first entry that matches. Failing that, capture or run eagerly."""
        # Another thread may drop a region's captures at any time, so each list is read once.
        failed, refusal, mishap, to_try = None, None, None, region.to_try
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
                    refusal, mishap = entry.refusal, None if entry.refusal else _NO_MEMORY
                    entry.calls += refusal is not None
                    entry.last_used = region.clock = region.clock + 1
                    break
                try:
                    if entry.program.warns:  # the effects repeat the ops' warnings
                        values = catching_warnings([], with_python_warnings, replay.compute, *match)
                    else:
                        values = replay.compute(*match)
                except CheckFailedError:
                    policy.note_failed_check(region, entry, self._is_full(region))
                    continue
                except Exception as error:
                    signals.reraise_if_asynchronous(error)
                    if is_out_of_memory(error):
                        mishap = _NO_MEMORY
                        break
                    failed = entry, error.with_traceback(None)  # a traceback would hold tensors
                    continue
                if conditions.guards.can_go_stale and threading.active_count() > 1:
                    match = races.refreshed(conditions, replay, match, roots)
                    if match is None:
                        mishap = _RACE
                        break
                if rng.spare:
                    rng.rewind_spare()
                entry.calls += 1
                entry.last_used = region.clock = region.clock + 1
                self.account.note_replay(replay, entry.captured.cost)
                if entry.op_count or not (entry.program.graph_break or region.resumption):
                    counters.replays += 1
                if entry.calls <= _CALLS_UNTIL_HOT:
                    self._warm_up(entry.captured, replay, match[1])
                if entry is not to_try[0] and entry in region.to_try:
                    region.put_first(entry)
                return replay.commit(match[0], values)
        match = values = None  # or these would keep objects alive that the program drops
        rng.rewind_spare()
        interrupts.hold()
        if mishap is not None:  # this depends on the moment, so it is no error under `fullgraph`
            self.standing_refusals[refusal := Refusal(*mishap, self.origin)] += 1
            return self._run_eagerly(refusal, interrupts, roots)
        if refusal is not None:
            return self._refuse(region, refusal, interrupts, roots)
        return self._miss(region, to_try, state, failed, interrupts, roots)

    def _miss(
        self,
        region: Region,
        tried: tuple[Entry, ...],
        state: TorchState,
        failed: _Failed,
        interrupts: Interrupts,
        roots: _Roots,
    ) -> Any:
        """Wait for another thread's capture, share another callable's, capture, or run eagerly."""
        is_full = self._is_full(region)
        if not is_full and (turn := turns.of_another_thread(region.shelf)):
            if not interrupts.during(turn.wait):
                return self._run_eagerly(Refusal(*_BUSY, self.origin), interrupts, roots)
            return self._run(region, state, interrupts, roots)
        if not is_full and self._adopt(region, state, roots):
            return self._run(region, state, interrupts, roots)
        why = functools.partial(self._miss_cause, region, state, roots)
        if not stances.may_capture(self.name, why):
            return self._run_eagerly(Refusal(*_FORBIDDEN, self.origin), interrupts, roots)
        region.clock += 1
        if refusal := self._refuse_capture(region, state, roots):
            self.standing_refusals[refusal] += 1
            return self._refuse(region, refusal, interrupts, roots)
        if not self.fullgraph and self._is_fruitless(region):
            result = self._run_eagerly(Refusal(*_FRUITLESS, self.origin), interrupts, roots)
            region.errors = min(region.errors, policy.MAX_FRUITLESS - 1)
            return result
        turn, outcome = turns.Turn(region.shelf), None
        try:
            if turn.begin() and set(region.to_try) <= set(tried):
                outcome = self._capture(region, state, failed, interrupts, roots, turn, is_full)
        finally:
            turn.end()
        if outcome is not None and outcome.error is not None:
            _reraise(outcome)
        if outcome is None or outcome.is_undone:
            return self._run(region, state, interrupts, roots)
        if outcome.refusal is not None and outcome.graph_break is not None:
            # Later calls will not reach the next region.
            return interrupts.during(Resumption(outcome.result.place), *outcome.result.values)
        return outcome.result

    def _refuse(
        self, region: Region, refusal: Refusal, interrupts: Interrupts, roots: _Roots
    ) -> Any:
        if self.fullgraph:
            raise CaptureError(refusal)
        self._privacy.note_eager_call()
        if region.resumption is None:
            self.account.warn(refusal)
        elif refusal is region.overflow:  # For any other cause, the region's share decides.
            self.account.warn(refusal, "part of {} runs eagerly")
        return self._run_eagerly(refusal, interrupts, roots)

    def _run_eagerly(self, refusal: Refusal, interrupts: Interrupts, roots: _Roots) -> Any:
        counters.eager_calls += 1
        with self.account.eagerly(refusal):
            return interrupts.during(_call, *roots)

    def _is_full(self, region: Region) -> bool:
        return len(region.entries) >= self.compiler.recompile_limit

    def _is_fruitless(self, region: Region) -> bool:
        """Whether captures keep raising, or keep coming from callables that are called once."""
        family, is_new = self._cache.family, region.resumption is None and region.clock == 1
        family.idle_callables += is_new
        if is_new and family.idle_callables == 4 * policy.MAX_FRUITLESS:
            detail = "it is compiled anew for each call, and no two calls can share a capture"
            self.account.warn(Refusal(Reason.TOO_MANY_CAPTURES, detail, self.origin))
        return max(region.errors, is_new * family.idle_callables - 1) >= policy.MAX_FRUITLESS

    def _adopt(self, region: Region, state: TorchState, roots: _Roots) -> bool:
        with _torch.DisableFunctions():
            captured = self._cache.shared_match(region, state, roots)
        if captured is not None:
            self._privacy.may_hold_data |= captured.may_hold_data
            self._cache.add(region, Entry(captured, None, self._miss_cause(region, state, roots)))
            self._cache.family.keep_for_later()
        return captured is not None

    def _warm_up(self, captured: Captured, replay: Replay, tensors: Any) -> None:
        """Speed up the guards of a capture that is in use."""
        self._cache.family.idle_callables = 0
        captured.first_calls += 1
        conditions, timing = captured.program.conditions, captured.program.phases.timing
        if captured.first_calls == _CALLS_UNTIL_HOT and len(conditions.guards) <= _FEW_GUARDS:
            with timing("guards"):
                conditions.guards.generate_check()
        # With `background=True`, no call may wait for LLVM.
        is_bulky = len(tensors) >= _MANY_TENSORS and not self.compiler.background
        if captured.first_calls == 1 and is_bulky:
            with timing("guards"):
                executable = replay.program.program
                conditions.passes = executable.bulk_guard(conditions.tensor_check, tensors)

    def _build(self, region: Region, entry: Entry) -> Replay | None:
        """If memory runs out, there is neither a replay nor a refusal, and a later call tries."""
        try:
            if entry.refusal is None:
                entry.replay = exclusively(lambda: entry.captured.build(self.compiler))
        except UnsupportedError as error:
            region.refuse(entry, error.refusal)
        except Exception as error:
            signals.reraise_if_asynchronous(error)
            if not is_out_of_memory(error):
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
        self.account.warn(refusal)

    def _miss_cause(self, region: Region, state: TorchState, roots: _Roots) -> Cause | None:
        with _torch.DisableFunctions():
            return region.miss_cause(state, roots, shows_numbers=not self._privacy.may_hold_data)

    def _refuse_capture(self, region: Region, state: TorchState, roots: _Roots) -> Refusal | None:
        if sys.version_info[:2] not in SUPPORTED_VERSIONS:
            version = "{}.{}".format(*sys.version_info)
            return Refusal(Reason.PLATFORM, f"Python {version} is not supported", self.origin)
        if state.interception is not None:
            return Refusal(Reason.TORCH_STATE, f"{state.interception} is on", self.origin)
        with _torch.DisableFunctions():
            if not self._is_full(region) or policy.make_room(self._cache, region, state, roots):
                return None
        if region.overflow is None:
            cause = self._miss_cause(region, state, roots) or region.entries[-1].cause
            made = f"{self.compiler.recompile_limit} captures were made"
            what = f"{made}, which is the recompile_limit, and another is needed"
            region.overflow = self.account.unsettled(what, cause)
        return region.overflow

    def _capture(
        self,
        region: Region,
        state: TorchState,
        failed: _Failed,
        interrupts: Interrupts,
        roots: _Roots,
        turn: turns.Turn,
        recurs: bool,  # whether such a call has been seen before
    ) -> Capture:
        known, cause = set(region.entries), self._miss_cause(region, state, roots)
        log("captures", lambda: f"{self.name}: {cause or 'first call'}")
        breaks, history = self._cache.breaks, self._cache.family.history_for_capture(region.key)
        with _torch.DisableFunctions():
            if breaks and not recurs and not policy.is_edited(region, state, roots):
                breaking.watch_changing_reads(breaks, region)
        history.sizes.data_sizes_vary |= any(
            entry.failed_checks and entry.program.sizes_by_data for entry in region.entries
        )
        options = Options(
            OVERRIDES,
            self.origin,
            spares_memory=self.compiler.memory_budget < 1 and failed is None,
            skips_set_up=not self._has_set_up,
            breaks=breaks,
            on_overflow=None if self.fullgraph else self.account.warn,
            on_refusal=turn.end,
            history=history,
            variation=stances.variation_for(self.compiler.variation, *roots[1:]),
            privacy=self._privacy,
            signals=interrupts,
        )
        outcome = capture(*roots, options)
        outcome.refusal = self.account.named(outcome.refusal, cause)
        self.account.note_capture(region, cost := cost_of(outcome.recording), cause)
        self._has_set_up |= outcome.was_set_up
        self._privacy.note_capture(outcome)
        self._cache.family.note_capture(outcome)
        if type(outcome.result) is Suspension:
            outcome.result.drop_copies()
        region.errors = region.errors + 1 if outcome.error is not None else 0
        # A capture that is interrupted or runs out of memory is discarded, unless all of them are.
        is_unlucky = interrupts.has_struck or is_out_of_memory(outcome.fault)
        self._unlucky_captures = self._unlucky_captures + 1 if is_unlucky else 0
        is_void = 0 < self._unlucky_captures <= policy.MAX_FRUITLESS
        has_recorded = not is_void and self._keep(region, outcome, cost, cause, failed, known)
        counters.captures += has_recorded
        counters.eager_calls += not has_recorded
        if outcome.refusal is not None and outcome.error is None:
            log("captures", lambda: f"{self.name} runs eagerly: {outcome.refusal}")
            if outcome.refusal.reason is Reason.COMPILER_FAULT and not is_void:
                self._report_fault(outcome.refusal, outcome.fault)
            elif self.fullgraph and not is_void:
                raise CaptureError(outcome.refusal)
        return outcome

    def _keep(
        self,
        region: Region,
        outcome: Capture,
        cost: Cost,
        cause: Cause | None,
        failed: _Failed,
        known: set[Entry],
    ) -> bool:
        """Keep a capture, or what it has taught. Return whether it counts as one."""
        breaks, program = self._cache.breaks, outcome.program
        # An op raised in a replay but not in the real call, so the compiled code is at fault.
        if failed is not None and outcome.recording and outcome.end == failed[0].program.end:
            self._fault(region, *failed)
        # An op that fails only on some data does not justify a graph break.
        elif not failed and breaks and breaking.break_at_refusal(breaks, outcome):
            return True
        # If another thread has added an entry meanwhile, this one is most likely a duplicate.
        elif program is not None and known.issuperset(region.entries):
            captured = Captured(program, cost, self._privacy)
            self._cache.add(region, Entry(captured, outcome.refusal, cause))
            if breaks and breaking.break_at_instability(breaks, region, program):
                self._cache.clear(region)
        return outcome.refusal is None and (program is not None or outcome.was_set_up)


def _latest_ops(region: Region) -> int:
    return tried[0].op_count if (tried := region.to_try) else 0


def _latest_break(region: Region) -> Refusal | None:
    return tried[0].program.graph_break if (tried := region.to_try) else None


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
    forget_families()
    for dispatcher in list(dispatchers):
        dispatcher.forget()
