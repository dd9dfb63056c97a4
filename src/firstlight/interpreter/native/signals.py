"""Recognizes asynchronous exceptions, which a signal handler raises or another thread sets.

They can have any type and say nothing about the interrupted code, so an ``except`` clause that
concludes something about that code must let them pass.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` is slower, as it makes enums.
import inspect
import opcode
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

_RAISES = {opcode.opmap["RAISE_VARARGS"], opcode.opmap["RERAISE"]}
# An exception that is thrown into a generator starts at the instruction where it is suspended.
_WAITS = ("RETURN_GENERATOR", "POP_TOP", "YIELD_VALUE", "SEND", "RESUME")
_RAISES_IN_GENERATORS = _RAISES | {opcode.opmap[name] for name in _WAITS}
# CPython itself raises these with no message.
_NO_MESSAGE = (StopIteration, StopAsyncIteration, GeneratorExit, MemoryError)

# These handlers, by signal number, have been deferred to a safe point.
pending: dict[int, Callable[[int, types.FrameType], Any]] = {}


def run_pending() -> None:
    """Run the deferred handlers. If one raises, the others still run, as in CPython."""
    if pending and threading.current_thread() is threading.main_thread():
        number = min(pending)
        try:
            pending.pop(number)(number, sys._getframe())
        finally:
            run_pending()


def reraise_if_asynchronous(error: BaseException) -> None:
    if is_asynchronous(error):
        raise error


def is_asynchronous(error: BaseException) -> bool:
    entry = error.__traceback__
    if entry is None:
        return False
    while entry.tb_next is not None:
        entry = entry.tb_next
        if handles_a_signal(entry.tb_frame):
            return True
    # A thread can set only a class, so the exception has no arguments and no `raise` statement.
    code = entry.tb_frame.f_code
    raises = _RAISES_IN_GENERATORS if code.co_flags & inspect.CO_GENERATOR else _RAISES
    if entry.tb_lasti < 0 or code.co_code[entry.tb_lasti] in raises:
        return False
    return not isinstance(error, _NO_MESSAGE) and (not error.args or _has_default_message(error))


def handles_a_signal(frame: types.FrameType) -> bool:
    """Recognize a handler by its argument, the interrupted frame, or failing that by its code."""
    code, caller = frame.f_code, frame.f_back
    if code is run_pending.__code__:
        return True
    names = code.co_varnames[: code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)]
    if caller is None or not names:
        return False
    variables = frame.f_locals
    for value in map(variables.get, names):
        if value is caller or (type(value) is tuple and value and value[-1] is caller):
            return True
    if all(name in variables for name in names):
        return False
    handlers = filter(callable, map(_signal.getsignal, _signal.valid_signals()))
    return any(getattr(handler, "__code__", None) is code for handler in handlers)


def _has_default_message(error: BaseException) -> bool:
    init = type(error).__init__
    if type(init) is not types.FunctionType:
        return False
    return init.__code__.co_argcount - len(init.__defaults__ or ()) <= 1
