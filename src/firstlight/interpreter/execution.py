"""The run loop, which executes instructions, pushes and pops frames, and unwinds exceptions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator
from typing import Any

from firstlight.diagnostics import CaptureError, Reason, Refusal
from firstlight.interpreter.frame import Frame, Pause
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.native import faults, tracebacks
from firstlight.interpreter.protocols import exceptions

_RERAISE, _BREAK = Pause.RERAISE, Pause.BREAK


def run(
    vm: Machine,
    base: Frame,
    error: BaseException | None = None,
    opened: list[Frame] | None = None,
    must_stop: Callable[[Frame], bool] | None = None,
) -> Pause:
    """Run a frame and its callees until it returns, yields or ends a region.

    To resume a stack of frames, pass them all as ``opened``. The list is emptied.
    ``must_stop`` is asked before each instruction, and has suspended the frames if it says yes.
    """
    frame, depth, ledger = base, vm.depth, vm.ledger
    operands: list[Any] = []
    had_acted = ledger.actions != vm.actions_before
    ledger.actions = actions = actions_on_entry = ledger.actions + 1
    is_reraised = False
    base.caller, vm.frame = vm.frame, base
    vm.nesting += 1
    if vm.nesting == 2:
        vm.outer_frame = base.caller
    if opened:
        frame = vm.frame = opened[-1]
        vm.depth += len(opened) - 1
        opened.clear()
    try:
        while True:
            if error is not None:
                frame = vm.frame = _unwind(vm, frame, base, error, is_reraised)
                error = None
            try:
                while True:
                    instruction, arg = frame.code.instructions[frame.at]
                    operands = frame.stack.copy()
                    actions = vm.actions_before = ledger.actions
                    if must_stop is not None and must_stop(frame):
                        return _BREAK
                    outcome = instruction(vm, frame, arg)
                    if outcome is None:
                        frame.at += 1
                    elif type(outcome) is int:
                        frame.at = outcome
                    elif type(outcome) is Frame:
                        outcome.caller = frame
                        frame = vm.frame = outcome
                        outcome = None  # It would keep the locals alive after the return.
                        vm.depth += 1
                    elif outcome is _RERAISE:
                        error, is_reraised = frame.stack.pop(), True
                        break
                    elif frame is base or outcome is _BREAK:
                        return outcome
                    else:
                        assert frame.caller is not None
                        frame.caller.stack.append(frame.stack.pop())
                        frame = vm.frame = frame.caller
                        frame.at += 1
                        vm.depth -= 1
            except faults.BreakRequest as request:
                frame.stack[:] = operands
                assert vm.breaker is not None
                return vm.breaker.suspend(*request.args)
            except faults.Retry:
                frame.stack[:] = operands
            except faults.DryRunFailed:
                raise
            except BaseException as raised:
                error, is_reraised = raised, False
                did_nothing = ledger.actions == actions
                if vm.is_recording and faults.is_fault(raised):
                    error = _recover(vm, frame, raised, operands, did_nothing)
                elif vm.is_recording and type(raised) is RecursionError and did_nothing:
                    # The interpreter needs more stack than CPython, so retry natively.
                    vm.refuse(Reason.TOO_MANY_OPS, "a value nests too deeply")
                    frame.stack[:], error = operands, None
    finally:
        vm.frame, base.caller, error = base.caller, None, None
        operands.clear()  # An exception among them would form a cycle through its traceback.
        # The instruction that entered this loop can be run again only if neither has done anything.
        vm.actions_before = -1 if had_acted else actions_on_entry
        vm.depth = depth
        vm.nesting -= 1
        if vm.nesting < 2:
            vm.outer_frame = None


def _recover(
    vm: Machine, frame: Frame, fault: BaseException, operands: list[Any], did_nothing: bool
) -> BaseException | None:
    """Handle a bug in the interpreter. Returns the error to raise, or None to retry natively."""
    detail = f"the interpreter raised {faults.describe_error(fault)}"
    vm.refuse(Reason.COMPILER_FAULT, detail)
    if did_nothing:
        frame.stack[:] = operands
        return None
    error = CaptureError(Refusal(Reason.COMPILER_FAULT, detail, vm.location()))
    error.__cause__ = fault
    return error


def _unwind(
    vm: Machine, frame: Frame, base: Frame, error: BaseException, is_reraised: bool
) -> Frame:
    """Return the frame that handles the error, at its handler, or raise if there is none."""
    if faults.is_interruption(error):
        vm.was_interrupted |= vm.is_recording
        vm.refuse(Reason.OPAQUE_CALL, f"{type(error).__name__} was raised")
    if vm.is_recording:
        vm.raised_at.setdefault(id(error), vm.outermost_place())
    while True:
        if not is_reraised:
            tracebacks.add_to_traceback(error, frame, vm.is_recorder_code)
        handler, is_reraised = frame.code.handlers.get(frame.at), False
        if handler is not None:
            del frame.stack[handler.depth :]
            frame.stack += (frame.at, error) if handler.wants_position else (error,)
            frame.at = handler.target
            return frame
        tracebacks.show_variables(error, frame)
        if frame is base:
            try:
                exceptions.propagate(error)
            finally:
                del error  # Its traceback holds this frame, which would form a cycle.
        assert frame.caller is not None
        if vm.breaker is not None:
            vm.breaker.note_unwinding(frame, frame.caller)
        frame = frame.caller
        vm.depth -= 1


class Body:
    """The state of an interpreted generator. A later region may take it over."""

    __slots__ = ("frame", "is_handling", "pause", "vm")

    def __init__(self, vm: Machine, frame: Frame) -> None:
        self.vm, self.frame = vm, frame
        self.pause: Pause | None = None  # It is None until the first step.
        self.is_handling = False  # If so, only the real generator holds the handled exception.


def generate(vm: Machine, frame: Frame) -> Generator[Any, Any, Any]:
    """Wrap an interpreted frame in a real generator, so that native code can use it too."""
    return _drive(Body(vm, frame))


@faults.raises_for_program  # The program may throw into a generator that has not started.
def _drive(body: Body) -> Generator[Any, Any, Any]:
    """This waits at a single yield, so that the body alone says where the generator is."""
    thrown: list[BaseException] = []
    if body.pause is None:
        _resume(body, thrown)
    while body.pause is not Pause.RETURN:
        try:
            sent = yield body.frame.stack.pop()
            body.frame.stack.append(sent)
            del sent
        except BaseException as error:
            thrown.append(error)
        _resume(body, thrown)
    return body.frame.stack.pop()


def _resume(body: Body, thrown: list[BaseException]) -> None:
    """Take the sent value off the stack, and leave there the one that is yielded or returned."""
    vm, frame = body.vm, body.frame
    vm.unfinished.discard(frame)
    while body.pause is not Pause.RETURN:
        if body.pause is Pause.YIELD_FROM and _forward(frame, thrown):
            break
        if body.pause is Pause.YIELD and not thrown:
            frame.at += 1
        body.pause = run(vm, frame, thrown.pop() if thrown else None)
        if body.pause is not Pause.YIELD_FROM:
            break
        frame.stack.append(None)
    vm.ledger.actions += 1  # The instruction that took this step can no longer be run again.
    body.is_handling = sys.exception() is not None and sys.exception() is not vm.entry_exception
    if vm.is_recording and body.pause is not Pause.RETURN and frame.at in frame.code.handlers:
        vm.unfinished.add(frame)


@faults.raises_for_program
def _forward(frame: Frame, thrown: list[BaseException]) -> bool:
    """Take one step of ``yield from``, as PEP 380 defines it. Return whether it yields."""
    stack = frame.stack
    sent = None if thrown else stack.pop()
    try:
        if not thrown:
            stack.append(next(stack[-1]) if sent is None else stack[-1].send(sent))
            return True
        if isinstance(thrown[0], GeneratorExit):
            getattr(stack[-1], "close", lambda: None)()
        elif (throw := getattr(stack[-1], "throw", None)) is not None:
            stack.append(throw(thrown.pop()))
            return True
    except BaseException as error:
        if isinstance(error, StopIteration) and not thrown:
            stack[-1], frame.at = error.value, frame.code.instructions[frame.at][1]
            return False
        thrown[:] = [error]
    stack.pop()
    return False
