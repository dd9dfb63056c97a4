"""Follows varying numbers through a cached function that is pure and returns plain data.

The function is interpreted past its cache, which predicts its result for any numbers. A guard
checks that the cache holds nothing else for the key, and an effect makes the real call.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine
from firstlight.interpreter.state.values import IDENTITY_TYPES, MISSING
from firstlight.interpreter.state.varying_keys import for_guards, is_plain_tuple
from firstlight.trees import VALUE_TYPES

_MAX_PARTS = 256


class Prediction(NamedTuple):
    """A result's repr, as a format for the numbers in it that vary."""

    format: str
    numbers: tuple[int, ...]  # as guards compute them


def follow(vm: Machine, function: Any, args: Args, kwargs: Kwargs, cached: Any) -> Any:
    """Return the cached result with varying numbers in it and its Prediction, or else None."""
    real = _parts(cached)
    result = MISSING if real is None else vm.trial(function, args, kwargs)
    ours, operands = _parts(result), (*args, *kwargs.values())
    if real is None or ours is None or repr(result) != repr(cached):
        return None
    pairs = [pair for pair in zip(real, ours, strict=True) if type(pair[0]) in (list, dict)]
    if any(pair[0] is not pair[1] and any(map(vm.ledger.is_old, pair)) for pair in pairs):
        return None
    if len({id(theirs) for theirs, _ in pairs}) != len({id(mine) for _, mine in pairs}):
        return None
    prediction = _predict(vm, result)
    cached = _grafted(vm, cached, result)
    vm.ledger.shared.watch([cached])
    again = functools.partial(vm.trial, function, args, kwargs)
    lent = [theirs for theirs, mine in pairs if theirs is not mine]
    vm.at_finish.append(functools.partial(_check_again, vm, again, operands, result))
    vm.at_finish.append(functools.partial(_check_unshared, vm, lent, operands, result))
    return cached, prediction


def holds_any(result: Any, containers: Args) -> bool:
    return any(part is other for part in _parts(result) or () for other in containers)


def _check_unshared(vm: Machine, lent: list[Any], operands: Args, result: Any) -> None:
    """The call may have reached a list of the result in another way too, for this key alone."""
    if any(map(vm.ledger.is_old, lent)):
        vm.numbers.specialize((operands, *(_parts(result) or ())))


def _check_again(vm: Machine, trial: Callable[[], Any], operands: Args, first: Any) -> None:
    """A replay fills the cache after its other effects, which must not change the result."""
    if not vm.ledger.writes:
        return
    second = trial()
    if _parts(second) is None or repr(first) != repr(second):
        vm.refuse(Reason.OPAQUE_CALL, "the call changes what a function under lru_cache reads")
        return
    before, after = _predict(vm, first), _predict(vm, second)
    if before.format != after.format or [*map(id, before.numbers)] != [*map(id, after.numbers)]:
        vm.numbers.specialize((operands, *(_parts(first) or ()), *(_parts(second) or ())))


def _parts(value: Any) -> list[Any] | None:
    """List a value and all that it holds, or return None if it is not a little plain data."""
    parts = [value]
    for part in parts:
        if type(part) is dict:
            parts += [*part, *part.values()]
        elif type(part) is list or is_plain_tuple(part):
            parts += part
        elif type(part) not in VALUE_TYPES and part is not None and not _is_named(part):
            return None
        if len(parts) > _MAX_PARTS:
            return None
    return parts


def _is_named(value: Any) -> bool:
    """Whether this is a constant like a dtype, which its repr identifies."""
    return type(value) in IDENTITY_TYPES and value is not MISSING and " at 0x" not in repr(value)


def _predict(vm: Machine, result: Any) -> Prediction:
    numbers = []

    def written(value: Any) -> str:
        kind = type(value)
        if kind in (dict, list) or is_plain_tuple(value):
            vm.ledger.whole(value)
        if kind is dict:
            keys = [_literal(vm, key) for key in value]
            return f"{{{', '.join(map('{}: {}'.format, keys, map(written, value.values())))}}}"
        if kind is list or is_plain_tuple(value):
            items = ", ".join(map(written, value))
            if kind is tuple:
                return f"({items},)" if len(value) == 1 else f"({items})"
            return repr(kind()).replace("[]", f"[{items}]")
        number = for_guards(vm, value) if kind is int else None
        if number is None or not vm.ledger.is_old(number):
            return _literal(vm, value)
        numbers.append(number)
        return "%d"

    return Prediction(written(result), tuple(numbers))


def _literal(vm: Machine, value: Any) -> str:
    return repr(vm.numbers.specialize(value)).replace("%", "%%")


def _grafted(vm: Machine, cached: Any, result: Any) -> Any:
    """The program must get the cache's own lists, so the varying numbers go into those."""
    graft, given = functools.partial(_grafted, vm), cached
    if cached is result:
        return cached
    if type(cached) is dict:
        cached.update({key: graft(item, result[key]) for key, item in cached.items()})
    elif type(cached) is list:
        cached[:] = map(graft, cached, result)
    elif not is_plain_tuple(cached):
        return result if id(result) in vm.numbers.varying else cached
    elif any(map(operator.is_not, items := [*map(graft, cached, result)], cached)):
        given = type(cached)(items)
        vm.numbers.originals[id(given)] = cached
    vm.ledger.borrowed.add(id(given))
    vm.created_at[id(given)] = vm.outermost_place()
    vm.memo[_grafted, id(given)] = given  # This keeps its id valid.
    return given
