"""Binds the size symbols for one call, and checks what the capture assumed about them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from firstlight.diagnostics import UNKNOWN_LOCATION
from firstlight.interpreter.state.records import Slot
from firstlight.ir.assumptions import Condition
from firstlight.ir.sizes import Sym, Symbol, text_of
from firstlight.ir.types import TensorType
from firstlight.pysource import FunctionWriter


class SizeGuard:
    """Symbols are read from ``tensors``, by input position, and from ``numbers``, with a sign."""

    def __init__(
        self,
        symbols: Sequence[Symbol],
        tensors: dict[int, TensorType],
        numbers: dict[Symbol, tuple[Slot, int]],
        conditions: Sequence[Condition],
        position: Callable[[Slot], int],
    ) -> None:
        self._numbers = numbers
        self._conditions = sorted(conditions, key=lambda x: len(repr(x.size)))
        self._slots: dict[Symbol, tuple[int | Slot, str]] = {}
        writer, tests = FunctionWriter(), []
        for index, type in tensors.items():
            for call, sizes in (("shape", type.shape), ("stride()", type.strides)):
                names = [self._target(size, index, f".{call}[{d}]") for d, size in enumerate(sizes)]
                if set(names) != {"_"}:
                    writer.add(f"{', '.join(names)}, = tensors[{index}].{call}")
            strides = "".join(f"{text_of(stride, _local)}, " for stride in type.strides)
            tests.append(f"tensors[{index}].stride() == ({strides})")
        for symbol, (slot, sign) in numbers.items():
            self._slots[symbol] = slot, ""
            writer.add(f"{_local(symbol)} = {'-' if sign < 0 else ''}found[{position(slot)}]")
        values = f"[{', '.join('None' if s.is_unbacked else _local(s) for s in symbols)}]"
        tests[:0] = [condition.text(_local) for condition in self._conditions]
        writer.add(f"return {values} if not checks or {' and '.join(tests) or True} else None")
        self._bind = writer.source("sizes", ("found", "tensors", "checks=True")).build()

    def __call__(self, found: list[Any], tensors: Sequence[Any]) -> list[int] | None:
        try:
            return self._bind(found, tensors)
        except ZeroDivisionError:
            return None

    def failure(self, found: list[Any], tensors: Sequence[Any], name: Callable[[Any], str]) -> str:
        """``name`` takes a slot, or the position of an input tensor."""
        sizes = self._bind(found, tensors, False)

        def named(symbol: Symbol) -> str:
            owner, suffix = self._slots[symbol]
            return name(owner) + suffix

        for condition in self._conditions:
            if not condition.holds(sizes):
                symbols = sorted(condition.size.symbols, key=lambda symbol: symbol.number)
                now = ", ".join(f"{named(symbol)} is {sizes[symbol.number]}" for symbol in symbols)
                location = condition.location
                where = "" if location == UNKNOWN_LOCATION else f" at {location}"
                if numbers := [symbol for symbol in symbols if symbol in self._numbers]:
                    # The value is not shown, since it may have been read from a tensor.
                    return f"{named(numbers[0])} is not as the capture assumed{where}"
                return f"{now}, but the capture assumed{where} that {condition.text(named)}"
        return "a tensor's strides no longer follow from its sizes as they did"

    def _target(self, size: Any, index: int, suffix: str) -> str:
        symbol = size.symbol if isinstance(size, Sym) else None
        if symbol is None or symbol in self._slots:
            return "_"
        self._slots[symbol] = index, suffix
        return _local(symbol)


def function_of(size: Sym, symbols: Sequence[Symbol]) -> Callable[..., int]:
    """Return a function that computes the size from the values of these symbols."""
    writer = FunctionWriter()
    writer.add(f"return {text_of(size, _local)}")
    return writer.source("size", map(_local, symbols)).build()


def _local(symbol: Symbol) -> str:
    return f"s{symbol.number}"
