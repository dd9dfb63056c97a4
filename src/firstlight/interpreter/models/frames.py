"""Models the built-ins that read their caller's frame, which is not a real one here."""

from __future__ import annotations

import sys
import types
from typing import Any

from firstlight.interpreter.frame import Frame
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state.values import MISSING


def frame_reader(callee: Any) -> Model | None:
    return _READERS.get(id(callee))


def _variable(vm: Machine, frame: Frame, index: int) -> Any:
    source, value = frame.code.source, frame.load(index)
    is_shared = frame.code.names[index] in (*source.co_cellvars, *source.co_freevars)
    if not is_shared or type(value) is not types.CellType:
        return value
    return attributes.read_cell(vm, value)


def _variables(vm: Machine, frame: Frame) -> dict[str, Any]:
    """Before Python 3.13, ``locals()`` updates and returns one dict for each frame."""
    if frame.snapshot is None or sys.version_info >= (3, 13):
        frame.snapshot = {}
    for index, name in enumerate(frame.code.names):
        value = _variable(vm, frame, index)
        if value is MISSING:
            frame.snapshot.pop(name, None)
        else:
            frame.snapshot[name] = value
    return frame.snapshot


def _super(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    frame = vm.frame
    if not args and not kwargs and frame is not None:
        if not frame.code.source.co_argcount:
            raise RuntimeError("super(): no arguments")
        if "__class__" not in frame.code.source.co_freevars:
            raise RuntimeError("super(): __class__ cell not found")
        args = (_variable(vm, frame, frame.code.names.index("__class__")), _variable(vm, frame, 0))
        if args[1] is MISSING:
            raise RuntimeError("super(): arg[0] deleted")
        if args[0] is MISSING:
            raise RuntimeError("super(): empty __class__ cell")
    return vm.native(function, args, kwargs)


def _namespace(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function is vars and len(args) == 1 and not kwargs:
        namespace = attributes.find(vm, args[0], "__dict__")
        if namespace is MISSING:
            raise TypeError("vars() argument must have __dict__ attribute")
        return namespace
    if args or kwargs or vm.frame is None:
        return vm.opaque(function, args, kwargs)
    if function is globals:
        return vm.frame.globals
    variables = _variables(vm, vm.frame)
    return sorted(variables) if function is dir else variables


def _evaluate(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if vm.frame is not None and 1 <= len(args) <= 3:
        source, outer, inner = (*args, None, None)[:3]
        if outer is None:
            inner = _variables(vm, vm.frame) if inner is None else inner
            args = (source, vm.frame.globals, inner)
    return vm.opaque(function, args, kwargs)


_READERS: dict[int, Model] = {
    id(super): _super,
    **dict.fromkeys(map(id, (locals, globals, vars, dir)), _namespace),
    **dict.fromkeys(map(id, (eval, exec)), _evaluate),
}
