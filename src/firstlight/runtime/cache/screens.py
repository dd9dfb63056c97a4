"""Rejects a call after a few guards, so that a region's many captures do not slow each other.

The captures of one region mostly differ in a value or two, and checking all their guards to find
that out can take longer than the call.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.interpreter.state.records import Expect, Slot
from firstlight.pysource import FunctionWriter
from firstlight.runtime.cache.misses import differences
from firstlight.runtime.cache.sharing import Captured
from firstlight.trees import same_value

_FIRST_LESSON = 4  # rejections, and then again at twice as many
_READS_PER_LESSON = 2


class Screen:
    """Those guards of one capture that have failed before."""

    def __init__(self, captured: Captured) -> None:
        self.passes: Callable[..., bool] | None = None
        self._captured, self._rejections = captured, 0
        self._reads: set[int] = set()  # by index
        self._tensors: dict[tuple[Slot, str], Any] = {}  # the value of an attribute

    def note_rejection(self, roots: tuple[Any, ...]) -> None:
        """Learn from a call that passed the screen but not the guards."""
        count = self._rejections = self._rejections + 1
        if count < _FIRST_LESSON or count & (count - 1):
            return
        guards = self._captured.program.conditions.guards
        found = guards.given(*roots)
        failing = itertools.islice(differences(guards, found), _READS_PER_LESSON)
        reads = {index for index, _, _ in failing}
        # Other threads may be reading these, so they are replaced and not changed.
        self._reads = self._reads | reads
        self._tensors = self._tensors | ({} if reads else self._differing_tensor(found))
        if self._reads or self._tensors:
            # The writer's closures form a cycle, which must not hold this call's arguments.
            self.passes = self._write(guards.given(None, (), {}))

    def _differing_tensor(self, found: dict[Slot, Any]) -> dict[tuple[Slot, str], Any]:
        conditions, recording = self._captured.program.conditions, self._captured.recording
        if recording is None:
            return {}
        for position, node in zip(recording.input_positions, recording.graph.inputs, strict=False):
            slot, type = conditions.tensor_slots[position], node.tensor
            guarded = {"dtype": type.dtype, "ndim": len(type.shape)}
            guarded |= {} if conditions.size_guard else {"shape": type.shape}
            for name, value in guarded.items():
                if getattr(found.get(slot), name, value) != value:
                    return {(slot, name): value}
        return {}

    def _write(self, given: dict[Slot, Any]) -> Callable[..., bool]:
        writer = FunctionWriter(same=same_value, reraise=reraise_if_asynchronous)
        names = {slot: f"root{index}" for index, slot in enumerate(list(given)[:3])}
        parameters, reads = list(names.values()), self._captured.program.conditions.guards.reads

        def call(function: Any, operands: tuple[Any, ...]) -> str:
            arguments = [name(x) if type(x) is Slot else writer.bind(x) for x in operands]
            return f"{writer.bind(function)}({', '.join(arguments)})"

        def name(slot: Slot) -> str:
            """Add the reads that find the slot's object, the first time that it is needed."""
            pending = [slot]
            while slot not in names:
                origin = (last := pending[-1]).origin
                operands = origin.operands if origin else ()
                if missing := [x for x in operands if type(x) is Slot and x not in names]:
                    pending += missing
                elif origin is None:
                    names[pending.pop()] = writer.bind(given[last])
                else:
                    found = names[pending.pop()] = writer.assign(call(origin.function, operands))
                    writer.add(f"if type({found}) is not {writer.bind(last.kind)}: return False")
            return names[slot]

        with writer.block("try:"):
            for read in [reads[index] for index in sorted(self._reads)]:
                if read.expect is Expect.FIRST_SIGHT:
                    name(read.expected)
                    continue
                value = call(read.function, read.operands)
                if read.expect is Expect.ALIAS:
                    writer.add(f"if {value} is not {name(read.expected)}: return False")
                else:
                    writer.add(f"if not same({value}, {writer.bind(read.expected)}): return False")
            for (slot, attribute), expected in self._tensors.items():
                writer.add(f"if {name(slot)}.{attribute} != {writer.bind(expected)}: return False")
        with writer.block("except Exception as error:"):
            writer.add("reraise(error)", "return False")
        writer.add("return True")
        return writer.source("screen", parameters).build()
