"""The state of one interpreted call, and the operations that instructions and models may use."""

from __future__ import annotations

import contextlib
import sys
import types
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from firstlight.diagnostics import OWN_FILES, UNKNOWN_LOCATION, Location, Reason, Refusal
from firstlight.interpreter.frame import Code, Frame, Pause, Place, chain_of, place_of
from firstlight.interpreter.native import signals
from firstlight.interpreter.native.faults import BreakRequest, DryRunFailed
from firstlight.interpreter.state.ledger import Ledger
from firstlight.interpreter.state.records import Lvalue, Slot
from firstlight.interpreter.state.values import (
    MISSING,
    describe,
    is_constant,
    is_immutable_class,
    is_standard_library,
)
from firstlight.trees import VALUE_TYPES

MAX_STEPS = 5_000_000  # Each jump and each call is one step.
MAX_READS = 1_000_000

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Model = Callable[["Machine", Any, Args, Kwargs], Any]
"""Makes the call ``function(*args, **kwargs)``, and notes what it reads and writes."""


class Host:
    """The library whose values the program computes with. This base class means plain Python."""

    computed_types: tuple[type, ...] = ()  # The host records these, and a replay recomputes them.
    library_files = "<none>"  # Messages blame the user's lines before any in this folder.

    def first_sight(self, value: Any, slot: Slot) -> None:
        """Called when the program first reaches an old object."""

    def model_of(self, function: Any) -> Model | None:
        """The model of one of the library's C functions, types or field descriptors."""
        return None

    def override_of(self, code: types.CodeType) -> Model | None:
        """The model that replaces a Python function."""
        return None

    def size_for_guards(self, number: int) -> int | None:
        """An old number that equals this varying one on each call, if guards can compute it."""
        return None

    def are_one(self, left: Any, right: Any) -> bool:
        """Whether eager has one object where a model has made these two."""
        return False

    def trusts(self, code: types.CodeType) -> bool:
        """Whether C code may call this Python code without the interpreter following it."""
        return False

    def pause(self) -> contextlib.AbstractContextManager[None]:
        """Leave what happens in the block out of the recording."""
        return contextlib.nullcontext()

    def stop(self) -> None:
        """Called when recording ends."""


class _PureHost(Host):
    """Hides the library from a trial, except for its immutable values, such as a shape."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.computed_types, self.library_files = host.computed_types, host.library_files

    def model_of(self, function: Any) -> Model | None:
        is_pure = getattr(function, "__objclass__", function) in VALUE_TYPES
        return self._host.model_of(function) if is_pure else None

    def override_of(self, code: types.CodeType) -> Model | None:
        if self._host.override_of(code) is not None:
            raise DryRunFailed
        return None

    def pause(self) -> contextlib.AbstractContextManager[None]:
        raise DryRunFailed


class BreakHandler(Protocol):
    """The machine's view of ``breaks.regions.Breaker``."""

    cache_misses: Counter[int]

    def mark(self, code: Code) -> Code: ...
    def can_break_now(self) -> bool: ...
    def suspend(self, cause: Refusal | None) -> Pause: ...
    def adopt(self, generator: Any) -> bool: ...
    def may_drop(self, generator: Any) -> bool: ...
    def note_creation(self, value: Any) -> Any: ...
    def note_unwinding(self, frame: Frame, caller: Frame) -> None: ...
    def note_refusal(self, refusal: Refusal) -> None: ...


class LifetimeChecks(Protocol):
    """The models' view of ``state.lifetimes.Lifetimes``."""

    is_resumed: bool

    def before_change(self, container: Any, method: str) -> None: ...
    def before_dereference(self, referent: Any) -> None: ...
    def before_watching(self, referent: Any, callback: Any) -> None: ...


