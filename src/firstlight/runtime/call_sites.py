"""Tells from where a method calls modules whether it drives them in a loop, as a sampler does."""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Iterator

from firstlight.diagnostics import OWN_FILES

WHOLE_MODULE = object()  # the callee when a method calls `self` or `self.forward`

_Site = tuple[types.CodeType, int]  # the offset of an instruction
_Stack = tuple[_Site, ...]  # innermost first


class CallSites:
    """The module calls of one call of a method, whose caller is ``base``."""

    def __init__(self, base: types.FrameType) -> None:
        self._base = id(base)
        self._callees: dict[_Stack, set[int]] = {}
        self._whole_calls = 0

    def add(self, callee: object) -> bool:
        """Note a call that is being made. Return whether the same one was made before."""
        stack, frame = [], inspect.currentframe()
        while frame is not None and id(frame) != self._base:
            if not frame.f_code.co_filename.startswith(OWN_FILES):
                stack.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        self._whole_calls += callee is WHOLE_MODULE
        callees = self._callees.setdefault(tuple(stack), set())
        is_repeated = id(callee) in callees
        callees.add(id(callee))
        return is_repeated

    def count_callees(self) -> int:
        return len(set().union(*self._callees.values()))

    def is_driver(self) -> bool:
        """A loop over layers is part of the model. Any other may run for as long as it likes."""
        loops, over_layers = set[_Site](), set[_Site]()
        loops_at = {site: list(_loops_at(*site)) for site in set().union(*self._callees)}
        for stack, callees in self._callees.items():
            around = [loop for site in stack for loop in loops_at[site]]
            loops.update(around)
            over_layers.update(around[:1] if len(callees) > 1 else ())
        return self._whole_calls > 1 or bool(loops - over_layers)


def _loops_at(code: types.CodeType, offset: int) -> Iterator[_Site]:
    """The ``for`` loops around an instruction, innermost first, and all ``while`` loops.

    A ``while`` that follows the call, as after a prompt, may not have run this time.
    """
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for x in reversed(instructions):
        if x.opname == "FOR_ITER" and x.offset < offset < x.argval:
            yield code, x.offset
    for jump in instructions:
        if "BACKWARD" in jump.opname and "NO_INTERRUPT" not in jump.opname:
            head = next(x for x in instructions if x.offset >= jump.argval)
            if head.opname != "FOR_ITER":
                yield code, head.offset
