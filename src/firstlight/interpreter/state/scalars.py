"""Tracks numbers that differ from call to call, which a replay reads or computes again.

Such a *varying* number is an ordinary int or float, known by its identity. Arithmetic on it gives
another. Any other use specializes it: a guard or a check then holds it to its present value.

A number from old state has a slot in the ledger, and the guards do its arithmetic. The host does
the arithmetic of a number that comes from a tensor's value or size.

Strings and other constants vary in the same way, but have no arithmetic.
"""

from __future__ import annotations

import ctypes
import marshal
import numbers
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.state.records import Write
from firstlight.interpreter.state.updates import Arithmetic
from firstlight.trees import is_number_type, same_value

NUMBER_TYPES = (int, float, bool)
_VARIES = object()
# These can take very long, and a guard runs them before it knows that the call would.
_UNBOUNDED = {operator.pow, operator.ipow, operator.lshift, operator.ilshift}
_MAX_EXPONENT = 1024


class Calculator(Protocol):
    """The host's arithmetic on the numbers that come from tensors."""

    def compute(self, function: Any, operands: tuple[Any, ...], result: Any) -> bool:
        """Make each replay compute a number or check a bool. Return whether that is possible."""

    def specialize(self, number: Any) -> None: ...


class _Ledger(Protocol):
    def is_old(self, value: Any) -> bool: ...
    def derive(self, number: Any, function: Any, /, *operands: Any) -> None: ...
    def require(self, value: Any, function: Any, /, *operands: Any) -> None: ...
    def whole(self, container: Any) -> None: ...


def can_vary(kind: type) -> bool:
    if kind in (int, float, str, bytes, range, frozenset):
        return True
    return is_number_type(kind) and hasattr(kind, "__array__")


def is_real(value: Any) -> bool:
    """Whether this is a real number of Python's, or of an array library's."""
    kind = type(value)
    return kind in NUMBER_TYPES or (can_vary(kind) and issubclass(kind, numbers.Real))


def is_bool(value: Any) -> bool:
    is_array_scalar = is_number_type(type(value)) and hasattr(value, "item")
    return type(value.item() if is_array_scalar else value) is bool


def own_copy(value: Any) -> Any:
    """Return an equal value with an identity of its own, or None if none can be made."""
    if type(value) is float:
        return value * 1.0
    if type(value) in (str, bytes) and len(value) > 1:
        return (value + value[:1])[:-1]
    if type(value) in (str, bytes):
        # CPython shares one-character slices, but not the results of changing case.
        return next((x for x in (value.lower(), value.upper()) if x == value and value), None)
    if isinstance(value, (str, bytes)):  # An array's string drops any trailing zeros.
        kind: Any = type(value)
        return copy if (copy := kind(value)) == value and copy is not value else None
    if type(value) is range:
        return range(value.start, value.stop, value.step)
    if type(value) is frozenset:
        return _own_frozenset(value)
    if type(value) is not int:
        return None if (copy := value[...][()]) is value else copy
    return operator.neg(-value) if abs(value) > 256 else _own_small_int(value)


def _own_frozenset(members: frozenset[Any]) -> frozenset[Any] | None:
    """The copy's table must be like the original's, as it decides the order of iteration."""
    for copy in (members.union(), frozenset(iter(members))):
        if copy is not members and copy.__sizeof__() == members.__sizeof__():
            return copy if tuple(copy) == tuple(members) else None
    return None


def _own_small_int(value: int) -> int | None:
    """CPython shares small ints, unless marshal loads them in its long format."""
    digits = abs(value).to_bytes(2, "little") if value else b""
    copy = marshal.loads(
        b"l" + ((value > 0) - (value < 0)).to_bytes(4, "little", signed=True) + digits
    )
    if copy is value + 0:
        return None
    if not value:
        # Python 3.11 leaves this zero's digit unset, yet reads it to index a list.
        ctypes.memset(id(copy) + int.__basicsize__, 0, int.__itemsize__)
    return copy


def _itself(value: Any) -> Any:
    return value


