"""Real frames that stand in for interpreted ones, in tracebacks and under native calls."""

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
from firstlight.interpreter.native.faults import gate

_FUTURE = __future__.annotations.compiler_flag  # which `exec` inherits from its caller
_CALLERS_SHOWN = 6
_LONG_LOCATION = 0x80 | 14 << 3  # starts an entry for one instruction, with lines and columns
# On one line, so that the whole of it is at the line that we give it.
CALL = gate(lambda function, args, kwargs, /: function(*args, **kwargs)).__code__
# The frame of a generator has no caller, so a traceback that holds it holds nothing else.
_IDLE = (lambda: (yield)).__code__


def call_from(
    frame: Frame, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call natively, under frames with the files, lines, names and globals of the innermost ones.

    Warnings and logging read those from their callers.
    """
    may_look = type(function) is not types.BuiltinFunctionType or function is warnings.warn
    for _ in range(_CALLERS_SHOWN if may_look else 0):
        if frame.caller is None:
            break
        standin = types.FunctionType(position(frame), frame.globals)
        frame, function, args, kwargs = frame.caller, standin, (function, args, kwargs), {}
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
    error: BaseException, frame: Frame, is_plumbing: Callable[[types.CodeType], bool]
) -> None:
    """Put the user's line in the place of the interpreter's own frames."""
    rest = error.__traceback__
    while rest is not None and (_is_ours(rest) or is_plumbing(rest.tb_frame.f_code)):
        rest = rest.tb_next
    if not frame.code.source.co_filename.startswith(OWN_FILES):
        source = frame.code.source
        code = _idle_at(source, source.co_filename, frame.code.offsets[frame.at], frame.line)
        standin = types.FunctionType(code, frame.globals)().gi_frame
        rest = types.TracebackType(rest, standin, 0, frame.line)
    error.__traceback__ = rest


def show_variables(error: BaseException, frame: Frame) -> None:
    """A frame that an exception ends lives on in its traceback, with its variables."""
    entry, source = error.__traceback__, frame.code.source
    code = entry.tb_frame.f_code if entry else _IDLE
    if entry and code.co_code == _IDLE.co_code and code.co_qualname == source.co_qualname:
        variables = frame.variables()
        code = _with_parameters(code, code.co_filename, tuple(variables))
        standin = types.FunctionType(code, frame.globals)(*variables.values()).gi_frame
        error.__traceback__ = types.TracebackType(entry.tb_next, standin, 0, entry.tb_lineno)


@functools.lru_cache(maxsize=4096)
def _with_parameters(code: types.CodeType, file: str, names: tuple[str, ...]) -> types.CodeType:
    """The file is part of the key, as equal code objects may differ in it."""
    return code.replace(co_varnames=names, co_nlocals=len(names), co_argcount=len(names))


@functools.lru_cache(maxsize=4096)
def _idle_at(source: types.CodeType, file: str, offset: int, line: int) -> types.CodeType:
    """Idle code, all of which has the lines and columns of one instruction."""
    _, end_line, *columns = next(itertools.islice(source.co_positions(), offset // 2, None))
    numbers = (0, max((end_line or line) - line, 0), *[0 if x is None else x + 1 for x in columns])
    entry = bytes([_LONG_LOCATION]) + b"".join(map(_varint, numbers))
    return _IDLE.replace(
        co_filename=file,
        co_name=source.co_name,
        co_qualname=source.co_qualname,
        co_firstlineno=line,
        co_linetable=entry * (len(_IDLE.co_code) // 2),
    )


def _varint(number: int) -> bytes:
    """As in CPython's table of locations: six bits to a byte, and a seventh if more follow."""
    return bytes([number]) if number < 64 else bytes([64 | number & 63]) + _varint(number >> 6)


def drop_own_frames(error: BaseException) -> None:
    """Those that lead to the program's first frame say nothing to the user."""
    rest = error.__traceback__
    while rest is not None and is_own_code(rest.tb_frame.f_code):
        rest = rest.tb_next
    error.__traceback__ = rest or error.__traceback__


def _is_ours(entry: types.TracebackType) -> bool:
    code = entry.tb_frame.f_code
    return code.co_code == CALL.co_code or is_own_code(code)


def is_own_code(code: types.CodeType) -> bool:
    return code.co_filename.startswith((OWN_FILES, "<firstlight"))
