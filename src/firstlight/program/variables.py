"""Finds the names that the user's code has for the arguments of a call or of a resumed region."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import torch

from firstlight.interpreter import decoding
from firstlight.interpreter.breaks.frames import line_at
from firstlight.interpreter.breaks.regions import Resumption
from firstlight.interpreter.frame import Code, Place
from firstlight.interpreter.state.guard_messages import CELL, GLOBALS, UNNAMED, Names

_MAX_WRAPPERS = 16


def names_in(target: Any, count: int) -> Names:
    """Name the callable and its ``count`` positional arguments. This runs no code of the user's."""
    if type(target) is Resumption:
        return Names("self", _of_frames(target.place))
    name, function, bound = _function_of(target)
    if function is None:
        return Names(name, [f"args[{i}]" for i in range(count)])
    code = function.__code__
    named = code.co_varnames[bound : code.co_argcount]
    has_rest = code.co_flags & inspect.CO_VARARGS
    rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount] if has_rest else "args"
    return Names(name, [*named, *[f"{rest}[{i}]" for i in range(count - len(named))]])


def _function_of(target: Any) -> tuple[str, types.FunctionType | None, int]:
    """Return the target's name, the function that takes its arguments, and how many are bound."""
    name, bound = "self", 0
    if type(target) is types.FunctionType:
        name = target.__name__
    for _ in range(_MAX_WRAPPERS):
        kind = type(target)
        if kind is types.FunctionType:
            if "__wrapped__" not in vars(target):
                return name, target, bound
            target = vars(target)["__wrapped__"]
        elif kind is types.MethodType:
            is_call = getattr(target.__func__, "__name__", None) == "_call_impl"
            target, bound = (target.__self__, bound) if is_call else (target.__func__, bound + 1)
        elif kind is functools.partial:
            target, bound = target.func, bound + len(target.args)
        else:
            method = "forward" if issubclass(kind, torch.nn.Module) else "__call__"
            target, bound = inspect.getattr_static(kind, method, None), bound + 1
    return name, None, 0


def _of_frames(place: Place) -> list[str]:
    """These are in the order of ``frames.suspend``."""
    names: list[str] = []
    for depth, (source, _, height) in enumerate(place, 1):
        code = decoding.decode(source)
        assert isinstance(code, Code)
        cells = source.co_cellvars + source.co_freevars
        unnamed = f"{UNNAMED} on line {line_at(place[:depth])}>"
        variables = [x if x.isidentifier() else unnamed for x in code.names]  # as in comprehensions
        names += [GLOBALS, GLOBALS, *[CELL + x if x in cells else x for x in variables]]
        names += [unnamed] * height
    return names
