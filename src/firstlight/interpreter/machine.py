"""Runs Python code on real values, and notes in a ledger what it reads and writes."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import types
from collections.abc import Generator, Iterator
from typing import Any, Protocol

from firstlight.diagnostics import UNKNOWN_LOCATION, Location, Reason, Refusal
from firstlight.interpreter import attributes, exceptions, models, standins
from firstlight.interpreter.decode311 import decode
from firstlight.interpreter.frame import Code, Frame, bind_arguments
from firstlight.interpreter.instructions import Pause
from firstlight.interpreter.ledger import Ledger, Slot
from firstlight.interpreter.rules import Model
from firstlight.interpreter.values import MISSING, describe, is_constant, is_immutable_class

SUPPORTED_VERSIONS = {(3, 11)}
MAX_STEPS = 5_000_000  # jumps and calls
MAX_READS = 1_000_000

_FRAMES_PER_NESTING = 16  # of our own, at most, between one `_run` and the next
_FRAME_READERS = {"_getframe", "currentframe"}
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_OWN_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_FILES = os.path.dirname(os.__file__) + os.sep


class Host(Protocol):
    """The library whose values the program computes with."""

    computed_types: tuple[type, ...]  # a replay makes these anew; the host follows them itself
    library_files: str  # the folder of its Python code, which is never blamed for anything

    def first_sight(self, value: Any, slot: Slot) -> None:
        """The call has reached this old object."""

    def model_of(self, function: Any) -> Model | None:
        """How to call a C function, type or field descriptor of the host's."""

    def override_of(self, code: types.CodeType) -> Model | None:
        """How to call a Python function that is not to be interpreted."""

    def trusts(self, code: types.CodeType) -> bool:
        """Whether C code may call this Python code without the interpreter following it."""

    def pause(self) -> contextlib.AbstractContextManager[None]:
        """Leave out of the recording what happens inside."""

    def stop(self) -> None:
        """The recording has been given up."""


