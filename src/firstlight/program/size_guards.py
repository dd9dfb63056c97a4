"""Gives the symbols their values for one call, and checks what the capture assumed of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from firstlight.diagnostics import UNKNOWN_LOCATION
from firstlight.interpreter.state.ledger import Slot
from firstlight.ir.assumptions import Condition
from firstlight.ir.sizes import Sym, Symbol, text_of
from firstlight.ir.types import TensorType


class NumberSource(NamedTuple):
    slot: Slot
    sign: int  # a symbol is never negative


@dataclass
class Sources:
    """Where a call's symbols come from."""

    tensors: dict[int, TensorType] = field(default_factory=dict)  # by place among the old ones
    numbers: dict[Symbol, NumberSource] = field(default_factory=dict)


class SizeGuard:
    def __init__(
        self,
        symbols: Sequence[Symbol],
        sources: Sources,
        conditions: Sequence[Condition],
        position: Callable[[Slot], int],
    ) -> None:
        self._sources, self._conditions = sources, conditions
        self._slots: dict[Symbol, tuple[int | Slot, str]] = {}
        reads, tests = [], []
        for place, type in sources.tensors.items():
            for call, sizes in (("shape", type.shape), ("stride()", type.strides)):
                names = [self._target(size, place, f".{call}[{d}]") for d, size in enumerate(sizes)]
                if set(names) != {"_"}:
                    reads.append(f"{', '.join(names)}, = tensors[{place}].{call}")
            strides = "".join(f"{text_of(stride, _local)}, " for stride in type.strides)
            tests.append(f"tensors[{place}].stride() == ({strides})")
        for symbol, (slot, sign) in sources.numbers.items():
            self._slots[symbol] = slot, ""
            reads.append(f"{_local(symbol)} = {'-' if sign < 0 else ''}found[{position(slot)}]")
        values = f"[{', '.join('None' if s.is_unbacked else _local(s) for s in symbols)}]"
        tests[:0] = [condition.text(_local) for condition in sorted(conditions, key=_complexity)]
        lines = [
            *reads,
            f"return {values} if not checks or {' and '.join(tests) or True} else None",
        ]
        self.source = "\n    ".join(["def bind(found, tensors, checks=True):", *lines])
        namespace: dict[str, Any] = {}
        exec(compile(self.source, "<firstlight sizes>", "exec"), namespace)
        self._bind = namespace.pop("bind")

    def __call__(self, found: list[Any], tensors: Sequence[Any]) -> list[int] | None:
        try:
            return self._bind(found, tensors)
        except ZeroDivisionError:
            return None

    def failure(self, found: list[Any], tensors: Sequence[Any], name: Callable[[Any], str]) -> str:
        """``name`` takes a slot, or the place of an old tensor."""
        sizes = self._bind(found, tensors, False)

        def named(symbol: Symbol) -> str:
            owner, part = self._slots[symbol]
            return name(owner) + part

        for condition in sorted(self._conditions, key=_complexity):
            if not condition.holds(sizes):
                symbols = sorted(condition.size.symbols, key=lambda symbol: symbol.number)
                now = ", ".join(f"{named(symbol)} is {sizes[symbol.number]}" for symbol in symbols)
                where = (
                    "" if condition.location == UNKNOWN_LOCATION else f" at {condition.location}"
                )
                if numbers := [symbol for symbol in symbols if symbol in self._sources.numbers]:
                    # Unlike a size, a Python number may have been read from a tensor.
                    return f"{named(numbers[0])} is not as the capture assumed{where}"
                return f"{now}, but the capture assumed{where} that {condition.text(named)}"
        return "a tensor's strides no longer follow from its sizes as they did"

    def _target(self, size: Any, place: int, part: str) -> str:
        symbol = size.symbol if isinstance(size, Sym) else None
        if symbol is None or symbol in self._slots:
            return "_"
        self._slots[symbol] = place, part
        return _local(symbol)


def _local(symbol: Symbol) -> str:
    return f"s{symbol.number}"


def _complexity(condition: Condition) -> int:
    return len(repr(condition.size))
