"""Code that is no part of the computation, such as a logger's or a progress bar's.

Cutting it into regions would gain nothing, so a split inside it takes its whole call.
"""

from __future__ import annotations

import inspect
import os
import types

from firstlight.interpreter.frame import Frame
from firstlight.interpreter.state.values import is_standard_library

_files: dict[str, bool] = {}


def is_installed(code: types.CodeType) -> bool:
    return "-packages" in code.co_filename or is_standard_library(code.co_filename)


def look_at(frame: Frame, host_files: str) -> None:
    """An installed module stands by if it has imported nothing of the host library's."""
    code = frame.code.source
    if code.co_filename not in _files and is_installed(code):
        host = os.path.basename(os.path.dirname(host_files))
        values = list(frame.globals.values())
        names = [vars(x).get("__name__") for x in values if isinstance(x, types.ModuleType)]
        names += [x.__module__ for x in values if issubclass(type(x), (type, types.FunctionType))]
        names.append(frame.globals.get("__name__"))
        _files[code.co_filename] = not any(str(name).partition(".")[0] == host for name in names)


def is_bystander(code: types.CodeType) -> bool:
    if is_standard_library(code.co_filename):
        return True
    may_wrap_the_program = code.co_flags & inspect.CO_VARARGS and code.co_freevars
    return _files.get(code.co_filename, False) and not may_wrap_the_program
