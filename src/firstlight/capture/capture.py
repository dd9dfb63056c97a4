"""Runs one call for real, under the bytecode interpreter and the op recorder."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from firstlight import _torch, gc_pause
from firstlight.capture.autograd.first_call_budget import ActivationDropper
from firstlight.capture.callbacks.subclass_dispatch import SubclassWatch
from firstlight.capture.context import CaptureContext
from firstlight.capture.finish import finish
from firstlight.capture.models import table
from firstlight.capture.models.saved_tensor_hooks import watching_hooks
from firstlight.capture.privacy import Privacy
from firstlight.capture.symbolic.tracker import SizeHistory
from firstlight.diagnostics import UNKNOWN_LOCATION, Location, Reason, Refusal
from firstlight.interpreter.breaks.regions import Breaker, Breaks, Resumption
from firstlight.interpreter.machine import Model
from firstlight.interpreter.native.faults import describe_error
from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.interpreter.state.copies import restore_in_error
from firstlight.program import torch_state
from firstlight.program.recording import Capture, Variation

_MANY_STATES = 32


class Signals(Protocol):
    """While signals are held, their handlers run only between interpreted instructions."""

    has_struck: bool

    def hold(self) -> None: ...

    def release(self) -> None: ...


@dataclass
class History:
    """The numbers and sizes that earlier captures of a region saw."""

    numbers: dict[Hashable, Any] = field(default_factory=dict)  # by access path
    sizes: SizeHistory = field(default_factory=SizeHistory)


@dataclass(frozen=True)
class Options:
    overrides: Mapping[Any, Model] = field(default_factory=dict)  # see CaptureContext
    origin: Location = UNKNOWN_LOCATION  # reported for a refusal that has no line
    spares_memory: bool = False
    skips_set_up: bool = False
    history: History | None = None  # None makes all numbers and sizes constants
    variation: Variation = field(default_factory=Variation)
    breaks: Breaks | None = None  # None forbids graph breaks
    on_overflow: Callable[[Refusal], None] | None = None  # called on reaching the op limit
    on_early_stop: Callable[[], None] = lambda: None  # the rest of the call may block
    privacy: Privacy = field(default_factory=Privacy)
    signals: Signals | None = None


def capture(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
) -> Capture:
    outcome = Capture()
    context = CaptureContext(table.model_of, table.OVERRIDES, options.overrides)
    vm, state, recorder = context.vm, context.state, context.recorder
    history, variation, breaks = options.history, options.variation, options.breaks
    if history is not None and variation.numbers:
        vm.numbers.history, vm.numbers.varies_at_once = history.numbers, variation.at_once
    if history is not None and variation.sizes:
        context.sizes.allow(history.sizes, variation.at_once)
    breaker = vm.breaker = Breaker(vm, breaks, context.can_suspend) if breaks else None
    context.on_input_tensor = _SetUpWatch(context, options) if options.skips_set_up else None
    hooks = recorder.hooks._replace(
        on_check=context.note_check,
        on_subclass=SubclassWatch(context).start,
        final_size=context.final_size,
    )
    dropper = packing = None
    can_drop = state.grad_mode and not state.is_hooked and _torch.are_saved_tensor_hooks_allowed()
    if options.spares_memory and can_drop:
        dropper = ActivationDropper(context)
        hooks = hooks._replace(run=dropper.run, before_op=dropper.before_op)
        packing = dropper.pack, dropper.unpack
    torch.clear_autocast_cache()  # A cached cast would have no node in the graph.
    with context.phases.timing("record"), recorder.using(hooks), contextlib.closing(context):
        _pause_collector(context, options)
        with (
            _watching_signals(context, options.signals),
            context.phases.timing("capture"),
            context.recording_ops(),
        ):
            roots = {vm.ledger.add_root(target): "self"}
            context.sizes.first_argument = len(vm.ledger.slots)
            unread = target.variables if type(target) is Resumption else ()
            *slots, args, kwargs = vm.ledger.add_arguments(args, kwargs, unread)
            roots.update(zip(slots, ("args", "kwargs"), strict=True))
            try:
                with watching_hooks(context, True, packing):
                    if breaker is None:
                        outcome.result = vm.call(target, *args, **kwargs)
                    else:
                        outcome.result = breaker.run(target, args, kwargs)
            except BaseException as error:
                restore_in_error(error, vm.numbers.originals)
                outcome.error = error
                return outcome
            vm.breaker = None
            vm.finish()
        if breaker is not None:
            outcome.graph_break, outcome.refused_at = breaker.cause, breaker.refused_at
            outcome.end = outcome.result.place if outcome.graph_break else None
        if not vm.is_recording and vm.refusal is None:
            outcome.was_set_up = True
            options.privacy.note_set_up(recorder.graph, context.scalars.has_read)
            return outcome
        now = torch_state.snapshot()
        try:
            with _torch.DisableFunctions():  # The program's overrides must not see our reads.
                finish(outcome, context, roots, now, is_resumed=type(target) is Resumption)
        except Exception as error:
            reraise_if_asynchronous(error)
            outcome.fault = error
            vm.refuse(Reason.COMPILER_FAULT, f"capture raised {describe_error(error)}")
        outcome.refusal = vm.refusal
        if dropper is not None and vm.is_recording and _can_undo(context, outcome):
            with _torch.DisableFunctions():
                dropper.undo()
            outcome.result, outcome.is_undone = None, True
    if outcome.refusal is not None:
        if outcome.program is not None:
            outcome.program.recording = None
        if outcome.refusal.location == UNKNOWN_LOCATION:
            outcome.refusal = dataclasses.replace(outcome.refusal, location=options.origin)
    return outcome


def _pause_collector(context: CaptureContext, options: Options) -> None:
    """The pause ends with the recording, since the call may run for much longer."""
    while_recording = contextlib.ExitStack()
    while_recording.enter_context(gc_pause.paused())

    def on_stop() -> None:
        while_recording.close()
        refusal = context.vm.refusal
        if refusal:
            options.on_early_stop()
        if options.on_overflow and refusal and refusal.reason is Reason.TOO_MANY_OPS:
            options.on_overflow(refusal)

    context.on_stop.append(on_stop)


@contextlib.contextmanager
def _watching_signals(context: CaptureContext, signals: Signals | None) -> Iterator[None]:
    """Release signals when recording stops, as the program may then block in native code."""
    if signals is None:
        yield
        return
    release = signals.release
    context.on_stop.insert(0, release)
    try:
        yield
    finally:
        signals.hold()
        signals.has_struck = context.vm.was_interrupted
        if release in context.on_stop:
            context.on_stop.remove(release)


class _SetUpWatch:
    """Stops recording a call that creates state for many tensors, like an optimizer's first."""

    def __init__(self, context: CaptureContext, options: Options) -> None:
        self._vm, self._inputs = context.vm, context.input_tensors
        self._on_stop = options.on_early_stop
        self._writes_seen = self._states_made = 0

    def __call__(self) -> None:
        vm = self._vm
        for write in vm.ledger.writes[self._writes_seen :]:
            self._writes_seen += 1
            if len(write.args) == 3 and isinstance(write.args[0], dict):
                is_state = type(write.args[2]) is dict and not vm.ledger.is_old(write.args[2])
                self._states_made += is_state and id(write.args[1]) in self._inputs
        if self._states_made >= _MANY_STATES and vm.is_recording:
            vm.stop()
            self._on_stop()


def _can_undo(context: CaptureContext, outcome: Capture) -> bool:
    if outcome.recording is None or outcome.recording.effect_count or not context.autograd.packed:
        return False
    inputs = context.input_tensors.values()
    return not any(inp.has_new_history or inp.as_found() is not inp.tensor for inp in inputs)
