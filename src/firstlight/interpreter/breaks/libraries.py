"""Recognizes library code that is no part of the computation, such as a logger or progress bar.

Regions inside it would gain nothing, so a graph break there runs the library's whole call natively.
"""

from __future__ import annotations

import inspect
import os
import types

from firstlight.interpreter.frame import Frame
from firstlight.interpreter.state.values import is_installed, is_standard_library

_unrelated: dict[str, bool] = {}


def classify(frame: Frame, host_files: str) -> None:
    """Note whether the frame's module is installed and imports nothing of the host library's."""
    code = frame.code.source
    if code.co_filename not in _unrelated and is_installed(code):
        host = os.path.basename(os.path.dirname(host_files))
        values = list(frame.globals.values())
        names = [vars(x).get("__name__") for x in values if isinstance(x, types.ModuleType)]
        names += [x.__module__ for x in values if issubclass(type(x), (type, types.FunctionType))]
        names.append(frame.globals.get("__name__"))
        _unrelated[code.co_filename] = not any(
            str(name).partition(".")[0] == host for name in names
        )


def runs_whole(code: types.CodeType) -> bool:
    if is_standard_library(code.co_filename):
        return True
    may_wrap_the_program = code.co_flags & inspect.CO_VARARGS and code.co_freevars
    return _unrelated.get(code.co_filename, False) and not may_wrap_the_program
