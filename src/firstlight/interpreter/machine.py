"""Runs Python code on real values, and notes in a ledger what it reads and writes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

from firstlight.diagnostics import OWN_FILES, UNKNOWN_LOCATION, Location, Reason, Refusal
from firstlight.interpreter import decoding, execution
from firstlight.interpreter.breaks.frames import RECIPE_KINDS, Place, chain_of, place_of
from firstlight.interpreter.breaks.regions import Breaker
from firstlight.interpreter.frame import Code, Frame, bind_arguments
from firstlight.interpreter.models import table, warning
from firstlight.interpreter.models.rules import Model
from firstlight.interpreter.native import signals, tracebacks
from firstlight.interpreter.native.callbacks import Tripwire, handles_a_signal
from firstlight.interpreter.native.catch_warnings import catching_warnings
from firstlight.interpreter.native.faults import RehearsalFailed, fail, relay
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state.ledger import CONTAINERS, Ledger, Part, Slot
from firstlight.interpreter.state.lifetimes import Lifetimes
from firstlight.interpreter.state.values import (
    MISSING,
    describe,
    is_constant,
    is_immutable_class,
    is_standard_library,
    native_base,
)

SUPPORTED_VERSIONS = decoding.SUPPORTED_VERSIONS
MAX_STEPS = 5_000_000  # jumps and calls
MAX_READS = 1_000_000

_FRAMES_PER_NESTING = 16  # of our own, at most, between one run of frames and the next
_FRAMES_PER_CALL = 24  # twice those of a model, so that half the stack is left to CPython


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

    def __init__(self, host: Host | None) -> None:
        """Without a host it records nothing, and only runs frames that are open already."""
        self.is_recording = host is not None
        self.host = host = host or _NO_HOST
        self.ledger = Ledger(host.first_sight, self._refuse_unguardable, self._before_change)
        self.lifetimes = Lifetimes(self)
        self.numbers = self.ledger.numbers
        self.refusal: Refusal | None = None
        self.frame: Frame | None = None
        self.outer_frame: Frame | None = None  # in a nested run, the top of the outermost one
        self.actions_before = 0  # the ledger's count when the running instruction began
        self.breaker: Breaker | None = None  # without one, a call is a single region
        self.entry_exception = sys.exception()
        self.addresses: dict[int, Any] = {}  # objects whose ids the program holds, unguarded
        self.trusted: set[types.CodeType] = set()  # C may call these: they have been followed
        self.trusts_library = 0  # while positive, C may call the host's Python too
        self.untouchable: dict[int, str] = {}  # by id, old objects that may only be passed on
        self.has_weak_references = False  # to what the call has made
        self.hashed: list[Any] | None = None  # in a rehearsal, the objects whose addresses it uses
        self.was_interrupted = False  # then the refusal says nothing about later calls
        self.repeats_warnings = False  # that C code gave
        self.memo: dict[Any, Any] = {}  # for models that must remember something
        self.models: dict[Any, Model] = {}  # of the C functions called so far
        self.routes: dict[tuple[int, str], Any] = {}  # where instances of a class keep a name
        self.unfinished: set[Frame] = set()  # of generators that wait inside a `try` or `with`
        self.birthplaces: dict[int, Place] = {}  # by id
        self.raised_at: dict[int, Place] = {}  # by id, of the exceptions that are being handled
        self.fences: list[Place] = []  # where the call entered each state that no region can
        self.depth = self.nesting = 0  # of interpreted frames, and of runs of them
        self._class_attributes: dict[tuple[int, str], Any] = {}
        self._ancestries: dict[int, tuple[type, ...]] = {}
        self._codes: dict[int, Code | str] = {}
        self._overrides: dict[int, tuple[Model | None, types.CodeType]] = {}
        self._steps = self._open_calls = 0
        if self.is_recording:
            self.generators: WeakKeyDictionary[Any, Frame] = WeakKeyDictionary()  # the call's own
            self._depth_limit = sys.getrecursionlimit() - _stack_depth() - 50
            self._tripwire = Tripwire(self._on_callback)
        else:
            self.ledger.close()

    def refuse(self, reason: Reason, detail: str, location: Location | None = None) -> None:
        if self.is_recording:
            self.refusal = Refusal(reason, detail, location or self.location())
            if self.breaker is not None:
                self.breaker.note_refusal(self.refusal)
            self.stop()

    def break_or_refuse(
        self, reason: Reason, detail: str, location: Location | None = None
    ) -> None:
        """For a caller that may be left by an exception, with its work half done."""
        self.break_if_possible(reason, detail, location)
        self.refuse(reason, detail, location)

    def break_if_possible(
        self, reason: Reason, detail: str, location: Location | None = None
    ) -> None:
        if self.is_recording and self.hashed is not None:
            raise RehearsalFailed
        if self.is_recording and self.breaker is not None and self.breaker.can_split_now():
            raise execution.SplitRequest(Refusal(reason, detail, location or self.location()))

    def outermost_place(self) -> Place:
        return place_of(chain_of(self.outer_frame or self.frame))

    def note_birth(self, value: Any) -> None:
        """If effects cannot make this again, a break here lets it be made natively."""
        kind: Any = type(value)
        if self.breaker is not None and _is_exotic(kind, self.host.computed_types):
            self.birthplaces[id(value)] = self.outermost_place()

    def raise_fence(self, outside_library: bool = False) -> None:
        """No region can start in the state just entered, so a split takes the entering with it."""
        place = self.outermost_place()
        while outside_library and place and self.is_library(place[-1][0].co_filename):
            place = place[:-1]
        self.fences.append(place)

    def lower_fence(self) -> None:
        if self.fences:
            self.fences.pop()
        else:
            self.refuse(Reason.TORCH_STATE, "the call leaves a state that it has not entered")

    def is_library(self, file: str) -> bool:
        return is_standard_library(file) or file.startswith(self.host.library_files)

    def is_plumbing(self, code: types.CodeType) -> bool:
        """Whether this is Python that only the recording has put under a C call."""
        return self.host.trusts(code) and code.co_filename.startswith(self.host.library_files)

    def stop(self) -> None:
        self.is_recording = False
        self.ledger.close()
        self.unfinished.clear()
        self.generators.clear()
        self.routes.clear()
        self._tripwire.close()
        self.host.stop()

    def forget(self) -> None:
        """Let go of the program's objects now, not when the collector finds this machine."""
        self.forget_classes()
        ledger = self.ledger
        for container in (self.memo, self.addresses, self.models, ledger.writes, ledger.makers):
            container.clear()
        self.entry_exception = None

    def finish(self) -> None:
        """The call has returned."""
        if self.fences:
            self.refuse(Reason.TORCH_STATE, "the call does not leave a state that it has entered")
        if self.ledger.published.has_changed():
            self.refuse(Reason.ESCAPING_OBJECT, "another thread changes what the call has stored")
        for frame in list(self.unfinished):
            location = Location(frame.code.source.co_filename, frame.line)
            self.refuse(Reason.ESCAPING_OBJECT, "a generator has yet to clean up", location)

    def location(self) -> Location:
        """The innermost line that is the user's, or failing that a library's."""
        frame, fallback = self.frame, None
        while frame is not None:
            file = frame.code.source.co_filename
            if not file.startswith(OWN_FILES):
                if not self.is_library(file):
                    return Location(file, frame.line)
                fallback = fallback or frame
            frame = frame.caller
        if fallback is None:
            return UNKNOWN_LOCATION
        return Location(fallback.code.source.co_filename, fallback.line)

    def count_step(self) -> None:
        if signals.pending:
            self._run_signal_handlers()
        self._steps += 1
        if self._steps > MAX_STEPS or len(self.ledger.reads) > MAX_READS:
            self.refuse(Reason.TOO_MANY_OPS, "the call runs too much Python to record")

    def _run_signal_handlers(self) -> None:
        with self.host.pause():
            signals.run_pending()

    # Classes

    def lookup(self, cls: type, name: str) -> Any:
        """A class's own or inherited attribute, unbound, or MISSING."""
        value = self._class_attributes.get((id(cls), name), self)
        if value is self or not self.is_recording:
            value = self.lookup_in(self.ancestry(cls), name)
            if self.is_recording:
                self._class_attributes[id(cls), name] = value
        return value

    def lookup_in(self, classes: tuple[type, ...], name: str) -> Any:
        for cls in classes:
            if is_immutable_class(cls):
                value = vars(cls).get(name, MISSING)
                if not is_constant(value):
                    self.ledger.add_constant(value)
            else:
                value = self.ledger.item(self.ledger.class_dict(cls), name)
            if value is not MISSING:
                return value
        return MISSING

    def ancestry(self, cls: type) -> tuple[type, ...]:
        classes = self._ancestries.get(id(cls))
        if classes is None or not self.is_recording:
            # Some C types have no MRO until an attribute of theirs is first asked for.
            classes = self._ancestries[id(cls)] = _get_mro(cls) or cls.__mro__
            if not is_immutable_class(cls):
                self.ledger.expect(classes, _get_mro, cls)
        return classes

    def forget_classes(self) -> None:
        self._class_attributes.clear()
        self._ancestries.clear()
        self.routes.clear()

    # Calls

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._open_calls += 1
        try:
            if self.is_recording and self._open_calls * _FRAMES_PER_CALL > self._depth_limit:
                self.refuse(Reason.TOO_MANY_OPS, "a value nests too deeply")
            outcome = self.dispatch(callee, args, kwargs)
        finally:
            self._open_calls -= 1
        if type(outcome) is not Frame:
            return outcome
        execution.run(self, outcome)
        return outcome.stack.pop()

    def dispatch(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call as far as its result, or as far as the Frame that will give the result."""
        kind = type(callee)
        if not self.is_recording:
            model = table.frame_reader(callee)
            return model(self, callee, args, kwargs) if model else self.native(callee, args, kwargs)
        if kind is types.FunctionType:
            return self._enter(callee, args, kwargs)
        if kind is types.MethodType:
            if self.ledger.is_old(callee):
                self.ledger.field(callee, "__self__")
                self.ledger.field(callee, "__func__")
            return self.dispatch(callee.__func__, (callee.__self__, *args), kwargs)
        if kind in table.C_CALLABLES:
            return table.call_c(self, callee, args, kwargs)
        if kind is attributes.INSTANCE_METHOD:
            return self.dispatch(callee.__func__, args, kwargs)
        method = attributes.special(self, callee, "__call__")
        if method is MISSING:
            return self.native(callee, args, kwargs)
        return self.dispatch(method, args, kwargs)

    def native(
        self, function: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Call C code that has been cleared, and refuse if it calls Python code that has not."""
        self.ledger.actions += 1
        if self.is_recording:
            heard: list[tuple[str, type]] = []
            try:
                return catching_warnings(heard, self._tripwire.call, function, args, kwargs or {})
            finally:
                for text, category in heard:
                    warning.pass_on(self, text, category)
        if signals.pending:
            self._run_signal_handlers()  # the call may block
        if self.frame is None:
            return relay(function, *args, **kwargs or {})
        return tracebacks.call_from(self.frame, function, args, kwargs or {})

    def opaque(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Make a call that cannot be recorded."""
        self.break_or_refuse(Reason.OPAQUE_CALL, f"{describe(function)} cannot be recorded")
        return self.native(function, args, kwargs)

    @contextlib.contextmanager
    def aside(self, what: str | None = None) -> Iterator[None]:
        """Run natively what happens only once, such as filling a cache. No replay repeats it.

        If ``what`` is named, no guard covers its failing.
        """
        self.ledger.actions += 1
        try:
            with self.host.pause():
                yield
        except BaseException as error:
            if what is not None:
                self.refuse(Reason.OPAQUE_CALL, f"{what} raised {type(error).__name__}")
            raise

    @contextlib.contextmanager
    def sparing_writes(self, what: str) -> Iterator[None]:
        """Refuses if code that runs aside changes what the call has stored, which no guard sees."""
        has_overwritten = self.ledger.watch_writes()
        yield
        if has_overwritten():
            self.refuse(Reason.OPAQUE_CALL, f"{what} changes what the call has stored")

    def _on_callback(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if self.trusts_library > 0 and code.co_filename.startswith(self.host.library_files):
            return
        if not (code in self.trusted or self.host.trusts(code) or handles_a_signal(frame)):
            self.refuse(Reason.HIDDEN_CALLBACK, f"C code calls {code.co_qualname}")

    def _before_change(self, owner: Any, part: Part | None) -> None:
        is_old = self.ledger.is_old(owner)
        if self.hashed is not None:
            # Filling in a cached hash happens once, however often the method runs.
            value = part.peek() if part else MISSING
            if (is_old and not part) or not (value is MISSING or value is None):
                raise RehearsalFailed
        elif is_old and part is not None:
            self.lifetimes.before_overwrite(part, self.ledger.is_known(part))
        elif is_old and not issubclass(type(owner), CONTAINERS):
            self.lifetimes.before_drop(owner, None, [])  # such as a tensor's gradient

    def _refuse_unguardable(self, value: Any) -> None:
        self.refuse(Reason.OPAQUE_OBJECT, f"{describe(value)} made by the call is used as a key")

    def _enter(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source = self.ledger.field(function, "__code__")
        if id(source) not in self._overrides:
            override = self.host.override_of(source) or table.OVERRIDES.get(source)
            self._overrides[id(source)] = override, source
        override = self._overrides[id(source)][0]
        return (override or Machine.interpret)(self, function, args, kwargs)

    def interpret(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Like ``dispatch``, for a Python function whose code has been guarded."""
        ledger, source = self.ledger, function.__code__
        code = self._codes.get(id(source))
        if code is None:
            code = decoding.decode(source)
            if self.breaker is not None and not isinstance(code, str):
                code = self.breaker.breaks.mark(code)
            self._codes[id(source)] = code
            ledger.sources.append(source)
        self.count_step()
        if max(self.depth, self.nesting * _FRAMES_PER_NESTING) > self._depth_limit:
            self.refuse(Reason.TOO_MANY_OPS, "the calls nest too deeply")
        if isinstance(code, str):
            location = Location(source.co_filename, source.co_firstlineno)
            self.break_or_refuse(
                Reason.UNSUPPORTED_CODE, f"{source.co_qualname} uses {code}", location
            )
        if isinstance(code, str) or not self.is_recording:
            return self.native(function, args, kwargs)

        values = bind_arguments(ledger, function, code, args, kwargs)
        if values is None:
            fail(function, *args, **kwargs)
        ledger.add_constant(function.__builtins__)
        frame = Frame(code, ledger.field(function, "__globals__"), function.__builtins__, values)
        if not source.co_flags & inspect.CO_GENERATOR:
            return frame
        generator: Any = execution.generate(self, frame)
        generator.__name__, generator.__qualname__ = function.__name__, function.__qualname__
        self.generators[generator] = frame
        return generator


class _NoHost:
    def pause(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def trusts(self, code: types.CodeType) -> bool:
        return False

    def first_sight(self, value: Any, slot: Slot) -> None: ...


_NO_HOST = cast("Host", _NoHost())


def idle_machine() -> Machine:
    return Machine(None)


@functools.lru_cache(maxsize=1024)
def _is_exotic(kind: Any, computed: tuple[type, ...]) -> bool:
    common = (*computed, int, float, str, tuple, list, dict, type, types.NoneType)
    return (
        not issubclass(kind, common)
        and kind not in RECIPE_KINDS
        and native_base(kind) is not object
    )


_get_mro = vars(type)["__mro__"].__get__


def _stack_depth() -> int:
    frame, depth = inspect.currentframe(), 0
    while frame is not None:
        frame, depth = frame.f_back, depth + 1
    return depth
