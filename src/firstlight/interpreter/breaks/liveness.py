"""Which variables a frame may still read. A region need not store a tensor that the others hold."""

from __future__ import annotations

import types
from typing import Any

from firstlight.interpreter import decoding
from firstlight.interpreter import instructions as do
from firstlight.interpreter.frame import Frame
from firstlight.interpreter.machine import Machine

_SEE_ALL = {"locals", "vars", "dir", "eval", "exec", "super"}
_ON_VARIABLES = {do.load_local, do.take_local, do.make_cell}
_JUMPS: set[Any] = {
    do.jump,
    do.jump_if_true,
    do.jump_if_false,
    do.jump_if_none,
    do.jump_if_not_none,
}
_JUMPS |= {do.jump_if_true_or_pop, do.jump_if_false_or_pop, do.next_or_jump, do.yield_from}


def drop_dead_values(vm: Machine, frames: list[Frame]) -> None:
    """Only a weak reference could tell that they have gone before their frame has."""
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
    code = decoding.decode(source)  # with no break marked in it
    if isinstance(code, str) or not _SEE_ALL.isdisjoint(source.co_names):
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
        is_overwritten = action is do.store_local and arg == variable
        if action not in (do.jump, do.return_value) and not is_overwritten:
            pending.append(at + 1)
    return False
