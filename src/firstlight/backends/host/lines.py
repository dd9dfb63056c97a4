"""The lines of a driver as it is written, with the names that they use and the sizes they know."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from firstlight.backends.cpu import jit
from firstlight.ir.sizes import Sym, source_of
from firstlight.ir.types import Shape
from firstlight.schedule.steps import Deferred


class RoutineNumber(NamedTuple):
    """Which of a program's routines a launch runs, or takes the address of."""

    number: int
    kind: str

    def __str__(self) -> str:
        return f"{self.kind}{self.number}"


class Lines:
    """Each distinct number is computed once a run, just before it is first needed."""

    def __init__(self, codes: Sequence[jit.Code]) -> None:
        self.text: list[str] = []
        self.namespace: dict[str, Any] = {"codes": codes}  # kept loaded
        self._codes = codes
        self._globals: dict[int, str] = {}
        self._computed: dict[Any, str] = {}

    def add(self, line: str) -> None:
        self.text.append(line)

    @contextlib.contextmanager
    def trying(self, error: str, *handler: str) -> Iterator[None]:
        """Put the lines that are added meanwhile in a ``try`` statement."""
        self.add("try:")
        opening = len(self.text)
        yield
        self.text[opening:] = [f"    {line}" for line in self.text[opening:]]
        self.text += [f"except {error}:", *[f"    {line}" for line in handler]]

    def named(self, kind: str, value: Any) -> str:
        """The name of a global that holds this very object."""
        if id(value) not in self._globals:
            name = self._globals[id(value)] = f"{kind}_{len(self._globals)}"
            self.namespace[name] = value
        return self._globals[id(value)]

    def address(self, routine: RoutineNumber) -> int:
        return self._codes[routine.number].address

    def workspace_bytes(self, routine: RoutineNumber) -> int:
        return self._codes[routine.number].workspace_bytes

    def number(self, number: int | Sym | Deferred | RoutineNumber) -> str:
        if isinstance(number, Sym):
            return self._computed.get(number) or self._compute(number, source_of(number))
        if isinstance(number, Deferred):
            key = (number.function, number.args)
            if key not in self._computed:
                arguments = ", ".join(map(self.number, number.args))
                self._compute(key, f"{self.named('choose', number.function)}({arguments})")
            return f"{self._computed[key]}[{number.index}]"
        return str(self.address(number) if isinstance(number, RoutineNumber) else number)

    def numbers(self, shape: Shape) -> str:
        if Sym not in map(type, shape):
            return str(shape)
        if shape not in self._computed:
            self._compute(shape, f"({', '.join(map(self.number, shape))},)")
        return self._computed[shape]

    def _compute(self, key: Any, source: str) -> str:
        name = self._computed[key] = f"n{len(self._computed)}"
        self.add(f"{name} = {source}")
        return name
