"""Cuts a call into regions, at the instructions that cannot be recorded.

An instruction that is refused before it has done anything ends its region there and then. One that
is refused midway spoils the region, and becomes a *break*: later captures stop before it. Either
way the instruction then runs natively, and the next region starts after it.

Only the frames of the outermost run can be saved. Below a model or a generator lie frames of the
interpreter's own, so there the break is the instruction that led into them.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from firstlight.diagnostics import Reason, Refusal
from firstlight.interpreter import execution, instructions
from firstlight.interpreter.breaks import bystanders, generators, liveness
from firstlight.interpreter.breaks.frames import (
    RECIPE_KINDS,
    Key,
    Suspension,
    key_of,
    resume,
    suspend,
)
from firstlight.interpreter.calls import Interpreter
from firstlight.interpreter.frame import Code, Frame, Pause, Place, chain_of
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.state.ledger import Expect, Read
from firstlight.interpreter.state.values import native_base, same_value

MAX_BREAKS = 256
_MAX_IDLE_STEPS = 64
_UNSPLITTABLE = {Reason.TOO_MANY_OPS, Reason.COMPILER_FAULT}
# These follow a break natively, so that the numbers in a loop's tuple arrive as variables.
_TRAILING: set[Any] = {instructions.unpack, instructions.store_local, instructions.pop}
# So do these, as no region starts with an exception in flight.
_TRAILING |= {instructions.enter_handler, instructions.reraise}


class Breaks:
    """The breaks that one callable has learnt."""

    def __init__(self) -> None:
        self.causes: dict[Key, tuple[Refusal, Place]] = {}  # the place keeps the key's ids taken
        # For the next capture, the reads of the last one, whose guards keep failing.
        self.unsettled: list[Read] | None = None
        self.cache_misses: collections.Counter[int] = collections.Counter()  # by a key's hash
        self._sites: dict[int, set[int]] = {}  # by the id of the code, its instructions

    def depth_for(self, place: Place) -> int:
        """How many of these frames a new break needs. A bystander runs whole."""
        for depth in range(len(place) * (len(self.causes) < MAX_BREAKS), 0, -1):
            is_known = key_of(place[:depth]) in self.causes
            if not is_known and not bystanders.is_bystander(place[depth - 1][0]):
                return depth
        return 0

    def learn(self, place: Place, cause: Refusal) -> bool:
        place = place[: self.depth_for(place)]
        if place:
            self.causes[key_of(place)] = cause, place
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
        self.cause: Refusal | None = None  # of the split that ended a whole region
        self.spoiled_at: Place | None = None
        self._vm = vm
        self._can_suspend = can_suspend
        self._suspension: Suspension | None = None
        if breaks.unsettled is not None:
            vm.ledger.reads, breaks.unsettled = _ComparedReads(vm, breaks.unsettled), None

    def run(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Like ``vm.call``, but it may give a Suspension."""
        if type(target) is Resumption:
            frames = resume(target.place, args, self.breaks.mark)
            self._vm.lifetimes.is_resumed = True
            self._vm.ledger.sources += [source for source, _, _ in target.place]
        elif type(outcome := self._vm.dispatch(target, args, kwargs)) is Frame:
            frames = [outcome]
        else:
            return outcome
        return self._run(frames)

    def _run(self, frames: list[Frame], error: BaseException | None = None) -> Any:
        base = frames[0]
        if execution.run(self._vm, base, error, frames) is Pause.RETURN:
            return base.stack.pop()
        result, self._suspension = self._suspension, None
        return result

    def step(self, state: Suspension) -> Any:
        """Run the next instruction natively. Gives the next Suspension, or the call's result."""
        return self._run(_frames_for_one_step(state))

    def throw(self, state: Suspension, error: BaseException) -> Any:
        """The same, but the instruction raises in place of running."""
        return self._run(_frames_for_one_step(state), error)

    def step_to(self, end: Place | None, state: Any) -> Any:
        """Run natively up to the break that ``end`` is, or for a while if it does not come."""
        for _ in range(_MAX_IDLE_STEPS):
            state = self.step(state)
            if type(state) is not Suspension:
                break
            if state.place == end:
                state.is_before_break = True
                break
        return state

    def outermost_place(self) -> Place:  # TEMPORARY
        return self._vm.outermost_place()

    def can_suspend(self) -> bool:
        vm = self._vm
        if vm.fences:
            return False
        return vm.nesting == 1 and sys.exception() is vm.entry_exception and self._can_suspend()

    def can_break_now(self) -> bool:
        """Whether the running instruction can be left to run natively, from its start."""
        vm = self._vm
        if vm.frame is None or vm.ledger.actions != vm.actions_before or not self.can_suspend():
            return False
        bystanders.look_at(vm.frame, vm.host.library_files)
        return not bystanders.is_bystander(vm.frame.code.source)

    def suspend(self, cause: Refusal | None) -> Pause:
        self.cause = cause
        frames = chain_of(self._vm.frame)
        if self._vm.is_recording:
            liveness.drop_dead_values(self._vm, frames)
        self._suspension = suspend(frames, is_before_break=cause is not None)
        if self._vm.is_recording:
            self._suspension.originals = self._vm.numbers.originals
            generators.arrange(self._vm, self._suspension)
        return Pause.BREAK

    def note_creation(self, value: Any) -> None:
        """If effects cannot recreate this object, a graph break will go where it was made."""
        kind: Any = type(value)
        if _is_exotic(kind, self._vm.host.computed_types):
            self._vm.birthplaces[id(value)] = self._vm.outermost_place()

    def note_unwinding(self, frame: Frame, caller: Frame) -> None:
        """If the frame that was to stop ends in an exception, its caller stops instead."""
        if _is_stopping(frame) and not _is_stopping(caller):
            _stop_after_this(caller)

    def note_refusal(self, refusal: Refusal) -> None:
        """Arrange to stop once the instruction that is to be a break has run."""
        vm = self._vm
        for frame in chain_of(vm.frame):
            bystanders.look_at(frame, vm.host.library_files)
        # A region cannot end in these states, so the break is where the call entered them.
        entered, handled = vm.fences[:1], sys.exception()
        while not entered and handled is not None and handled is not vm.entry_exception:
            entered = [vm.raised_at[id(handled)]] if id(handled) in vm.raised_at else []
            handled = handled.__context__
        here = vm.outermost_place()
        place = entered[0] if entered else here
        depth = 0 if refusal.reason in _UNSPLITTABLE else self.breaks.depth_for(place)
        if depth:
            self.spoiled_at = place[:depth]
        if depth and place is here:
            _stop_after_this(chain_of(vm.outer_frame or vm.frame)[depth - 1])


