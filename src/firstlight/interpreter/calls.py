"""The concrete machine, which sends each call to a model, to native code or to a new frame."""

from __future__ import annotations

import inspect
import sys
import types
from typing import Any

from firstlight.diagnostics import Location, Reason
from firstlight.interpreter import decoding, execution
from firstlight.interpreter.frame import Code, Frame, bind_arguments, chain_of
from firstlight.interpreter.machine import Args, Host, Kwargs, Machine, Model
from firstlight.interpreter.models import table, warning
from firstlight.interpreter.native import signals, tracebacks
from firstlight.interpreter.native.callbacks import CallbackDetector
from firstlight.interpreter.native.catch_warnings import catching_warnings
from firstlight.interpreter.native.faults import DryRunFailed, fail, relay
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state.ledger import CONTAINERS
from firstlight.interpreter.state.lifetimes import Lifetimes
from firstlight.interpreter.state.records import Lvalue
from firstlight.interpreter.state.values import MISSING

_FRAMES_PER_NESTING = 16  # A nested run loop takes at most this many real frames.
_FRAMES_PER_CALL = 24  # This is twice a model's need, to leave half the stack to CPython.


class Interpreter(Machine):
    lifetimes: Lifetimes

    def __init__(self, host: Host | None) -> None:
        super().__init__(host)
        self.lifetimes, self.ledger.locate = Lifetimes(self), self._line_of_use
        self._codes: dict[int, Code | str] = {}
        self._overrides: dict[int, tuple[Model | None, types.CodeType]] = {}
        self._open_calls = 0
        if self.is_recording:
            self._depth_limit = sys.getrecursionlimit() - _stack_depth() - 50
            self._callbacks = CallbackDetector(self._on_callback)

    def stop(self) -> None:
        self.is_recording = False
        originals = self.numbers.originals
        self.ledger.close()
        for frame in chain_of(self.frame):
            frame.restore(originals)
        self.unfinished.clear()
        self.generators.clear()
        self.attribute_cache.clear()
        self._callbacks.close()
        self.host.stop()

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

    def dispatch(self, callee: Any, args: Args, kwargs: Kwargs) -> Any:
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

    def native(self, function: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        self.ledger.actions += 1
        if self.is_recording:
            caught: list[tuple[str, type]] = []
            try:
                return catching_warnings(caught, self._callbacks.call, function, args, kwargs or {})
            finally:
                for text, category in caught:
                    warning.reissue(self, text, category)
        if signals.pending:
            self._run_signal_handlers()  # The native call may block, so they cannot wait.
        if self.frame is None:
            return relay(function, *args, **kwargs or {})
        return tracebacks.call_from(self.frame, function, args, kwargs or {})

    def _enter(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        source = self.ledger.field(function, "__code__")
        if id(source) not in self._overrides:
            override = self.host.override_of(source) or table.OVERRIDES.get(source)
            self._overrides[id(source)] = override, source
        override = self._overrides[id(source)][0]
        if override is None:
            return self.interpret(function, args, kwargs)
        return override(self, function, args, kwargs)

    def interpret(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        ledger, source = self.ledger, function.__code__
        code = self._codes.get(id(source))
        if code is None:
            code = decoding.decode(source)
            if self.breaker is not None and not isinstance(code, str):
                code = self.breaker.mark(code)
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

    def _line_of_use(self, is_varying: bool) -> Location | None:
        """Libraries read many constants, and a walk of the stack for each would slow a capture."""
        frame = self.frame
        is_direct = frame is not None and not self.is_library(frame.code.source.co_filename)
        return self.location() if is_varying or is_direct else None

    def _on_callback(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if self.trusts_library > 0 and code.co_filename.startswith(self.host.library_files):
            return
        if not (code in self.trusted or self.host.trusts(code) or signals.handles_a_signal(frame)):
            self.refuse(Reason.HIDDEN_CALLBACK, f"C code calls {code.co_qualname}")

    def _before_change(self, owner: Any, part: Lvalue | None) -> None:
        is_old = self.ledger.is_old(owner)
        if self.hashed is not None:
            # A dry run may fill in a cached hash, as that happens only once.
            value = part.peek() if part else MISSING
            if (is_old and not part) or not (value is MISSING or value is None):
                raise DryRunFailed
        elif is_old and part is not None:
            self.lifetimes.before_overwrite(part, self.ledger.is_known(part))
        elif is_old and not issubclass(type(owner), CONTAINERS):
            self.lifetimes.before_drop(owner, None, [])  # It may drop a field, such as a gradient.


def _stack_depth() -> int:
    frame, depth = inspect.currentframe(), 0
    while frame is not None:
        frame, depth = frame.f_back, depth + 1
    return depth