def _scalars_in(pending: list[Any]) -> Iterator[Any]:
    """Pop the list until it is empty, opening each tuple once however often it is shared."""
    opened: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        if type(value) is slice:
            pending += (value.step, value.stop, value.start)
        elif not issubclass(type(value), tuple):
            yield value
        elif id(value) not in opened:
            opened[id(value)] = value
            yield value
            pending += tuple.__getitem__(value, slice(None, None, -1))


class Numbers:
    def __init__(self, ledger: _Ledger, makers: dict[int, Write]) -> None:
        self.varying: dict[int, Any] = {}
        self.originals: dict[int, Any] = {}  # This maps the id of a copy to the old value.
        # This holds what earlier captures read, by path. Without it, no number varies.
        self.history: dict[Hashable, Any] | None = None
        self.varies_at_once = False  # If true, an argument varies before it has changed.
        self.calculator: Calculator | None = None
        self.arithmetic = Arithmetic()
        self._ledger, self._makers = ledger, makers
        self._results: dict[Any, Any] = {}

    def has_changed(self, path: Hashable, value: Any) -> bool:
        """Whether an earlier capture found another number at this place."""
        assert self.history is not None
        earlier = self.history.setdefault(path, value)
        if earlier is not _VARIES and same_value(earlier, value):
            return False
        self.history[path] = _VARIES
        return True

    def adopt(self, number: Any) -> Any:
        self.varying[id(number)] = number
        return number

    def holds(self, value: Any) -> bool:
        """Whether a number varies, or any part of a tuple or slice."""
        varying = self.varying
        if type(value) is not slice and not issubclass(type(value), tuple):
            return id(value) in varying
        return bool(varying) and any(id(part) in varying for part in _scalars_in([value]))

    def are_reals(self, *operands: Any) -> bool:
        """Whether all are real numbers, and one of them varies."""
        return any(id(x) in self.varying for x in operands) and all(map(is_real, operands))

    def specialize(self, value: Any) -> Any:
        if id(value) in self.varying or (self.varying and issubclass(type(value), (tuple, slice))):
            pending = [value]
            for part in _scalars_in(pending):
                if self.varying.pop(id(part), None) is None:
                    continue
                if type(part) in (tuple, frozenset):
                    self._ledger.whole(part)
                elif self._ledger.is_old(part):
                    same = str if type(part) is str else operator.pos if is_real(part) else _itself
                    self._ledger.require(part, same, part)
                elif type(part) is str:
                    pending.append(self._makers.pop(id(part)).args)
                elif self.calculator is not None:
                    self.calculator.specialize(part)
        return value

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Call a pure function, whose operands may vary."""
        result = self._apply(function, operands)
        self.arithmetic.note(function, operands, result)
        return result

    def _apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        varying = [x for x in operands if id(x) in self.varying]
        if not varying:
            return relay(function, *operands)
        are_ints = all(isinstance(x, int) for x in operands)
        is_unbounded = function in _UNBOUNDED and are_ints and self.holds(operands[1])
        if not all(map(is_real, operands)) or (
            is_unbounded and not self.apply(operator.le, operands[1], _MAX_EXPONENT)
        ):
            return relay(function, *self.specialize(operands))
        # Marshalling keeps 1, 1.0 and True apart, and unlike `repr` takes an integer of any length.
        key = (
            function,
            *[id(x) if id(x) in self.varying else (type(x), marshal.dumps(x, 2)) for x in operands],
        )
        if key not in self._results:
            try:
                result = relay(function, *operands)
            except Exception:
                self.specialize(operands)
                raise
            # Holding the operands keeps their ids from being reused.
            self._results[key] = self._follow(function, operands, varying, result), operands
        return self._results[key][0]

    def _follow(self, function: Any, operands: Any, varying: list[Any], result: Any) -> Any:
        is_test = is_bool(result)
        followed = result if is_test else own_copy(result) if is_real(result) else None
        if followed is not None:
            if all(map(self._ledger.is_old, varying)):
                note = self._ledger.require if is_test else self._ledger.derive
                note(followed, function, *operands)
                return result if is_test else self.adopt(followed)
            host = self.calculator
            if host is not None and host.compute(function, operands, followed):
                return result if is_test else self.adopt(followed)
        self.specialize(operands)
        return result
