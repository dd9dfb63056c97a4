"""Cuts a call into regions, with a graph break at each instruction that cannot be recorded.

An instruction that is refused before it has done anything ends its region at once. If it is refused
midway, the region's recording is lost, and later captures stop before it. Either way the
instruction runs natively, and the next region starts after it.

Only the outermost run loop's frames can be saved, because real frames lie beneath a nested one. So
in a model or a generator, the graph break goes at the instruction that entered it.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from firstlight.diagnostics import Reason, Refusal
from firstlight.interpreter import execution
from firstlight.interpreter import instructions as do
from firstlight.interpreter.breaks import frames, generators, libraries, liveness, loops
from firstlight.interpreter.breaks.frames import Key, Suspension, key_of
from firstlight.interpreter.calls import Interpreter
from firstlight.interpreter.frame import Code, Frame, Pause, Place, chain_of
from firstlight.interpreter.machine import Args, Kwargs, Machine
from firstlight.interpreter.state.records import Expect, Read
from firstlight.interpreter.state.values import is_standard_library, native_base
from firstlight.trees import same_value

MAX_BREAKS = 256
_MAX_NATIVE_STEPS = 64
_NO_BREAK_HELPS = {Reason.TOO_MANY_OPS, Reason.COMPILER_FAULT}
_FREES_GENERATOR = (
    Reason.ESCAPING_OBJECT,
    "a generator that the call drops runs code when it is freed",
)
# These run natively after a graph break, so that an unpacked tuple's numbers arrive as variables.
_TRAILING: set[Any] = {do.unpack, do.store_fast, do.pop_top}
# So do these, as no region starts with an exception in flight.
_TRAILING |= {do.push_exc_info, do.reraise}


class Breaks:
    """The graph breaks that one callable has learned."""

    def __init__(self) -> None:
        self.causes: dict[Key, tuple[Refusal, Place]] = {}  # The place keeps the key's ids valid.
        # If guards keep failing, the next capture compares its reads with these from the last.
        self.unsettled: list[Read] | None = None
        self.cache_misses: collections.Counter[int] = collections.Counter()
        self._sites: dict[int, set[int]] = {}  # A code's id maps to its instruction indices.
        self._thread = threading.local()

    def begin_capture(self) -> None:
        self._thread.known = len(self.causes)

    def depth_for(self, place: Place) -> int:
        """How many of these frames to keep for a new graph break, or 0 if it can go nowhere."""
        deepest = len(place) if len(self.causes) < MAX_BREAKS else 0
        # A break that the capture knew has not helped. One from another thread is yet to be tried.
        known = set(list(self.causes)[: getattr(self._thread, "known", None)])
        for depth in range(deepest, 0, -1):
            is_known = key_of(place[:depth]) in known
            if not is_known and not libraries.runs_whole(place[depth - 1][0]):
                return depth
        return 0

    def learn(self, place: Place, cause: Refusal) -> bool:
        place = place[: self.depth_for(place)]
        if place:
            self.causes.setdefault(key_of(place), (cause, place))
            self._sites.setdefault(id(place[-1][0]), set()).add(place[-1][1])
        return bool(place)

    def mark(self, code: Code) -> Code:
        sites = self._sites.get(id(code.source))
        if not sites:
            return code
        marked = [(_at_break, x) if i in sites else x for i, x in enumerate(code.instructions)]
        return dataclasses.replace(code, instructions=marked)


class Breaker:
    """Ends the region that one machine is running."""

    def __init__(self, vm: Interpreter, breaks: Breaks, can_suspend: Callable[[], bool]) -> None:
        self.breaks, self.mark, self.cache_misses = breaks, breaks.mark, breaks.cache_misses
        self.cause: Refusal | None = None  # This is why the region ended, if it ended cleanly.
        self.refused_at: Place | None = None
        self._vm = vm
        self._can_suspend = can_suspend
        self._suspension: Suspension | None = None
        self._adopted: list[Any] = []  # These generators come from earlier regions.
        self._dropped: dict[Any, Place] = {}  # Such ones must end in this region.
        self._watched: list[Any] = []  # The resumed frames hold these generators.
        self._watched_depth = 0
        breaks.begin_capture()
        if breaks.unsettled is not None:
            vm.ledger.reads, breaks.unsettled = _ComparedReads(vm, breaks.unsettled), None

    def run(self, target: Any, args: Args, kwargs: Kwargs) -> Any:
        """Like ``vm.call``, but returns a Suspension at a graph break."""
        if type(target) is Resumption:
            chain = frames.resume(target.place, args, self.breaks.mark)
            self._watch_generators(chain)
            self._vm.lifetimes.is_resumed = True
            self._vm.ledger.sources += [source for source, _, _ in target.place]
        elif type(outcome := self._vm.dispatch(target, args, kwargs)) is Frame:
            chain = [outcome]
        else:
            return outcome
        return self._run(chain)

    def _run(self, chain: list[Frame], error: BaseException | None = None) -> Any:
        base, watch = chain[0], self._end_after_drop if self._watched else None
        try:
            if execution.run(self._vm, base, error, chain, watch) is not Pause.RETURN:
                result, self._suspension = self._suspension, None
                return result
            if (self._adopted or self._dropped) and self._vm.is_recording:
                self._save_generators(())
            return base.stack.pop()
        finally:
            self._adopted.clear()
            self._dropped.clear()
            self._watched.clear()

    def _watch_generators(self, chain: list[Frame]) -> None:
        """Guard which iterators may clean up, as a capture ends where such a one is dropped."""
        self._watched_depth = self._vm.depth + len(chain) - 1
        for frame in chain:
            for index, value in enumerate(frame.peek_locals()):
                if type(value) in generators.MAY_HOLD_GENERATORS:
                    frame.load(index)
            for value in (*frame.locals, *frame.stack):
                if type(value) in generators.MAY_HOLD_GENERATORS:
                    self._vm.ledger.read(generators.may_clean_up, value)
        self._watched = _generators_in(chain)

    def _end_after_drop(self, frame: Frame) -> bool:
        """Suspend if the frames have let go of a generator that cleans up when it is freed.

        A region holds what it started with, so the generator is freed only when the region ends.
        """
        vm = self._vm
        if vm.depth > self._watched_depth:
            return False
        self._watched_depth = vm.depth
        chain = chain_of(frame)
        held = _generators_in(chain)
        enters_handler = frame.code.instructions[frame.at][0] is do.push_exc_info
        if enters_handler:
            # No region can end in a handler, which may drop what any variable holds.
            on_stacks = generators.near(x for each in chain for x in each.stack)
            held = [x for x in held if x in on_stacks]
        if not any(x not in held and generators.may_clean_up(x) for x in self._watched):
            return False
        if vm.is_recording and enters_handler:
            raised_at = vm.raised_at.get(id(frame.stack[-1]))
            vm.refuse(*_FREES_GENERATOR)
            self.refused_at = raised_at  # Effects cannot rebuild an exception in flight.
        vm.break_or_refuse(*_FREES_GENERATOR)
        if self.can_suspend():
            self._suspension = frames.suspend(chain, is_before_break=True)
        return self._suspension is not None

    def _save_generators(self, open_values: tuple[Any, ...]) -> None:
        generators.save(self._vm, open_values, self._adopted)
        for generator, place in self._dropped.items():
            if generator.gi_suspended:
                self._vm.refuse(*_FREES_GENERATOR)
                self.refused_at = place

    def step(self, state: Suspension, error: BaseException | None = None) -> Any:
        """Run one instruction natively, or raise ``error`` at it. Returns what ``run`` would."""
        chain = frames.resume(state.place, state.take_values())
        _stop_after_this(chain[-1])
        return self._run(chain, error)

    def step_to(self, end: Place | None, state: Any) -> Any:
        """Step natively until the graph break at ``end``, for a limited number of steps."""
        for _ in range(_MAX_NATIVE_STEPS):
            state = self.step(state)
            if type(state) is not Suspension:
                break
            if state.place == end:
                state.is_before_break = True
                break
        return state

    def can_suspend(self) -> bool:
        vm = self._vm
        is_at_top_level = vm.nesting == 1 and not vm.unbreakable_since
        return is_at_top_level and sys.exception() is vm.entry_exception and self._can_suspend()

    def can_break_now(self) -> bool:
        """Whether the running instruction can be abandoned and run natively from its start."""
        vm = self._vm
        if vm.frame is None or vm.ledger.actions != vm.actions_before or not self.can_suspend():
            return False
        libraries.classify(vm.frame, vm.host.library_files)
        return not libraries.runs_whole(vm.frame.code.source)

    def suspend(self, cause: Refusal | None) -> Pause:
        vm, self.cause = self._vm, cause
        chain = chain_of(vm.frame)
        if vm.is_recording:
            liveness.drop_dead_values(vm, chain)
        self._suspension = frames.suspend(chain, is_before_break=cause is not None)
        if vm.is_recording:
            self._suspension.originals = vm.numbers.originals
            self._save_generators(self._suspension.values)
        return Pause.BREAK

    def adopt(self, generator: Any) -> bool:
        """Whether the steps of an old generator can be recorded."""
        if generator not in self._adopted:
            if not (self._vm.lifetimes.is_resumed and generators.adopt(self._vm, generator)):
                return False
            self._adopted.append(generator)
        return True

    def may_drop(self, generator: Any) -> bool:
        """Whether a container may let go of an old generator, as an ExitStack does to end it."""
        vm = self._vm
        is_in_library = vm.frame and is_standard_library(vm.frame.code.source.co_filename)
        if is_in_library and vm.lifetimes.is_resumed and generators.body_of(generator) is not None:
            self._dropped.setdefault(generator, vm.outermost_place())
        return generator in self._dropped

    def note_creation(self, value: Any) -> Any:
        """Return the value, or an equal one that a region can carry.

        If effects cannot recreate it, a graph break will go where it was made.
        """
        value = loops.replacement(self._vm, value)
        kind: Any = type(value)
        if _may_be_unrebuildable(kind, self._vm.host.computed_types):
            self._vm.created_at[id(value)] = self._vm.outermost_place()
        return value

    def note_unwinding(self, frame: Frame, caller: Frame) -> None:
        """If the frame that was to stop ends in an exception, its caller stops instead."""
        inner, outer = frame.code.instructions, caller.code.instructions
        if isinstance(inner, _Stopping) and not isinstance(outer, _Stopping):
            _stop_after_this(caller)

    def note_refusal(self, refusal: Refusal) -> None:
        """Choose the place of a graph break, and stop once the instruction there has run."""
        vm = self._vm
        for frame in chain_of(vm.frame):
            libraries.classify(frame, vm.host.library_files)
        # No region can end in an unbreakable state or a handler, so break where that began.
        entered, handled = vm.unbreakable_since[:1], sys.exception()
        while not entered and handled is not None and handled is not vm.entry_exception:
            entered = [vm.raised_at[id(handled)]] if id(handled) in vm.raised_at else []
            handled = handled.__context__
        here = vm.outermost_place()
        place = entered[0] if entered else here
        depth = 0 if refusal.reason in _NO_BREAK_HELPS else self.breaks.depth_for(place)
        if depth:
            self.refused_at = place[:depth]
        if depth and place is here:
            _stop_after_this(chain_of(vm.outer_frame or vm.frame)[depth - 1])


def _generators_in(chain: list[Frame]) -> list[Any]:
    return generators.near(x for frame in chain for x in (*frame.peek_locals(), *frame.stack))


@functools.lru_cache(maxsize=1024)
def _may_be_unrebuildable(kind: Any, computed: tuple[type, ...]) -> bool:
    is_common = issubclass(kind, (*computed, int, float, str, tuple, list, dict, type, type(None)))
    return not (is_common or native_base(kind) is object)


class _ComparedReads(list[Read]):
    """Refuses at the first read whose constant differs from that of the last capture."""

    def __init__(self, vm: Machine, earlier: list[Read]) -> None:
        self._vm: Machine | None = vm
        self._earlier = earlier

    def append(self, read: Read) -> None:
        vm, count = self._vm, len(self)
        super().append(read)
        if vm is None:
            return
        was = self._earlier[count] if count < len(self._earlier) else None
        if was is None or was.expect is not read.expect:
            self._vm = None
        elif read.expect is Expect.CONSTANT and not same_value(read.expected, was.expected):
            self._vm = None
            if vm.frame is not None:
                vm.refuse(Reason.TOO_MANY_CAPTURES, "a value that is used here keeps changing")


class _Stopping:
    """A view of a frame's instructions in which all but the running one try to suspend it."""

    def __init__(self, code: Code, at: int) -> None:
        self._instructions, self._at = code.instructions, at

    def __getitem__(self, index: int) -> Any:
        original = self._instructions[index]
        return original if index == self._at else (_after_break, original)


def _stop_after_this(frame: Frame) -> None:
    stopping: Any = _Stopping(frame.code, frame.at)
    code = frame.code
    frame.code = Code(code.source, stopping, code.offsets, code.handlers, code.names, code.lines)


def _at_break(vm: Machine, frame: Frame, original: Any) -> Any:
    breaker = vm.breaker
    if type(breaker) is Breaker and vm.is_recording and breaker.can_suspend():
        known = breaker.breaks.causes.get(key_of(vm.outermost_place()))
        if known is not None:
            return breaker.suspend(known[0])
    return original[0](vm, frame, original[1])


def _after_break(vm: Machine, frame: Frame, original: Any) -> Any:
    breaker = vm.breaker
    if type(breaker) is Breaker and original[0] not in _TRAILING and breaker.can_suspend():
        return breaker.suspend(None)
    return original[0](vm, frame, original[1])


class Resumption:
    """The rest of a call. Its arguments are the values of the frames."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.variables = frames.variable_positions(place)


def run_to_end(state: Suspension) -> Any:
    """Run the rest of a call eagerly."""
    chain = frames.resume(state.place, state.take_values())
    base = chain[0]
    execution.run(Interpreter(host=None), base, opened=chain)
    return base.stack.pop()
