"""Makes synthetic frames, which show interpreted ones in tracebacks and to native callees."""

from __future__ import annotations
import __future__

import functools
import itertools
import types
import warnings
from collections.abc import Callable
from typing import Any

from firstlight.diagnostics import OWN_FILES
from firstlight.interpreter.frame import Frame
from firstlight.interpreter.native.faults import raises_for_program

_FUTURE = __future__.annotations.compiler_flag  # `exec` inherits it from its caller.
_CALLERS_SHOWN = 6
_LONG_LOCATION = 0x80 | 14 << 3  # It starts a one-instruction entry with lines and columns.
# This must stay on one line, so that `co_firstlineno` sets the line of all of it.
CALL = raises_for_program(lambda function, args, kwargs, /: function(*args, **kwargs)).__code__
# A generator's frame has no caller, so a traceback that holds it keeps nothing else alive.
_BLANK = (lambda: (yield)).__code__


def call_from(frame: Frame, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call under synthetic copies of the innermost frames, which warnings and logging inspect."""
    may_look = type(function) is not types.BuiltinFunctionType or function is warnings.warn
    for _ in range(_CALLERS_SHOWN if may_look else 0):
        if frame.caller is None:
            break
        synthetic = types.FunctionType(position(frame), frame.globals)
        frame, function, args, kwargs = frame.caller, synthetic, (function, args, kwargs), {}
    return call_at(position(frame), frame.globals, function, args, kwargs)


def position(frame: Frame) -> types.CodeType:
    source = frame.code.source
    return _calling_code(source.co_filename, source.co_name, frame.line, source.co_flags & _FUTURE)


@functools.lru_cache(maxsize=4096)
def _calling_code(file: str, name: str, line: int, future: int) -> types.CodeType:
    flags = CALL.co_flags & ~_FUTURE | future
    return CALL.replace(co_filename=file, co_name=name, co_firstlineno=line, co_flags=flags)


def call_at(
    code: types.CodeType, globals: dict[str, Any], function: Any, args: Any, kwargs: Any
) -> Any:
    return types.FunctionType(code, globals)(function, args, kwargs)


def add_to_traceback(
    error: BaseException, frame: Frame, is_recorder_code: Callable[[types.CodeType], bool]
) -> None:
    """Replace the interpreter's own frames in the traceback with the user's line."""
    rest = error.__traceback__
    while rest is not None:
        code = rest.tb_frame.f_code
        if not (code.co_code == CALL.co_code or is_own_code(code) or is_recorder_code(code)):
            break
        rest = rest.tb_next
    source = frame.code.source
    if not source.co_filename.startswith(OWN_FILES):
        code = _blank_at(source, source.co_filename, frame.code.offsets[frame.at], frame.line)
        synthetic = types.FunctionType(code, frame.globals)().gi_frame
        rest = types.TracebackType(rest, synthetic, 0, frame.line)
    error.__traceback__ = rest


def show_variables(error: BaseException, frame: Frame) -> None:
    """Keep an unwound frame's variables in the traceback, as CPython does."""
    entry, source = error.__traceback__, frame.code.source
    code = entry.tb_frame.f_code if entry else _BLANK
    if entry and code.co_code == _BLANK.co_code and code.co_qualname == source.co_qualname:
        variables = frame.variables()
        code = _with_parameters(code, code.co_filename, tuple(variables))
        synthetic = types.FunctionType(code, frame.globals)(*variables.values()).gi_frame
        error.__traceback__ = types.TracebackType(entry.tb_next, synthetic, 0, entry.tb_lineno)


@functools.lru_cache(maxsize=4096)
def _with_parameters(code: types.CodeType, file: str, names: tuple[str, ...]) -> types.CodeType:
    """``file`` is part of the cache key, because equal code objects may differ in it."""
    return code.replace(co_varnames=names, co_nlocals=len(names), co_argcount=len(names))


@functools.lru_cache(maxsize=4096)
def _blank_at(source: types.CodeType, file: str, offset: int, line: int) -> types.CodeType:
    """Blank code that has the lines and columns of one instruction of ``source``."""
    _, end_line, *columns = next(itertools.islice(source.co_positions(), offset // 2, None))
    numbers = (0, max((end_line or line) - line, 0), *[0 if x is None else x + 1 for x in columns])
    entry = bytes([_LONG_LOCATION]) + b"".join(map(_varint, numbers))
    return _BLANK.replace(
        co_filename=file,
        co_name=source.co_name,
        co_qualname=source.co_qualname,
        co_firstlineno=line,
        co_linetable=entry * (len(_BLANK.co_code) // 2),
    )


def _varint(number: int) -> bytes:
    """Encode as in ``co_linetable``: six bits to a byte, and a seventh if more follow."""
    return bytes([number]) if number < 64 else bytes([64 | number & 63]) + _varint(number >> 6)


def drop_own_frames(error: BaseException) -> None:
    """Remove firstlight's frames from the top of the traceback."""
    rest = error.__traceback__
    while rest is not None and is_own_code(rest.tb_frame.f_code):
        rest = rest.tb_next
    error.__traceback__ = rest or error.__traceback__


def is_own_code(code: types.CodeType) -> bool:
    return code.co_filename.startswith((OWN_FILES, "<firstlight"))