@functools.lru_cache(maxsize=1024)
def _is_exotic(kind: Any, computed: tuple[type, ...]) -> bool:
    common = (*computed, int, float, str, tuple, list, dict, type, types.NoneType)
    return (
        not issubclass(kind, common)
        and kind not in RECIPE_KINDS
        and native_base(kind) is not object
    )


class _ComparedReads(list[Read]):
    """Refuses the first read that gives another constant than it gave in the last capture."""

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
    """Instructions in which every one but the running one asks to stop."""

    def __init__(self, code: Code, at: int) -> None:
        self._instructions, self._at = code.instructions, at

    def __getitem__(self, index: int) -> Any:
        original = self._instructions[index]
        return original if index == self._at else (_after_break, original)


def _frames_for_one_step(state: Suspension) -> list[Frame]:
    frames = resume(state.place, state.values, lambda code: code)
    state.values, state.originals = (), None  # or they would outlive the variables
    _stop_after_this(frames[-1])
    return frames


def _is_stopping(frame: Frame) -> bool:
    return isinstance(frame.code.instructions, _Stopping)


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
    """The rest of a call, as a function of its frames' values. Calling it runs it eagerly."""

    def __init__(self, place: Place, *_: Any) -> None:  # TEMPORARY: the second argument
        self.place = place

    def __call__(self, *values: Any) -> Any:
        frames = resume(self.place, values, lambda code: code)
        base = frames[0]
        execution.run(Interpreter(host=None), base, opened=frames)
        return base.stack.pop()
