"""Decides for each call of a compiled callable: replay, capture, or run eagerly."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import Counter
from typing import Any

from firstlight import _torch
from firstlight.diagnostics import (
    CaptureError,
    CheckFailedError,
    Location,
    Reason,
    Refusal,
    counters,
)
from firstlight.interpreter.breaks.frames import Suspension, key_of, restore_iterators
from firstlight.interpreter.breaks.regions import Breaker, Breaks, Resumption, run_to_end
from firstlight.interpreter.calls import Interpreter
from firstlight.interpreter.machine import Args, Kwargs, Model
from firstlight.interpreter.native import faults, signals, tracebacks
from firstlight.interpreter.native.catch_warnings import catching_warnings
from firstlight.ir import rng
from firstlight.program.recording import Capture
from firstlight.program.torch_state import TorchState, snapshot, with_python_warnings
from firstlight.runtime import meter, policy, races, stances, turns
from firstlight.runtime.account import BUSY, Account
from firstlight.runtime.build import Compiler, is_out_of_memory
from firstlight.runtime.cache import Entry, Region
from firstlight.runtime.cache.outline import outline
from firstlight.runtime.cache.sharing import Captured, forget_families
from firstlight.runtime.capturer import Capturer, Failed, Roots
from firstlight.runtime.interrupts import Interrupts
from firstlight.runtime.replay import Replay

# A graph break for one of these reasons does not count as running tensor ops eagerly.
_WITHOUT_OPS = {Reason.OPAQUE_CALL, Reason.OPAQUE_OBJECT, Reason.HIDDEN_CALLBACK}
_WITHOUT_OPS |= {Reason.UNSUPPORTED_CODE, Reason.DATA_DEPENDENT, Reason.ESCAPING_OBJECT}
_WITHOUT_OPS |= {Reason.TOO_MANY_CAPTURES}
_MANY_CAPTURES = 3  # when it pays to screen calls before the guards
_MANY_TENSORS = 300  # when it pays to build the native tensor guard
_MAX_WAITS = 32  # of one call, as other threads may never stop capturing

# The interpreter's models of wrapper functions, by code or by torch's file and function name.
OVERRIDES: dict[Any, Model] = {}
dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
_RACE = Reason.OPAQUE_OBJECT, "another thread has changed what the call reads and then writes"
_NO_MEMORY = Reason.PLATFORM, "the compiled call ran out of memory"
_FORBIDDEN = Reason.TORCH_STATE, "the stance, or the limit for a method, allows no capture"
_FRUITLESS = Reason.TOO_MANY_CAPTURES, "its captures raise, or it is compiled anew for each call"


class Dispatcher:
    def __init__(
        self, target: Any, compiler: Compiler, fullgraph: bool, name: str, origin: Location
    ) -> None:
        self._outline = outline(target)
        self.compiler, self.fullgraph, self.name, self.origin = compiler, fullgraph, name, origin
        self.account = Account(name, origin, compiler)
        self._tally = self.account.tally
        self._capturer = Capturer(compiler, fullgraph, name, origin, self.account, OVERRIDES)
        self.forget()
        dispatchers.add(self)

    def forget(self) -> None:
        self.standing_refusals = Counter[Refusal]()  # those that belong to no entry
        self._cache = self._capturer.start_cache(self._outline)
        self.entries, self._start = self._cache.entries, self._cache.start
        self.account.forget()

    def build_pending(self) -> None:
        with _torch.DisableFunctions():
            for region in self._cache.regions:
                for entry in region.to_try:
                    replay = entry.replay or self._capturer.build(region, entry)
                    for segment in replay.segments if replay else ():
                        segment.build()

    def call(self, target: Any, args: Args, kwargs: Kwargs) -> Any:
        counters.calls += 1
        start, paused = self._start, meter.pause() if meter.running else None
        if start.calls_to_skip > 0:
            start.calls_to_skip -= 1
            counters.eager_calls += 1
            self.account.repeat_eager_run()
            try:
                return target(*args, **kwargs)
            finally:
                if paused is not None:
                    paused.set_paused(False)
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
            self.account.end_warm_up()
            if interrupts.has_struck or faults.is_interruption(error):
                interrupts.restore(state, error)
            raise
        finally:
            if paused is not None:
                paused.set_paused(False)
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
        captures_before, ran_ops, balance = counters.captures, False, policy.Balance(region)
        cause = None  # of the latest graph break
        while type(result) is Suspension:
            if result.has_saved_iterators:
                restore_iterators(result)
            if result.eager_block is not None:
                result = _finish_eagerly(result, interrupts)
                break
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
                balance.add_break(cause)
                with self.account.at_break(cause):
                    result = interrupts.during(stepper.step, result)
                continue
            region = cache.region_at(key, result.place)
            assert region.resumption is not None
            if balance.is_hopeless:
                cache.forbid_breaks()
            if region.calls_to_skip > 0 and not balance.has_gained:
                cache.start.calls_to_skip, region.calls_to_skip = region.calls_to_skip, 1
            if cache.breaks is None or region.calls_to_skip > 0:
                region.calls_to_skip -= 1
                counters.eager_calls += 1
                rest = region.overflow or cause or Refusal(*_FORBIDDEN, self.origin)
                with self.account.eagerly(rest):
                    return interrupts.during(run_to_end, result)
            if policy.is_idle(region) and (newest := region.entries[-1:]):
                with self.account.at_break(cause):
                    result = interrupts.during(stepper.step_to, newest[0].program.end, result)
                continue
            state = snapshot()
            result = self._run(region, state, interrupts, (region.resumption, result.values, {}))
            balance.add_region(region)
        if blamed := balance.settle(cache):
            self.account.warn(blamed)
        if ran_ops and counters.captures == captures_before:
            counters.eager_calls += 1
        return result

    def _run(
        self,
        region: Region,
        state: TorchState,
        interrupts: Interrupts,
        roots: Roots,
        waits: int = 0,
    ) -> Any:
        """Replay the first entry that matches. Failing that, capture or run eagerly."""
        # Another thread may drop a region's captures at any time, so each list is read once.
        failed, refusal, mishap, to_try = None, None, None, region.to_try
        target, args, kwargs = roots  # A call without a star is quicker.
        with _torch.DisableFunctions():  # the graph already has the ops of `__torch_function__`
            for entry in to_try:
                conditions = entry.conditions
                if conditions.state is not state and conditions.state != state:
                    continue
                if (passes := entry.screen.passes) and not passes(target, args, kwargs):
                    continue
                match = conditions.match(target, args, kwargs)
                if match is None:
                    if len(to_try) >= _MANY_CAPTURES:
                        entry.screen.note_rejection(roots)
                    continue
                if (replay := entry.replay) is None:
                    interrupts.hold()
                    if (replay := self._capturer.build(region, entry)) is None:
                        refusal, mishap = entry.refusal, None if entry.refusal else _NO_MEMORY
                        entry.calls += refusal is not None
                        entry.last_used = region.clock = region.clock + 1
                        break
                elif entry.has_effects:
                    interrupts.hold()
                try:
                    if entry.program.warns:  # the effects repeat the ops' warnings
                        values = catching_warnings([], with_python_warnings, replay.compute, *match)
                    else:
                        values = replay.compute(match[0], match[1], match[2])
                except CheckFailedError:
                    policy.note_failed_check(region, entry, self._capturer.is_full(region))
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
                if entry.hot_work:
                    counters.replays += 1
                    self._tally.forward += entry.hot_work
                else:
                    self._note_replay(region, entry, replay, match)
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
        return self._miss(region, to_try, state, failed, interrupts, roots, waits)

    def _miss(
        self,
        region: Region,
        tried: tuple[Entry, ...],
        state: TorchState,
        failed: Failed,
        interrupts: Interrupts,
        roots: Roots,
        waits: int,
    ) -> Any:
        """Wait for another thread's capture, share another callable's, capture, or run eagerly."""
        is_full = self._capturer.is_full(region)
        if not is_full and (turn := turns.of_another_thread(region.shelf)):
            # A signal ends the wait. Its handler runs in the program's frames, which can clean up.
            if waits == _MAX_WAITS or not turn.wait(lambda: interrupts.is_pending):
                return self._run_eagerly(Refusal(*BUSY, self.origin), interrupts, roots)
            return self._run(region, state, interrupts, roots, waits + 1)
        if not is_full and self._capturer.adopt(region, state, roots):
            return self._run(region, state, interrupts, roots)
        why = functools.partial(self._capturer.miss_cause, region, state, roots)
        if not stances.may_capture(self.name, why):
            return self._run_eagerly(Refusal(*_FORBIDDEN, self.origin), interrupts, roots)
        region.clock += 1
        if refusal := self._capturer.refuse_capture(region, state, roots):
            self.standing_refusals[refusal] += 1
            return self._refuse(region, refusal, interrupts, roots)
        if not self.fullgraph and self._capturer.is_fruitless(region):
            result = self._run_eagerly(Refusal(*_FRUITLESS, self.origin), interrupts, roots)
            result = _finish_eagerly(result, interrupts) if type(result) is Suspension else result
            region.errors = min(region.errors, policy.MAX_FRUITLESS - 1)
            return result
        turn, outcome = turns.Turn(region.shelf), None
        try:
            if turn.begin() and set(region.to_try) <= set(tried):
                outcome = self._capturer.capture(
                    region, state, failed, interrupts, roots, turn, is_full
                )
        finally:
            turn.end()
        if outcome is not None and outcome.error is not None:
            _reraise(outcome)
        if outcome is None or outcome.is_undone:
            return self._run(region, state, interrupts, roots, waits)
        if outcome.refusal is not None and outcome.graph_break is not None:
            outcome.result.eager_block = contextlib.nullcontext()  # No later call gets that far.
        return outcome.result

    def _refuse(
        self, region: Region, refusal: Refusal, interrupts: Interrupts, roots: Roots
    ) -> Any:
        if self.fullgraph:
            raise CaptureError(refusal)
        if region.resumption is None:
            self.account.warn(refusal)
        elif refusal is region.overflow:  # For any other cause, the region's share decides.
            self.account.warn(refusal, "part of {} runs eagerly")
        return self._run_eagerly(refusal, interrupts, roots)

    def _run_eagerly(self, refusal: Refusal, interrupts: Interrupts, roots: Roots) -> Any:
        counters.eager_calls += 1
        self._capturer.privacy.note_eager_call()
        if type(target := roots[0]) is Resumption:
            # The roots would keep alive what the frames drop, so the rest runs once they are gone.
            rest = Suspension(target.place, roots[1], is_before_break=False)
            rest.eager_block = self.account.eagerly(refusal)
            return rest
        with self.account.eagerly(refusal):
            return interrupts.during(_call, *roots)

    def _note_replay(self, region: Region, entry: Entry, replay: Replay, match: Any) -> None:
        cost, (_, tensors, sizes) = entry.captured.cost, match
        self.account.note_replay(replay, cost, sizes)
        if entry.op_count or not (entry.program.graph_break or region.resumption):
            counters.replays += 1
        if entry.calls <= entry.captured.calls_until_hot:
            self._warm_up(entry.captured, replay, tensors)
        elif not (sizes or replay.segments or cost.functions) and replay.program.program.kernels:
            entry.hot_work = cost.forward

    def _warm_up(self, captured: Captured, replay: Replay, tensors: Any) -> None:
        """Speed up the guards of a capture that is in use."""
        self._cache.family.idle_callables = 0
        calls = captured.first_calls = captured.first_calls + 1
        conditions, timing = captured.program.conditions, captured.program.phases.timing
        if calls == captured.calls_until_hot:
            with timing("guards"):
                conditions.guards.generate_check()
        # With `background=True`, no call may wait for LLVM.
        is_bulky = len(tensors) >= _MANY_TENSORS and not self.compiler.background
        if calls == 1 and is_bulky:
            with timing("guards"):
                executable = replay.program.program
                conditions.passes = executable.bulk_guard(conditions.tensor_check, tensors)


def _latest_break(region: Region) -> Refusal | None:
    return tried[0].program.graph_break if (tried := region.to_try) else None


def _call(target: Any, args: Args, kwargs: Kwargs) -> Any:
    signals.run_pending()
    return target(*args, **kwargs)


def _finish_eagerly(rest: Suspension, interrupts: Interrupts) -> Any:
    assert rest.eager_block is not None
    with rest.eager_block:
        return interrupts.during(run_to_end, rest)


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