class Machine:
    """Interprets one call.

    What it cannot follow, it refuses. The call still runs to its end, natively from there on but
    for the frames that are open, and ``refusal`` says why there is no recording.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self.ledger = Ledger(host.first_sight, self._refuse_unguardable)
        self.numbers = self.ledger.numbers
        self.refusal: Refusal | None = None
        self.is_recording = True
        self.frame: Frame | None = None
        self.entry_exception = sys.exception()
        self.addresses: dict[int, Any] = {}  # objects whose ids the program holds, unguarded
        self.trusted: set[types.CodeType] = set()  # C may call these: they have been followed
        self.is_hashing = False
        self.memo: dict[Any, Any] = {}  # for models that must remember something
        self._class_attributes: dict[tuple[type, str], Any] = {}
        self._ancestries: dict[type, tuple[type, ...]] = {}
        self._codes: dict[int, Code | str] = {}
        self._overrides: dict[int, tuple[Model | None, types.CodeType]] = {}
        self._suspended: set[Frame] = set()
        self._depth = self._nesting = self._steps = 0
        self._depth_limit = sys.getrecursionlimit() - _stack_depth() - 50

    def refuse(self, reason: Reason, detail: str, location: Location | None = None) -> None:
        if self.is_recording:
            self.refusal = Refusal(reason, detail, location or self.location())
            self.stop()

    def stop(self) -> None:
        self.is_recording = False
        self.ledger.close()
        self.host.stop()

    def forget(self) -> None:
        """Let go of the program's objects now, not when the collector finds this machine."""
        held = (self.memo, self.addresses, self._class_attributes, self._suspended)
        for container in (*held, self.ledger.writes):
            container.clear()
        self.entry_exception = None

    def finish(self) -> None:
        """The call has returned."""
        for frame in self._suspended:
            if frame.next - 1 in frame.code.handlers:
                location = Location(frame.code.source.co_filename, frame.line)
                self.refuse(Reason.ESCAPING_OBJECT, "a generator has yet to clean up", location)
                break

    def location(self) -> Location:
        """The innermost line that is the user's, or failing that a library's."""
        frame, fallback = self.frame, None
        while frame is not None:
            file = frame.code.source.co_filename
            if not file.startswith(_OWN_FILES):
                is_standard = (
                    file.startswith((_STANDARD_FILES, "<frozen")) and "-packages" not in file
                )
                if not is_standard and not file.startswith(self.host.library_files):
                    return Location(file, frame.line)
                fallback = fallback or frame
            frame = frame.caller
        if fallback is None:
            return UNKNOWN_LOCATION
        return Location(fallback.code.source.co_filename, fallback.line)

    def count_step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS or len(self.ledger.reads) > MAX_READS:
            self.refuse(Reason.TOO_MANY_OPS, "the call runs too much Python to record")

    # Classes

    def lookup(self, cls: type, name: str) -> Any:
        """A class's own or inherited attribute, unbound, or MISSING."""
        value = self._class_attributes.get((cls, name), self)
        if value is self or not self.is_recording:
            value = self._class_attributes[cls, name] = self.lookup_in(self.ancestry(cls), name)
        return value

    def lookup_in(self, classes: tuple[type, ...], name: str) -> Any:
        for cls in classes:
            if is_immutable_class(cls):
                value = vars(cls).get(name, MISSING)
                if not is_constant(value):
                    self.ledger.pin(value)
            else:
                value = self.ledger.item(self.ledger.class_dict(cls), name)
            if value is not MISSING:
                return value
        return MISSING

    def ancestry(self, cls: type) -> tuple[type, ...]:
        classes = self._ancestries.get(cls)
        if classes is None or not self.is_recording:
            classes = self._ancestries[cls] = _get_mro(cls)
            if not is_immutable_class(cls):
                self.ledger.expect(classes, _get_mro, cls)
        return classes

    def forget_classes(self) -> None:
        self._class_attributes.clear()

    # Calls

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        outcome = self.dispatch(callee, args, kwargs)
        if type(outcome) is not Frame:
            return outcome
        self._run(outcome)
        return outcome.stack.pop()

    def dispatch(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call as far as its result, or as far as the Frame that will give the result."""
        kind = type(callee)
        if not self.is_recording:
            model = models.frame_reader(callee)
            return model(self, callee, args, kwargs) if model else self.native(callee, args, kwargs)
        if kind is types.FunctionType:
            return self._enter(callee, args, kwargs)
        if kind is types.MethodType:
            receiver = self.ledger.field(callee, "__self__")
            return self.dispatch(self.ledger.field(callee, "__func__"), (receiver, *args), kwargs)
        if kind in models.C_CALLABLES:
            return models.call_c(self, callee, args, kwargs)
        method = attributes.special(self, callee, "__call__")
        if method is MISSING:
            return self.native(callee, args, kwargs)
        return self.dispatch(method, args, kwargs)

    def native(
        self, function: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Call C code that has been cleared, and refuse if it calls Python code that has not."""
        if not self.is_recording:
            if self.frame is None:
                return function(*args, **kwargs or {})
            return standins.call_from(self.frame, function, args, kwargs or {})
        previous = sys.gettrace()
        try:
            sys.settrace(self._tripwire)
            return function(*args, **kwargs or {})
        finally:
            sys.settrace(previous)

    def opaque(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Make a call that cannot be recorded."""
        self.refuse(Reason.OPAQUE_CALL, f"{describe(function)} cannot be recorded")
        return self.native(function, args, kwargs)

    @contextlib.contextmanager
    def aside(self, what: str | None = None) -> Iterator[None]:
        """Run natively what happens only once, such as filling a cache. No replay repeats it.

        If ``what`` is named, no guard covers its failing.
        """
        try:
            with self.host.pause():
                yield
        except BaseException as error:
            if what is not None:
                self.refuse(Reason.OPAQUE_CALL, f"{what} raised {type(error).__name__}")
            raise

    def _tripwire(self, frame: types.FrameType, event: str, arg: Any) -> None:
        caller, code = frame.f_back, frame.f_code
        is_callback = caller is not None and caller.f_code is _NATIVE
        if is_callback and code not in self.trusted and not self.host.trusts(code):
            self.refuse(Reason.HIDDEN_CALLBACK, f"C code calls {code.co_qualname}")

    def _refuse_unguardable(self, value: Any) -> None:
        self.refuse(Reason.OPAQUE_OBJECT, f"{describe(value)} made by the call is used as a key")

    def _enter(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source = self.ledger.field(function, "__code__")
        if id(source) not in self._overrides:
            override = self.host.override_of(source) or models.OVERRIDES.get(source)
            self._overrides[id(source)] = override, source
        override = self._overrides[id(source)][0]
        return (override or Machine.interpret)(self, function, args, kwargs)

    def interpret(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Like ``dispatch``, for a Python function whose code has been guarded."""
        ledger, source = self.ledger, function.__code__
        code = self._codes.get(id(source))
        if code is None:
            code = self._codes[id(source)] = _decode(source)
        self.count_step()
        if max(self._depth, self._nesting * _FRAMES_PER_NESTING) > self._depth_limit:
            self.refuse(Reason.TOO_MANY_OPS, "the calls nest too deeply")
        if isinstance(code, str):
            location = Location(source.co_filename, source.co_firstlineno)
            self.refuse(Reason.UNSUPPORTED_CODE, f"{source.co_qualname} uses {code}", location)
        if isinstance(code, str) or not self.is_recording:
            return self.native(function, args, kwargs)

        values = bind_arguments(ledger, function, code, args, kwargs)
        if values is None:
            return function(*args, **kwargs)  # raises the true TypeError, and runs nothing
        ledger.pin(function.__builtins__)
        frame = Frame(code, ledger.field(function, "__globals__"), function.__builtins__, values)
        if not source.co_flags & inspect.CO_GENERATOR:
            return frame
        generator: Any = self._generate(frame)
        generator.__name__, generator.__qualname__ = function.__name__, function.__qualname__
        return generator

    def _generate(self, frame: Frame) -> Generator[Any, Any, Any]:
        """A real generator around an interpreted frame, so that any code can use it."""
        thrown: BaseException | None = None
        while (pause := self._run(frame, thrown)) is not Pause.RETURN:
            thrown = None
            self._suspended.add(frame)
            try:
                if pause is Pause.YIELD:
                    frame.stack.append((yield frame.stack.pop()))
                else:
                    delegate, resume_at = frame.stack.pop()
                    frame.stack.append((yield from delegate))
                    frame.next = resume_at
            except BaseException as error:
                thrown = error
            self._suspended.discard(frame)
        return frame.stack.pop()

    def _run(self, base: Frame, error: BaseException | None = None) -> Pause:
        """Run a frame, and those that it calls, until it returns or yields."""
        frame, depth = base, self._depth
        base.caller, self.frame = self.frame, base
        self._nesting += 1
        try:
            while True:
                if error is not None:
                    frame = self.frame = self._unwind(frame, base, error)
                    error = None
                try:
                    while True:
                        instruction, arg = frame.code.instructions[frame.next]
                        frame.next += 1
                        outcome = instruction(self, frame, arg)
                        if outcome is None:
                            continue
                        if type(outcome) is Frame:
                            outcome.caller, frame = frame, outcome
                            self._depth += 1
                        elif frame is base:
                            return outcome
                        else:
                            assert frame.caller is not None
                            frame.caller.stack.append(frame.stack.pop())
                            frame = frame.caller
                            self._depth -= 1
                        self.frame = frame
                except BaseException as raised:
                    error = raised
        finally:
            self.frame, base.caller, error = base.caller, None, None
            self._depth = depth
            self._nesting -= 1

    def _unwind(self, frame: Frame, base: Frame, error: BaseException) -> Frame:
        """The frame that handles the error, ready to go on."""
        if isinstance(error, (KeyboardInterrupt, MemoryError, RecursionError)):
            self.refuse(Reason.OPAQUE_CALL, f"{type(error).__name__} was raised")
        while True:
            standins.add_to_traceback(error, frame)
            handler = frame.code.handlers.get(frame.next - 1)
            if handler is not None:
                del frame.stack[handler.depth :]
                frame.stack += (frame.next, error) if handler.wants_position else (error,)
                frame.next = handler.target
                return frame
            if frame is base:
                exceptions.propagate(error)
            assert frame.caller is not None
            frame = frame.caller
            self._depth -= 1


_NATIVE = Machine.native.__code__
_get_mro = vars(type)["__mro__"].__get__


def _decode(source: types.CodeType) -> Code | str:
    """The decoded code, or what it uses that only CPython can run."""
    if source.co_flags & _ASYNC:
        return "async"
    if not _FRAME_READERS.isdisjoint(source.co_names):
        return "its own frame"
    return decode(source)


def _stack_depth() -> int:
    frame, depth = inspect.currentframe(), 0
    while frame is not None:
        frame, depth = frame.f_back, depth + 1
    return depth
