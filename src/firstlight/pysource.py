"""Writes and builds the Python functions that firstlight generates.

Generated text refers to objects only by name, and the objects are kept beside the text. So the text
can be shown or stored alone, and a user's string is never parsed as code.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


class Source(NamedTuple):
    """The definition of one function, and the objects that its global names stand for."""

    name: str
    text: str
    objects: dict[str, Any]

    def build(self, filename: str = "") -> Callable[..., Any]:
        namespace = dict(self.objects)
        exec(compile(self.text, filename or f"<firstlight {self.name}>", "exec"), namespace)
        # A function that stayed in its own globals would be freed only by the cycle collector.
        return namespace.pop(self.name)


class FunctionWriter:
    """Collects a function's body. The keyword arguments are globals with fixed names."""

    def __init__(self, **objects: Any) -> None:
        self.lines: list[str] = []
        self.objects = objects
        self._bound: dict[int, str] = {}
        self._variables = 0

    def add(self, *lines: str) -> None:
        self.lines += lines

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Indent the lines that are added inside the ``with`` under a header such as ``try:``."""
        self.lines.append(header)
        start = len(self.lines)
        yield
        self.lines[start:] = [f"    {line}" for line in self.lines[start:] or ["pass"]]

    def bind(self, value: Any, prefix: str = "c") -> str:
        """Return the name of a global that holds this very object."""
        name = self._bound.get(id(value))
        if name is None:
            name = self._bound[id(value)] = f"{prefix}_{len(self._bound)}"
            self.objects[name] = value
        return name

    def assign(self, expression: str, prefix: str = "v") -> str:
        """Add a line that assigns the expression to a new local variable, and return its name."""
        name = f"{prefix}{self._variables}"
        self._variables += 1
        self.lines.append(f"{name} = {expression}")
        return name

    def source(self, name: str, parameters: Iterable[str] = ()) -> Source:
        header = f"def {name}({', '.join(parameters)}):"
        return Source(name, "\n    ".join([header, *self.lines]), self.objects)