class Machine(ABC):
    """Interprets one call. ``calls.Interpreter`` implements the abstract methods.

    After a refusal, the open frames are interpreted to their end and all else runs natively.
    """

    lifetimes: LifetimeChecks

    def __init__(self, host: Host | None) -> None:
        """With no host, the machine records nothing and only finishes frames that are open."""
        self.is_recording = host is not None
        self.host = host = host or Host()
        self.ledger = Ledger(host.first_sight, self._refuse_unguardable, self._on_change)
        self.numbers = self.ledger.numbers
        self.refusal: Refusal | None = None
        self.frame: Frame | None = None
        self.outer_frame: Frame | None = None  # This is the outermost run loop's top frame.
        self.actions_before = 0  # This is `ledger.actions` as the running instruction found it.
        self.breaker: BreakHandler | None = None  # Without one, a call is a single region.
        self.entry_exception = sys.exception()
        self.addresses: dict[int, Any] = {}  # The program holds these ids, so far unguarded.
        self.trusted: set[types.CodeType] = set()  # C may call these, as their reads are guarded.
        self.trusts_library = 0  # While it is positive, C may call the host's Python too.
        self.unsupported_objects: dict[int, str] = {}  # These old objects may only be passed on.
        self.has_weak_references = False
        self.hashed: list[Any] | None = None  # A dry run of a key's method has used these ids.
        self.was_interrupted = False  # If so, the refusal says nothing about later calls.
        self.repeats_warnings = False
        self.memo: dict[Any, Any] = {}  # Models keep their state here.
        self.at_finish: list[Callable[[], None]] = []  # Models check here what the call has done.
        self.models: dict[Any, Model] = {}
        self.attribute_cache: dict[tuple[int, str], Any] = {}
        self.unfinished: set[Frame] = set()  # These generators wait in a `try` or `with`.
        self.created_at: dict[int, Place] = {}
        self.raised_at: dict[int, Place] = {}  # The keys are ids of exceptions being handled.
        self.unbreakable_since: list[Place] = []  # No region can start in these states.
        self.depth = self.nesting = 0  # These count open frames and nested run loops.
        self._class_attributes: dict[tuple[int, str], Any] = {}
        self._ancestries: dict[int, tuple[type, ...]] = {}
        self._steps = 0
        if self.is_recording:
            self.generators: WeakKeyDictionary[Any, Frame] = WeakKeyDictionary()
        else:
            self.ledger.close()

    def refuse(self, reason: Reason, detail: str, location: Location | None = None) -> None:
        self._abandon_trial()
        if self.is_recording:
            self.refusal = Refusal(reason, detail, location or self.location())
            if self.breaker is not None:
                self.breaker.note_refusal(self.refusal)
            self.stop()

    def break_or_refuse(
        self, reason: Reason, detail: str, location: Location | None = None
    ) -> None:
        """End the region before this instruction, by raising, or else refuse the call."""
        self.break_if_possible(reason, detail, location)
        self.refuse(reason, detail, location)

    def break_if_possible(
        self, reason: Reason, detail: str, location: Location | None = None
    ) -> None:
        self._abandon_trial()
        if self.is_recording and self.hashed is not None:
            raise DryRunFailed
        if self.is_recording and self.breaker is not None and self.breaker.can_break_now():
            raise BreakRequest(Refusal(reason, detail, location or self.location()))

    def outermost_place(self) -> Place:
        return place_of(chain_of(self.outer_frame or self.frame))

    def enter_unbreakable(self, outside_library: bool = False) -> None:
        """Enter a state in which no region can start, so a graph break must go before it."""
        place = self.outermost_place()
        while outside_library and place and self.is_library(place[-1][0].co_filename):
            place = place[:-1]
        self.unbreakable_since.append(place)

    def leave_unbreakable(self) -> None:
        if self.unbreakable_since:
            self.unbreakable_since.pop()
        else:
            self.refuse(Reason.TORCH_STATE, "the call leaves a state that it has not entered")

    def is_library(self, file: str) -> bool:
        return is_standard_library(file) or file.startswith(self.host.library_files)

    def is_recorder_code(self, code: types.CodeType) -> bool:
        """Whether C calls this Python code only because the call is being recorded."""
        return self.host.trusts(code) and code.co_filename.startswith(self.host.library_files)

    @abstractmethod
    def stop(self) -> None:
        """Stop recording. The call itself goes on."""

    def forget(self) -> None:
        """Release the program's objects now, without waiting for the cycle collector."""
        self.forget_classes()
        ledger = self.ledger
        for container in (self.memo, self.addresses, self.models, ledger.writes, ledger.makers):
            container.clear()
        self.at_finish.clear()
        self.entry_exception = None

    def finish(self) -> None:
        """Refuse the call if it returns in a state that a replay could not reproduce."""
        while self.at_finish and self.is_recording:
            self.at_finish.pop()()
        if self.unbreakable_since:
            self.refuse(Reason.TORCH_STATE, "the call does not leave a state that it has entered")
        if self.ledger.shared.has_changed():
            self.refuse(Reason.ESCAPING_OBJECT, "another thread changes what the call has stored")
        for frame in list(self.unfinished):
            location = Location(frame.code.source.co_filename, frame.line)
            self.refuse(Reason.ESCAPING_OBJECT, "a generator stops inside try or with", location)

    def location(self) -> Location:
        """The innermost line of the user's code, or of a library's if there is none."""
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
        """Find an attribute in a class's MRO without binding it, or return MISSING."""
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
        self.attribute_cache.clear()

    # Calls

    @abstractmethod
    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call on the program's behalf, and return its result."""

    @abstractmethod
    def dispatch(self, callee: Any, args: Args, kwargs: Kwargs) -> Any:
        """Start a call. Returns its result, or the Frame that has yet to compute it."""

    @abstractmethod
    def interpret(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Like ``dispatch``, for a Python function whose code is guarded. Ignores overrides."""

    @abstractmethod
    def native(self, function: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        """Call C code whose reads are guarded, and refuse if it calls untrusted Python code."""

    def opaque(self, function: Any, args: Args, kwargs: Kwargs | None = None) -> Any:
        """Make a call that cannot be recorded."""
        self.break_or_refuse(Reason.OPAQUE_CALL, f"{_name_of(function, args)} cannot be recorded")
        return self.native(function, args, kwargs)

    def trial(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Interpret a call that the program does not make. Return MISSING if it is not pure."""
        saved = self.host, self.models, self.actions_before, self.ledger.actions
        self.host, self.models = _PureHost(self.host), {}
        try:
            return self.call(function, *args, **kwargs)
        except (DryRunFailed, Exception) as error:  # The function may raise anything.
            signals.reraise_if_asynchronous(error)
            return MISSING
        finally:
            self.host, self.models, self.actions_before, self.ledger.actions = saved

    def _abandon_trial(self) -> None:
        if type(self.host) is _PureHost:
            raise DryRunFailed

    @contextlib.contextmanager
    def unrecorded(self, what: str | None = None) -> Iterator[None]:
        """Run one-time work that no replay repeats, such as filling a cache.

        If ``what`` names the work, its failure refuses the call, because no guard predicts that.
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
    def protecting_writes(self, what: str) -> Iterator[None]:
        """Refuse if unrecorded code in the block changes a value that the call has stored."""
        has_overwritten = self.ledger.watch_writes()
        yield
        if has_overwritten():
            self.refuse(Reason.OPAQUE_CALL, f"{what} changes what the call has stored")

    def _on_change(self, owner: Any, part: Lvalue | None) -> None:
        if self.ledger.is_old(owner):
            self._abandon_trial()
        if id(owner) in self.ledger.borrowed:
            self.refuse(Reason.OPAQUE_CALL, "the call changes a result of an lru_cache")
        else:
            self._before_change(owner, part)

    @abstractmethod
    def _before_change(self, owner: Any, part: Lvalue | None) -> None:
        """Called by the ledger before each write."""

    def _refuse_unguardable(self, value: Any) -> None:
        self.refuse(Reason.OPAQUE_OBJECT, f"{describe(value)} made by the call is used as a key")


_get_mro = vars(type)["__mro__"].__get__


def _name_of(function: Any, args: Args) -> str:
    """A function that Cython has made is reached through a slot of its type, and has a name."""
    is_slot = type(function) is types.WrapperDescriptorType and len(args) > 0
    if is_slot and function.__name__ in ("__call__", "__get__"):
        getter: Any = vars(function.__objclass__).get("__qualname__")
        if type(getter) is types.GetSetDescriptorType and type(args[0]) is function.__objclass__:
            return getter.__get__(args[0])
    return describe(function)
