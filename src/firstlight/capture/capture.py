"""Makes one call for real, under the interpreter and the recorder."""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from firstlight import _torch, gc_pause
from firstlight.capture.autograd.first_call_budget import Forgetter
from firstlight.capture.context import TorchHost
from firstlight.capture.finish import conclude
from firstlight.capture.models.saved_tensor_hooks import watching_hooks
from firstlight.capture.privacy import Privacy
from firstlight.capture.symbolic.inputs import SizeHistory
from firstlight.diagnostics import (
    UNKNOWN_LOCATION,
    Location,
    Reason,
    Refusal,
)
from firstlight.interpreter.breaks.regions import Breaker, Breaks, Resumption
from firstlight.interpreter.models.rules import Model
from firstlight.interpreter.native.faults import describe_error
from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.program import torch_state
from firstlight.program.recording import Capture, Variation

_MANY_STATES = 32


class Signals(Protocol):
    """While they are held, their handlers run only between the interpreter's instructions."""

    has_struck: bool

    def hold(self) -> None: ...

    def release(self) -> None: ...


@dataclass
class History:
    """What the earlier captures of a region have found."""

    numbers: dict[Hashable, Any] = field(default_factory=dict)  # by their paths
    sizes: SizeHistory = field(default_factory=SizeHistory)


@dataclass(frozen=True)
class Options:
    overrides: Mapping[types.CodeType, Model] = field(default_factory=dict)
    origin: Location = UNKNOWN_LOCATION  # blamed for what no one line has caused
    spares_memory: bool = False
    skips_set_up: bool = False
    history: History | None = None  # without it, nothing varies
    variation: Variation = field(default_factory=Variation)
    breaks: Breaks | None = None  # without them, the call is one region
    on_overflow: Callable[[Refusal], None] | None = None  # hears at once of a call that is too long
    privacy: Privacy = field(default_factory=Privacy)
    signals: Signals | None = None  # held, but for the part of the call that runs natively


def capture(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
) -> Capture:
    outcome, host = Capture(), TorchHost(options.overrides)
    vm, state = host.vm, host.state
    _allow_variation(host, options)
    breaks = options.breaks
    breaker = vm.breaker = Breaker(vm, breaks, host.can_suspend) if breaks else None
    host.on_old_tensor = _SetUpWatch(host) if options.skips_set_up else None
    can_forget = state.grad_mode and state.saved_tensor_hooks is torch_state.Hooks.NONE
    can_forget &= _torch.are_saved_tensor_hooks_allowed()
    forgetter = Forgetter(host) if options.spares_memory and can_forget else None
    hooks = forgetter and (forgetter.pack, forgetter.unpack)
    torch.clear_autocast_cache()  # a cast from it would have no origin
    with outcome.phases.timing("record"), contextlib.closing(host):
        _prepare_for_stop(host, options)
        with (
            _watching_signals(host, options.signals),
            outcome.phases.timing("capture"),
            host.listening(),
        ):
            roots = {vm.ledger.add_root(target): "self"}
            host.first_argument = len(vm.ledger.slots)
            *slots, args, kwargs = vm.ledger.add_arguments(args, kwargs)
            roots.update(zip(slots, ("args", "kwargs"), strict=True))
            try:
                with watching_hooks(host, is_the_callers=True, hooks=hooks):
                    if breaker is None:
                        outcome.result = vm.call(target, *args, **kwargs)
                    else:
                        outcome.result = breaker.run(target, args, kwargs)
            except BaseException as error:
                outcome.error = error
                return outcome
            vm.breaker = None
            vm.finish()
        if breaker is not None:
            outcome.graph_break, outcome.spoiled_at = breaker.cause, breaker.spoiled_at
            outcome.checks, outcome.specializations = host.checks, host.sizes.specializations
            outcome.end = outcome.result.place if outcome.graph_break else None
        if not vm.is_recording and vm.refusal is None:
            outcome.was_set_up = True
            options.privacy.note_set_up(host.recorder.graph, host.scalars.has_read)
            return outcome
        now, outcome.warns = torch_state.snapshot(), vm.repeats_warnings
        try:
            with _torch.DisableFunctions():  # the program must not see us look at its tensors
                conclude(outcome, host, roots, now, is_resumed=type(target) is Resumption)
        except Exception as error:
            reraise_if_asynchronous(error)
            outcome.fault = error
            vm.refuse(Reason.COMPILER_FAULT, f"capture raised {describe_error(error)}")
        outcome.refusal = vm.refusal
        if forgetter is not None and vm.is_recording and _can_undo(host, outcome):
            with _torch.DisableFunctions():
                forgetter.undo()
            outcome.result, outcome.is_undone = None, True
    if outcome.refusal is not None:
        outcome.recording = None
        if outcome.refusal.location == UNKNOWN_LOCATION:
            outcome.refusal = dataclasses.replace(outcome.refusal, location=options.origin)
    return outcome


def _prepare_for_stop(host: TorchHost, options: Options) -> None:
    """A call may run for long after its recording has stopped."""
    while_recording = contextlib.ExitStack()
    while_recording.enter_context(gc_pause.paused())

    def on_stop() -> None:
        while_recording.close()
        refusal = host.vm.refusal
        if options.on_overflow and refusal and refusal.reason is Reason.TOO_MANY_OPS:
            options.on_overflow(refusal)

    host.on_stop.append(on_stop)


@contextlib.contextmanager
def _watching_signals(host: TorchHost, signals: Signals | None) -> Iterator[None]:
    """Once the recording has stopped, the program may block, and a signal must reach it."""
    if signals is None:
        yield
        return
    release = signals.release
    host.on_stop.insert(0, release)
    try:
        yield
    finally:
        signals.hold()
        signals.has_struck = host.vm.was_interrupted
        if release in host.on_stop:
            host.on_stop.remove(release)


def _allow_variation(host: TorchHost, options: Options) -> None:
    history, variation = options.history, options.variation
    if history is not None and variation.numbers:
        host.vm.numbers.history = history.numbers
        host.vm.numbers.varies_at_once = variation.at_once
    if history is not None and variation.sizes:
        host.sizes.allow(history.sizes, variation.at_once)


class _SetUpWatch:
    """Stops the recording of a call that makes state for many tensors, as a first step does."""

    def __init__(self, host: TorchHost) -> None:
        self._host = host
        self._writes_seen = self._states_made = 0

    def __call__(self) -> None:
        vm = self._host.vm
        for write in vm.ledger.writes[self._writes_seen :]:
            self._writes_seen += 1
            if len(write.args) == 3 and isinstance(write.args[0], dict):
                is_state = type(write.args[2]) is dict and not vm.ledger.is_old(write.args[2])
                self._states_made += is_state and id(write.args[1]) in self._host.input_tensors
        if self._states_made >= _MANY_STATES and vm.is_recording:
            vm.stop()


def _can_undo(host: TorchHost, outcome: Capture) -> bool:
    if outcome.recording is None or outcome.recording.effect_count or not host.autograd.packed:
        return False
    input_tensors = host.input_tensors.values()
    return not any(old.has_new_history or old.as_found() is not old.tensor for old in input_tensors)
