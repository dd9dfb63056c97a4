"""Builds the model of a C function from a rule for its arguments, or from Python code."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.state.values import C_METHOD_TYPES

Mode = Callable[[Machine, Any], Any]
"""Guards what a function can learn from one argument, and returns what to pass to it."""


def unread(vm: Machine, value: Any) -> Any:
    """This is the mode of an argument that the function may store but never looks into."""
    return value


def rule(*modes: Mode, writes: bool = False, keywords: Mode | None = None, **named: Mode) -> Model:
    """Model a function that touches only its arguments, given a mode for each.

    The last mode serves all further arguments, unless ``keywords`` gives one for those with names.
    With ``writes``, the function changes its first argument.
    """

    def model(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
        last = len(modes) - 1
        args = tuple([modes[min(i, last)](vm, arg) for i, arg in enumerate(args)])
        if kwargs:
            kwargs = {
                key: named.get(key, keywords or modes[last])(vm, arg) for key, arg in kwargs.items()
            }
        if not (writes and args):
            return vm.native(function, args, kwargs)
        vm.lifetimes.before_change(args[0], function.__name__)
        must_note = vm.ledger.before_change(args[0])
        result = vm.native(function, args, kwargs)
        vm.ledger.shared.after_change(args[0], args[1:])
        if must_note:
            vm.ledger.change(args[0], functools.partial(function, **kwargs), *args)
        return result

    return model


def emulate_with_callee(implementation: Callable[..., Any]) -> Model:
    """Like ``emulate``, but the implementation also gets the C function, after ``vm``."""
    return emulate(implementation, with_function=True)


def emulate(implementation: Callable[..., Any], with_function: bool = False) -> Model:
    """Model a C function by ``implementation(vm, *args, **kwargs)``, if the arguments fit it."""

    def model(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
        all_args = (vm, function, *args) if with_function else (vm, *args)
        if not _fits(implementation, len(all_args), tuple(kwargs)):
            return vm.opaque(function, args, kwargs)
        is_method = type(function) in C_METHOD_TYPES
        if is_method and not issubclass(type(args[0]), function.__objclass__):
            return vm.opaque(function, args, kwargs)
        return implementation(*all_args, **kwargs)

    return model


@functools.cache
def _fits(implementation: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    code = implementation.__code__
    if not keywords and not code.co_kwonlyargcount:
        is_within = count <= code.co_argcount or bool(code.co_flags & inspect.CO_VARARGS)
        return is_within and count >= code.co_argcount - len(implementation.__defaults__ or ())
    try:
        inspect.signature(implementation).bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def methods(kinds: type | tuple[type, ...], names: str, model: Model) -> dict[Any, Model]:
    """Make table entries for those of the named methods that each class itself defines."""
    namespaces = map(vars, kinds if isinstance(kinds, tuple) else (kinds,))
    return {own[name]: model for own in namespaces for name in names.split() if name in own}
