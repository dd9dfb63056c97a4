"""Finds the variables that a frame will not read again, so a region need not output them."""

from __future__ import annotations

import types
from typing import Any

from firstlight.interpreter import decoding
from firstlight.interpreter import instructions as do
from firstlight.interpreter.decoding.common import CONDITIONS
from firstlight.interpreter.frame import Frame
from firstlight.interpreter.machine import Machine

_FRAME_READERS = {"locals", "vars", "dir", "eval", "exec", "super"}
_ON_VARIABLES = {do.load_fast, do.load_fast_and_clear, do.make_cell}
_JUMPS: set[Any] = {do.jump, *CONDITIONS.values()}
_JUMPS |= {do.jump_if_true_or_pop, do.jump_if_false_or_pop, do.for_iter, do.yield_from}


def drop_dead_values(vm: Machine, frames: list[Frame]) -> None:
    """Clear dead variables that hold computed values. Only a weak reference could notice."""
    if vm.has_weak_references:
        return
    on_stacks = {id(value) for frame in frames for value in frame.stack}
    for frame in frames:
        for index, value in enumerate(frame.locals):
            is_own = _is_computed(vm, value) and id(value) not in on_stacks
            if is_own and not _may_read(frame.code.source, frame.at, index):
                frame.locals[index] = None


def _is_computed(vm: Machine, value: Any) -> bool:
    parts = value if type(value) is tuple and value else (value,)
    kinds = vm.host.computed_types
    return all(issubclass(type(x), kinds) and not vm.ledger.is_old(x) for x in parts)


def _may_read(source: types.CodeType, start: int, variable: int) -> bool:
    code = decoding.decode(source)  # The frame's own code may have graph breaks marked in it.
    if isinstance(code, str) or not _FRAME_READERS.isdisjoint(source.co_names):
        return True
    pending, seen = [start], set()
    while pending:
        at = pending.pop()
        if at in seen or at >= len(code.offsets):
            continue
        seen.add(at)
        action, arg = code.instructions[at]
        if action in _ON_VARIABLES and arg == variable:
            return True
        if at in code.handlers:
            pending.append(code.handlers[at].target)
        if action in _JUMPS:
            pending.append(arg)
        is_overwritten = action is do.store_fast and arg == variable
        if action not in (do.jump, do.return_value) and not is_overwritten:
            pending.append(at + 1)
    return False
