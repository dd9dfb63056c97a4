"""Real frames that stand in for interpreted ones, in tracebacks and under native calls."""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Callable
from typing import Any

from firstlight.interpreter.frame import Frame

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# On one line, so that the whole of it is at the line that we give it.
_CALL = (lambda function, args, kwargs, /: function(*args, **kwargs)).__code__


def call_from(
    frame: Frame, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call natively, under a frame with this one's file, line, name and globals.

    Warnings and logging read those from their caller.
    """
    return call_at(position(frame), frame.globals, function, args, kwargs)


def position(frame: Frame) -> types.CodeType:
    source = frame.code.source
    return _CALL.replace(
        co_filename=source.co_filename, co_name=source.co_name, co_firstlineno=frame.line
    )


def call_at(
    code: types.CodeType, globals: dict[str, Any], function: Any, args: Any, kwargs: Any
) -> Any:
    return types.FunctionType(code, globals)(function, args, kwargs)


def add_to_traceback(error: BaseException, frame: Frame) -> None:
    """Put the user's line in the place of the interpreter's own frames."""
    rest = error.__traceback__
    while rest is not None and _is_ours(rest):
        rest = rest.tb_next
    if not frame.code.source.co_filename.startswith(_PACKAGE):
        rest = types.TracebackType(rest, call_from(frame, sys._getframe, (), {}), -1, frame.line)
    error.__traceback__ = rest


def _is_ours(entry: types.TracebackType) -> bool:
    code = entry.tb_frame.f_code
    is_live_standin = code.co_code == _CALL.co_code and entry.tb_lasti >= 0
    return is_live_standin or code.co_filename.startswith(_PACKAGE)
