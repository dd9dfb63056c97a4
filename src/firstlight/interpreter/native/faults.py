"""Tells the program's exceptions from the interpreter's own bugs.

An exception that starts in the interpreter is the program's only if it comes from a ``raise``
statement or from a function marked with ``@raises_for_program``. Any other is a bug.
"""

from __future__ import annotations

import opcode
import os
import traceback
import types
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from firstlight.diagnostics import OWN_FILES
from firstlight.interpreter.native.signals import is_asynchronous

INTERPRETER_FILES = os.path.join(OWN_FILES, "interpreter", "")

_Function = TypeVar("_Function", bound=Callable[..., Any])
_RAISE = opcode.opmap["RAISE_VARARGS"]
_raising_for_program: set[types.CodeType] = set()


class BreakRequest(BaseException):
    """Abandons an instruction that has done nothing yet, so that the region can end before it."""


class DryRunFailed(BaseException):
    """Abandons the dry run of a key's ``__hash__`` or ``__eq__`` before it has an effect."""


class Retry(BaseException):
    """Abandons a refused instruction that has done nothing yet, so all of it runs natively."""


def raises_for_program(function: _Function) -> _Function:
    """Declare that every error which starts in this function's own frame is the program's."""
    _raising_for_program.add(function.__code__)
    return function


@raises_for_program
def relay(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call C code that may reject the program's values."""
    return function(*args, **kwargs)


def fail(function: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
    """Make a call that is bound to fail, so that the error has CPython's own wording."""
    relay(function, *args, **kwargs)
    raise AssertionError("a call was expected to fail")


def describe_error(error: BaseException) -> str:
    """Name an error's type and origin, but not its message, which may quote the user's data."""
    *_, (frame, line) = (None, 0), *traceback.walk_tb(error.__traceback__)
    place = f" at {frame.f_code.co_filename}:{line}" if frame else ""
    return type(error).__name__ + place


def is_fault(error: BaseException) -> bool:
    entry = error.__traceback__
    if entry is None or is_interruption(error):
        return False
    while entry.tb_next is not None:
        entry = entry.tb_next
    code = entry.tb_frame.f_code
    if not code.co_filename.startswith(INTERPRETER_FILES) or code in _raising_for_program:
        return False
    return type(error) is AssertionError or code.co_code[entry.tb_lasti] != _RAISE


def is_interruption(error: BaseException) -> bool:
    """Whether this error can occur anywhere, so that no guard predicts it."""
    kinds = KeyboardInterrupt, MemoryError, RecursionError
    return issubclass(type(error), kinds) or is_asynchronous(error)
