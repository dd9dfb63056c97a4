"""Models warnings, which each replay issues again from the line that eager would name."""

from __future__ import annotations

import sys
import types
import warnings
from typing import Any

from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Machine, Model
from firstlight.interpreter.models.rules import emulate_with_callee
from firstlight.interpreter.native import tracebacks
from firstlight.interpreter.protocols import operators
from firstlight.interpreter.state.escapes import is_data
from firstlight.interpreter.state.values import is_constant

_warned_texts: set[str] = set()


def reissue(vm: Machine, text: str, category: type) -> None:
    """Issue a warning from C code. Some come once a process, so a new one forces a recapture."""
    if text not in _warned_texts:
        _warned_texts.add(text)
        vm.ledger.expect(False, has_warned_of, text)
    vm.repeats_warnings = True
    _warn(vm, warnings.warn, text, category)


def has_warned_of(text: str) -> bool:
    return text in _warned_texts


def _warn(vm: Machine, warn: Any, message: Any, category: Any = None, stacklevel: Any = 1) -> None:
    """A warning that cannot raise is an effect."""
    frame, levels_left = vm.frame, max(operators.index(vm, stacklevel), 1) - 1
    while frame is not None and levels_left:
        frame, levels_left = frame.caller, levels_left - 1
    is_plain = type(message) is str and is_constant(category)
    if _is_plain_instance(vm, message):
        is_plain, message, category = True, str(message), type(message)
    if not is_plain or vm.ledger.read(_can_raise, category or UserWarning):
        vm.refuse(Reason.OPAQUE_CALL, "this warning cannot be issued again")
    call: tuple[Any, ...] = (_warn_outside, levels_left, message, category)
    if frame is not None:
        place = (tracebacks.position(frame), frame.globals)
        call = (tracebacks.call_at, *place, warn, (message, category), {})
    with vm.unrecorded("a warning"):
        call[0](*call[1:])
    vm.ledger.repeat(*call)


def _is_plain_instance(vm: Machine, message: Any) -> bool:
    is_built_in = isinstance(message, Warning) and type(message).__module__ == "builtins"
    return is_built_in and not vm.ledger.is_old(message) and is_data(vm, message.args)


def _warn_outside(levels: int, message: Any, category: Any) -> None:
    """Attribute the warning to a caller of the compiled call, skipping firstlight's frames."""
    frame: types.FrameType | None = sys._getframe()
    stacklevel = 0
    while frame is not None and levels >= 0:
        levels -= not tracebacks.is_own_code(frame.f_code)
        frame, stacklevel = frame.f_back, stacklevel + 1
    warnings.warn(message, category, stacklevel=stacklevel)


def _can_raise(category: type) -> bool:
    filters = warnings.filters
    return any(action == "error" and issubclass(category, kind) for action, _, kind, *_ in filters)


MODELS: dict[Any, Model] = {warnings.warn: emulate_with_callee(_warn)}
