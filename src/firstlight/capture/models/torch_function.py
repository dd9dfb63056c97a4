"""The ``__torch_function__`` protocol: subclasses and modes that take over calls into torch.

Their Python is interpreted like any other, so a graph holds the calls that they finally make. A
replay runs with the protocol turned off.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.capture.models import ops
from firstlight.diagnostics import Reason
from firstlight.interpreter.models.rules import Model, methods, rule, spelled_out_with_function
from firstlight.interpreter.protocols import attributes, iteration
from firstlight.interpreter.state.escapes import guard_contents, inspect
from firstlight.interpreter.state.values import MISSING, describe
from firstlight.program.subclasses import PLAIN_TYPES

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine
    from firstlight.interpreter.state.ledger import Write

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]
_NEVER_OVERRIDE = {torch.Tensor, torch.nn.Parameter, int, float, bool, str, type(None)}
_NEVER_OVERRIDE |= {torch.dtype, torch.device, torch.Size, slice}


def overridable(model: Model) -> Model:
    """Let modes and subclasses have a call of a C function before ``model`` does."""

    def call(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
        if rejects(vm, (args, kwargs)):
            return vm.native(_as_callable(function, args), args, kwargs)
        if not is_overridden(vm, args, kwargs):
            return model(vm, function, args, kwargs)
        with vm.aside():
            request = _ask_torch(function, args, kwargs)
        if request is not None:
            return _hand_over(vm, *request)
        with _torch.DisableFunctions():
            return model(vm, function, args, kwargs)

    return call


def unless_overridden(model: Model) -> Model:
    """The same for a function of torch's that is written in Python, and asks for itself."""

    def call(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
        if rejects(vm, args) or is_overridden(vm, args, kwargs):
            return vm.interpret(function, args, kwargs)
        return model(vm, function, args, kwargs)

    return call


def rejects(vm: Machine, arguments: Any) -> bool:
    """Refuses if a tensor among them is of a kind that no graph can hold."""
    unsupported = vm.untouchable
    pending = [arguments] if unsupported else []
    while pending:
        value = pending.pop()
        if id(value) in unsupported:
            vm.break_or_refuse(Reason.UNSUPPORTED_TENSOR, f"the call uses {unsupported[id(value)]}")
            return True
        if isinstance(value, (tuple, list, dict)):
            pending += value.values() if isinstance(value, dict) else value
    return False


def _as_callable(function: Any, args: _Args) -> Any:
    if type(function) is not types.GetSetDescriptorType:
        return function
    if len(args) == 1:
        return function.__get__
    return function.__set__ if args[1] is not MISSING else lambda x, _: function.__delete__(x)


def is_overridden(vm: Machine, args: _Args, kwargs: _Kwargs) -> bool:
    if _torch.is_function_mode_on():
        return True
    if not kwargs and _NEVER_OVERRIDE.issuperset(map(type, args)):
        return False
    return any(True for _ in _overriders(vm, (*args, *kwargs.values())))


def _overriders(vm: Machine, values: Any) -> Iterator[Any]:
    for value in values if _torch.is_torch_function_enabled() else ():
        kind = type(value)
        if kind is tuple or kind is list:
            yield from _overriders(vm, guard_contents(vm, value))
        elif kind not in _NEVER_OVERRIDE:
            method = vm.lookup(kind, "__torch_function__")
            if method is not MISSING and method is not _torch.disabled_torch_function:
                yield value


class _Asked(BaseException):
    pass


class _Listener:
    def __torch_function__(self, *request: Any) -> None:
        raise _Asked(*request)


def _ask_torch(function: Any, args: _Args, kwargs: _Kwargs) -> _Args | None:
    """What an override would get. Only torch knows that ``x / y`` arrives as ``Tensor.div``."""
    function = _as_callable(function, args)
    if function.__name__ == "__call__":  # of an operator
        function, args = args[0], args[1:]
    listener = _Listener()
    try:
        _torch.push_function_mode(listener)
        function(*args, **kwargs)
    except _Asked as asked:
        return asked.args
    except TypeError:
        pass  # the arguments are wrong, as the real call will say
    finally:
        _torch.pop_function_mode()
    return None


def _hand_over(vm: Machine, function: Any, kinds: Any, args: _Args, *kwargs: _Kwargs) -> Any:
    function = vm.memo.setdefault((_hand_over, function), function)
    if type(function) is types.MethodWrapperType or type(function) is types.FunctionType:
        vm.ledger.add_constant(function)

    def ask(overrider: Any) -> Any:
        method = attributes.get(vm, overrider, "__torch_function__")
        return vm.call(method, function, kinds, args, *kwargs)

    result = _with_top_mode(vm, ask) if _torch.is_function_mode_on() else NotImplemented
    named = [value for mapping in kwargs for value in mapping.values()]
    first_of_kind = {type(x): x for x in reversed(list(_overriders(vm, (*args, *named))))}
    for kind in kinds:
        if result is NotImplemented and kind in first_of_kind:
            result = ask(first_of_kind[kind])
    if result is NotImplemented:
        vm.refuse(Reason.UNSUPPORTED_OP, f"no __torch_function__ takes {describe(function)}")
        return vm.native(function, args, *kwargs)  # which fails, in torch's words
    return result


def _with_top_mode(vm: Machine, ask: Callable[[Any], Any]) -> Any:
    """A mode is off the stack while it answers."""
    depth = _torch.function_mode_count()
    mode = _torch.function_mode_at(depth - 1)
    try:
        _pop_mode(vm)
        try:
            return ask(mode)
        finally:
            _push_mode(vm, mode)
    except KeyboardInterrupt:
        # It can strike in the pop or the push, and the program's `with` is about to pop the mode.
        if _torch.function_mode_count() < depth:
            _torch.push_function_mode(mode)
        raise


# The stack of modes. A push and a pop that undo each other leave no effect.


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
    with vm.aside():
        mode_class = _torch.device_mode_class()
    _push_mode(vm, vm.call(mode_class, device))
    return device


def _leave_device(vm: Machine, *_: Any) -> None:
    _pop_mode(vm)


def _enter_disabled(vm: Machine, function: Any, context: Any) -> None:
    vm.native(function, (iteration.require_new(vm, context),))
    vm.raise_fence(outside_library=True)


def _leave_disabled(vm: Machine, function: Any, context: Any, *error: Any) -> None:
    vm.native(function, (iteration.require_new(vm, context), *error))
    vm.lower_fence()


# Making an instance of a subclass. In a replay it is plain, until the effects set its class.


def _retyped(vm: Machine, op: Any, tensor: Any, kind: Any, requires_grad: Any = False) -> Any:
    is_plain = isinstance(kind, type) and kind in PLAIN_TYPES and type(tensor) in PLAIN_TYPES
    if not is_plain or "__slots__" in vars(kind) or vm.lookup(kind, "__del__") is not MISSING:
        return MISSING
    with _torch.DisableFunctions():
        result = ops.call(vm, op, (tensor,), {})
        if inspect(vm, requires_grad):
            vm.call(torch.Tensor.requires_grad_, result)
    vars(object)["__class__"].__set__(result, kind)
    return result


def _maker(arrange: Any) -> Model:
    def model(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
        arranged = None if kwargs else arrange(*args)
        result = MISSING if arranged is None or rejects(vm, args) else _retyped(vm, *arranged)
        return vm.opaque(function, args, kwargs) if result is MISSING else result

    return model


_ALIAS, _DETACH = torch.ops.aten.alias.default, torch.ops.aten.detach.default
_PURE = rule(inspect)

MODELS: dict[Any, Model] = {
    torch.Tensor.as_subclass: _maker(lambda *x: (_ALIAS, *x) if len(x) == 2 else None),
    _torch.TensorBase.__new__: _maker(lambda *x: (_ALIAS, *x[::-1]) if len(x) == 2 else None),
    _torch.make_subclass: _maker(
        lambda *x: (_DETACH, x[1], x[0], *x[2:]) if len(x) in (2, 3) else None
    ),
    _torch.push_function_mode: lambda vm, _, args, kwargs: _push_mode(vm, *args),
    _torch.pop_function_mode: lambda vm, *_: _pop_mode(vm),
    _torch.function_mode_at: spelled_out_with_function(_mode_at),
    **dict.fromkeys((_torch.function_mode_count, _torch.is_function_mode_on), _PURE),
    **dict.fromkeys((_torch.is_torch_function_enabled, _torch.are_all_functions_disabled), _PURE),
    **methods(torch.device, "__enter__", spelled_out_with_function(_enter_device)),
    **methods(torch.device, "__exit__", spelled_out_with_function(_leave_device)),
}
for _kind in (_torch.DisableFunctions, _torch.DisableSubclassFunctions):
    MODELS[_kind] = _PURE
    MODELS |= methods(_kind, "__enter__", spelled_out_with_function(_enter_disabled))
    MODELS |= methods(_kind, "__exit__", spelled_out_with_function(_leave_disabled))
