"""The ``__torch_function__`` protocol: subclasses and modes that take over calls into torch.

Their Python is interpreted like any other, so a graph holds the calls that they finally make. A
replay runs with the protocol turned off.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.models import ops
from firstlight.capture.models.ops import PURE
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.rules import emulate_with_callee, methods
from firstlight.interpreter.protocols import attributes, iteration
from firstlight.interpreter.state.escapes import guard_contents, inspect
from firstlight.interpreter.state.records import Write
from firstlight.interpreter.state.values import MISSING, describe
from firstlight.program.subclasses import PLAIN_TYPES

_NEVER_OVERRIDE = {torch.Tensor, torch.nn.Parameter, int, float, bool, str, type(None)}
_NEVER_OVERRIDE |= {torch.dtype, torch.device, torch.Size, slice}


def overridable(model: Model) -> Model:
    """Wrap the model of a C function, so that modes and subclasses can override the call."""

    def call(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if refuse_unsupported(vm, (args, kwargs)):
            return vm.native(_as_callable(function, args), args, kwargs)
        if not is_overridden(vm, args, kwargs):
            return model(vm, function, args, kwargs)
        with vm.unrecorded():
            request = _intercept(function, args, kwargs)
        if request is not None:
            return _dispatch(vm, *request)
        with _torch.DisableFunctions():
            return model(vm, function, args, kwargs)

    return call


def unless_overridden(model: Model) -> Model:
    """Wrap the model of a Python function, which handles any override itself when interpreted."""

    def call(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if refuse_unsupported(vm, args) or is_overridden(vm, args, kwargs):
            return vm.interpret(function, args, kwargs)
        return model(vm, function, args, kwargs)

    return call


def refuse_unsupported(vm: Machine, arguments: Any) -> bool:
    """Refuse, and return True, if an argument is a kind of tensor that graphs do not support."""
    unsupported = vm.unsupported_objects
    pending = [arguments] if unsupported else []
    while pending:
        value = pending.pop()
        if id(value) in unsupported:
            vm.break_or_refuse(Reason.UNSUPPORTED_TENSOR, f"the call uses {unsupported[id(value)]}")
            return True
        if isinstance(value, (tuple, list, dict)):
            pending += value.values() if isinstance(value, dict) else value
    return False


def _as_callable(function: Any, args: Args) -> Any:
    if type(function) is not types.GetSetDescriptorType:
        return function
    if len(args) == 1:
        return function.__get__
    return function.__set__ if args[1] is not MISSING else lambda x, _: function.__delete__(x)


def is_overridden(vm: Machine, args: Args, kwargs: Kwargs) -> bool:
    if _torch.is_function_mode_on():
        return True
    if not kwargs and _NEVER_OVERRIDE.issuperset(map(type, args)):
        return False
    return any(True for _ in _overriders(vm, (*args, *kwargs.values())))


def has_torch_function(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    takes_sequence = function is _torch.torch_function_tests[0]
    if takes_sequence and len(args) == 1:
        args = (iteration.drain(vm, args[0]),)
    for value in args[0] if takes_sequence and args else args:
        if type(value) not in PLAIN_TYPES:
            vm.lookup(type(value), "__torch_function__")
    return vm.native(function, args, kwargs)


def _overriders(vm: Machine, values: Any) -> Iterator[Any]:
    for value in values if _torch.is_torch_function_enabled() else ():
        kind = type(value)
        if kind is tuple or kind is list:
            yield from _overriders(vm, guard_contents(vm, value))
        elif kind not in _NEVER_OVERRIDE:
            method = vm.lookup(kind, "__torch_function__")
            if method is not MISSING and method is not _torch.disabled_torch_function:
                yield value


class _Intercepted(BaseException):
    pass


class _InterceptingMode:
    def __torch_function__(self, *request: Any) -> None:
        raise _Intercepted(*request)


def _intercept(function: Any, args: Args, kwargs: Kwargs) -> Args | None:
    """Ask torch what an override would receive: ``x / y``, for one, arrives as ``Tensor.div``."""
    function = _as_callable(function, args)
    if function.__name__ == "__call__":  # The first argument is an op from `torch.ops`.
        function, args = args[0], args[1:]
    try:
        _torch.push_function_mode(_InterceptingMode())
        function(*args, **kwargs)
    except _Intercepted as intercepted:
        return intercepted.args
    except TypeError:
        pass  # The arguments are invalid, which the real call will report.
    finally:
        _torch.pop_function_mode()
    return None


def _dispatch(vm: Machine, function: Any, kinds: Any, args: Args, *kwargs: Kwargs) -> Any:
    function = vm.memo.setdefault((_dispatch, function), function)
    if type(function) is types.MethodWrapperType or type(function) is types.FunctionType:
        vm.ledger.add_constant(function)

    def ask(overrider: Any) -> Any:
        method = attributes.get(vm, overrider, "__torch_function__")
        return vm.call(method, function, kinds, args, *kwargs)

    result = _with_top_mode(vm, ask) if _torch.is_function_mode_on() else NotImplemented
    named = [value for mapping in kwargs for value in mapping.values()]
    first_by_type = {type(x): x for x in reversed(list(_overriders(vm, (*args, *named))))}
    for kind in kinds:
        if result is NotImplemented and kind in first_by_type:
            result = ask(first_by_type[kind])
    if result is NotImplemented:
        vm.refuse(Reason.UNSUPPORTED_OP, f"no __torch_function__ takes {describe(function)}")
        return vm.native(function, args, *kwargs)  # This raises torch's own error.
    return result


def _with_top_mode(vm: Machine, ask: Callable[[Any], Any]) -> Any:
    """As in torch, a mode is popped while its handler runs."""
    depth = _torch.function_mode_count()
    mode = _torch.function_mode_at(depth - 1)
    try:
        _pop_mode(vm)
        try:
            return ask(mode)
        finally:
            _push_mode(vm, mode)
    except KeyboardInterrupt:
        # Ctrl-C may interrupt the pop or the push, and the program's `with` will pop the mode.
        if _torch.function_mode_count() < depth:
            _torch.push_function_mode(mode)
        raise


# Changes to the mode stack are effects, except for a push and a pop that cancel each other.


def _changes(vm: Machine) -> list[tuple[Any, Write]]:
    if _changes not in vm.memo:
        vm.memo[_changes] = []
        for level in range(_torch.function_mode_count()):
            vm.ledger.read(_torch.function_mode_at, level)
    return vm.memo[_changes]


def _note_change(vm: Machine, mode: Any, function: Any, *args: Any) -> None:
    changes = _changes(vm)
    vm.native(function, args)
    if changes and changes[-1][0] is mode and changes[-1][1].function is not function:
        changes.pop()[1].is_dropped = True
    elif vm.is_recording:
        vm.ledger.repeat(function, *args)
        changes.append((mode, vm.ledger.writes[-1]))


def _push_mode(vm: Machine, mode: Any) -> None:
    _note_change(vm, mode, _torch.push_function_mode, mode)


def _pop_mode(vm: Machine) -> Any:
    if not _torch.function_mode_count():
        return vm.opaque(_torch.pop_function_mode, ())
    mode = _torch.function_mode_at(_torch.function_mode_count() - 1)
    _note_change(vm, mode, _torch.pop_function_mode)
    return mode


def _mode_at(vm: Machine, function: Any, level: Any) -> Any:
    _changes(vm)
    return vm.native(function, (inspect(vm, level),))


def _enter_device(vm: Machine, _: Any, device: Any) -> Any:
    with vm.unrecorded():
        mode_class = _torch.device_mode_class()
    _push_mode(vm, vm.call(mode_class, device))
    return device


def _leave_device(vm: Machine, *_: Any) -> None:
    _pop_mode(vm)


def _enter_disabled(vm: Machine, function: Any, context: Any) -> None:
    vm.native(function, (iteration.require_new(vm, context),))
    vm.enter_unbreakable(outside_library=True)


def _leave_disabled(vm: Machine, function: Any, context: Any, *error: Any) -> None:
    vm.native(function, (iteration.require_new(vm, context), *error))
    vm.leave_unbreakable()


def _retyped(vm: Machine, op: Any, tensor: Any, kind: Any, requires_grad: Any = False) -> Any:
    """Create a subclass instance. A replay computes a plain tensor, and then sets its class."""
    is_plain = isinstance(kind, type) and kind in PLAIN_TYPES and type(tensor) in PLAIN_TYPES
    if not is_plain or "__slots__" in vars(kind) or vm.lookup(kind, "__del__") is not MISSING:
        return MISSING
    with _torch.DisableFunctions():
        result = ops.call(vm, op, (tensor,), {})
        if inspect(vm, requires_grad):
            vm.call(torch.Tensor.requires_grad_, result)
    vars(object)["__class__"].__set__(result, kind)
    return result


def _constructor(arrange: Any) -> Model:
    """``arrange`` maps a call's arguments to those of ``_retyped``, or to None if it cannot."""

    def model(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
        arranged = None if kwargs else arrange(*args)
        result = MISSING
        if arranged is not None and not refuse_unsupported(vm, args):
            result = _retyped(vm, *arranged)
        return vm.opaque(function, args, kwargs) if result is MISSING else result

    return model


_ALIAS, _DETACH = torch.ops.aten.alias.default, torch.ops.aten.detach.default
_DISABLERS = (_torch.DisableFunctions, _torch.DisableSubclassFunctions)

MODELS: dict[Any, Model] = {
    torch.Tensor.as_subclass: _constructor(lambda *x: (_ALIAS, *x) if len(x) == 2 else None),
    _torch.TensorBase.__new__: _constructor(lambda *x: (_ALIAS, *x[::-1]) if len(x) == 2 else None),
    _torch.make_subclass: _constructor(
        lambda *x: (_DETACH, x[1], x[0], *x[2:]) if len(x) in (2, 3) else None
    ),
    _torch.push_function_mode: lambda vm, _, args, kwargs: _push_mode(vm, *args),
    _torch.pop_function_mode: lambda vm, *_: _pop_mode(vm),
    _torch.function_mode_at: emulate_with_callee(_mode_at),
    **dict.fromkeys((_torch.function_mode_count, _torch.is_function_mode_on), PURE),
    **dict.fromkeys((_torch.is_torch_function_enabled, _torch.are_all_functions_disabled), PURE),
    **methods(torch.device, "__enter__", emulate_with_callee(_enter_device)),
    **methods(torch.device, "__exit__", emulate_with_callee(_leave_device)),
    **dict.fromkeys(_DISABLERS, PURE),
    **methods(_DISABLERS, "__enter__", emulate_with_callee(_enter_disabled)),
    **methods(_DISABLERS, "__exit__", emulate_with_callee(_leave_disabled)),
}
