"""Fills the cache of one compiled callable: shares or makes captures, and builds their replays."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from firstlight import _torch
from firstlight.backends import claim_memory
from firstlight.capture.capture import Options, capture
from firstlight.capture.privacy import Privacy
from firstlight.diagnostics import (
    CaptureError,
    Location,
    Reason,
    Refusal,
    UnsupportedError,
    counters,
    is_strict,
    log,
)
from firstlight.interpreter.breaks.frames import Suspension
from firstlight.interpreter.decoding import SUPPORTED_VERSIONS
from firstlight.interpreter.machine import Args, Kwargs, Model
from firstlight.interpreter.native import faults, signals
from firstlight.program.recording import Capture
from firstlight.program.torch_state import TorchState
from firstlight.runtime import breaking, policy, stances, turns
from firstlight.runtime.account import Account, Cost, cost_of
from firstlight.runtime.build import Compiler, exclusively, is_out_of_memory
from firstlight.runtime.cache import Cache, Cause, Entry, Region
from firstlight.runtime.cache.sharing import Captured, family_of
from firstlight.runtime.interrupts import Interrupts
from firstlight.runtime.replay import Replay

Roots = tuple[Any, Args, Kwargs]  # a callable and its arguments
Failed = tuple[Entry, Exception] | None  # a replay in which an op has raised


class Capturer:
    def __init__(
        self,
        compiler: Compiler,
        fullgraph: bool,
        name: str,
        origin: Location,
        account: Account,
        overrides: Mapping[Any, Model],
    ) -> None:
        self._compiler, self._fullgraph = compiler, fullgraph
        self._name, self._origin = name, origin
        self._account, self._overrides = account, overrides
        self.privacy = Privacy()  # outlives a reset, as do the numbers read from tensors

    def start_cache(self, outline: int) -> Cache:
        self.cache = Cache(family_of(outline, self._compiler, self._fullgraph), self._fullgraph)
        self._has_set_up = False
        self._unlucky_captures = 0  # consecutive ones
        return self.cache

    def is_full(self, region: Region) -> bool:
        return len(region.entries) >= self._compiler.recompile_limit

    def is_fruitless(self, region: Region) -> bool:
        """Whether captures keep raising, or keep coming from callables that are called once."""
        if region.resumption is not None or region.clock > 1:
            return region.errors >= policy.MAX_FRUITLESS
        family = self.cache.family
        family.idle_callables += 1
        # Those that are still alive may be the layers of one model, which are called again.
        dropped = family.idle_callables - len(family.users)
        if dropped >= 4 * policy.MAX_FRUITLESS and not family.has_warned:
            family.has_warned = True
            detail = "it is compiled anew for each call, and no two calls can share a capture"
            self._account.warn(Refusal(Reason.TOO_MANY_CAPTURES, detail, self._origin))
        return not policy.is_worth_trying(family.idle_callables)

    def adopt(self, region: Region, state: TorchState, roots: Roots) -> bool:
        with _torch.DisableFunctions():
            captured = self.cache.shared_match(region, state, roots)
        if captured is not None:
            self.privacy.may_hold_data |= captured.may_hold_data
            self.cache.add(region, Entry(captured, None, self.miss_cause(region, state, roots)))
            self.cache.inherit_breaks(captured)
            self.cache.family.keep_for_later()
        return captured is not None

    def miss_cause(self, region: Region, state: TorchState, roots: Roots) -> Cause | None:
        with _torch.DisableFunctions():
            return region.miss_cause(state, roots, shows_numbers=not self.privacy.may_hold_data)

    def refuse_capture(self, region: Region, state: TorchState, roots: Roots) -> Refusal | None:
        if sys.version_info[:2] not in SUPPORTED_VERSIONS:
            version = "{}.{}".format(*sys.version_info)
            return Refusal(Reason.PLATFORM, f"Python {version} is not supported", self._origin)
        if state.interception is not None:
            return Refusal(Reason.TORCH_STATE, f"{state.interception} is on", self._origin)
        with _torch.DisableFunctions():
            if not self.is_full(region) or policy.make_room(self.cache, region, state, roots):
                return None
        if region.overflow is None:
            cause = self.miss_cause(region, state, roots) or region.entries[-1].cause
            made = f"{self._compiler.recompile_limit} captures were made"
            what = f"{made}, which is the recompile_limit, and another is needed"
            region.overflow = self._account.unsettled(what, cause)
        return region.overflow

    def capture(
        self,
        region: Region,
        state: TorchState,
        failed: Failed,
        interrupts: Interrupts,
        roots: Roots,
        turn: turns.Turn,
        recurs: bool,  # whether such a call has been seen before
    ) -> Capture:
        known, cause = set(region.entries), self.miss_cause(region, state, roots)
        log("captures", lambda: f"{self._name}: {cause or 'first call'}")
        with _torch.DisableFunctions():
            if is_edited := policy.is_edited(region, state, roots):
                self.cache.note_edit()
        breaks, history = self.cache.breaks, self.cache.family.history_for_capture(region.key)
        if breaks and not recurs and not is_edited:
            breaking.watch_changing_reads(breaks, region)
        history.sizes.data_sizes_vary |= any(
            entry.failed_checks and entry.program.sizes_by_data for entry in region.entries
        )
        options = Options(
            self._overrides,
            self._origin,
            spares_memory=self._compiler.memory_budget < 1 and failed is None,
            skips_set_up=not self._has_set_up,
            breaks=breaks,
            on_overflow=None if self._fullgraph else self._account.warn,
            on_early_stop=turn.end,
            history=history,
            variation=stances.variation_for(self._compiler.variation, *roots[1:]),
            privacy=self.privacy,
            signals=interrupts,
        )
        outcome = capture(*roots, options)
        outcome.refusal = self._account.named(outcome.refusal, cause)
        self._account.note_capture(region, cost := cost_of(outcome.recording), cause)
        self._has_set_up |= outcome.was_set_up
        self.privacy.note_capture(outcome)
        self.cache.family.keep_for_later()
        if type(outcome.result) is Suspension:
            outcome.result.drop_copies()
        region.errors = region.errors + 1 if outcome.error is not None else 0
        # A capture that is interrupted or runs out of memory is discarded, unless all of them are.
        is_unlucky = interrupts.has_struck or is_out_of_memory(outcome.fault)
        self._unlucky_captures = self._unlucky_captures + 1 if is_unlucky else 0
        is_void = 0 < self._unlucky_captures <= policy.MAX_FRUITLESS
        has_recorded = not is_void and self._keep(region, outcome, cost, cause, failed, known)
        if not any(
            entry.program is outcome.program and not entry.captured.has_local_class
            for entry in region.entries[-1:]
        ):
            history.sizes.index()  # The history may outlive the classes that its slots hold.
        counters.captures += has_recorded
        counters.eager_calls += not has_recorded
        if outcome.refusal is not None and outcome.error is None:
            log("captures", lambda: f"{self._name} runs eagerly: {outcome.refusal}")
            if outcome.refusal.reason is Reason.COMPILER_FAULT and not is_void:
                self._report_fault(outcome.refusal, outcome.fault)
            elif self._fullgraph and not is_void:
                raise CaptureError(outcome.refusal)
        return outcome

    def _keep(
        self,
        region: Region,
        outcome: Capture,
        cost: Cost,
        cause: Cause | None,
        failed: Failed,
        known: set[Entry],
    ) -> bool:
        """Keep a capture, or what it has taught. Return whether it counts as one."""
        breaks, program = self.cache.breaks, outcome.program
        # An op raised in a replay but not in the real call, so the compiled code is at fault.
        if failed is not None and outcome.recording and outcome.end == failed[0].program.end:
            self._fault(region, *failed)
        # An op that fails only on some data does not justify a graph break.
        elif not failed and breaks and breaking.break_at_refusal(breaks, outcome):
            return True
        # If another thread has added an entry meanwhile, this one is most likely a duplicate.
        elif program is not None and known.issuperset(region.entries):
            captured = Captured(program, cost, self.privacy, breaks)
            self.cache.add(region, Entry(captured, outcome.refusal, cause))
            if breaks and breaking.break_at_instability(breaks, region, program):
                self.cache.clear(region)
        return outcome.refusal is None and (program is not None or outcome.was_set_up)

    def build(self, region: Region, entry: Entry) -> Replay | None:
        """If memory runs out, there is neither a replay nor a refusal, and a later call tries."""
        try:
            if entry.refusal is None:
                entry.replay, entry.claim = exclusively(
                    lambda: (entry.captured.build(self._compiler), claim_memory())
                )
        except UnsupportedError as error:
            region.refuse(entry, error.refusal)
        except Exception as error:
            signals.reraise_if_asynchronous(error)
            if not is_out_of_memory(error):
                self._fault(region, entry, error)
        return entry.replay

    def _fault(self, region: Region, entry: Entry, error: Exception) -> None:
        detail = f"the compiler raised {faults.describe_error(error)}"
        refusal = Refusal(Reason.COMPILER_FAULT, detail, self._origin)
        region.refuse(entry, refusal)
        self._report_fault(refusal, error)

    def _report_fault(self, refusal: Refusal, error: Exception | None) -> None:
        if self._fullgraph or is_strict():
            raise CaptureError(refusal) from error
        self._account.warn(refusal)
