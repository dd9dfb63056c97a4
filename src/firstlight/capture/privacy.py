"""Decides which recordings' kernels may be written to the disk cache.

A number that Python reads from a tensor can become a constant in a kernel, by a path that we cannot
trace. So once a callable may have read one, the kernels of its later captures stay in memory.
"""

from __future__ import annotations

import weakref

from firstlight.ir.graph import Graph
from firstlight.ir.op import CHECK
from firstlight.program.outputs import ReadNumber
from firstlight.program.recording import Capture, Recording


class Privacy:
    def __init__(self) -> None:
        self.may_hold_data = False  # whether the program's numbers may have come from tensors
        self._was_set_up = False
        self._public: weakref.WeakValueDictionary[int, Recording] = weakref.WeakValueDictionary()

    def is_private(self, recording: Recording) -> bool:
        return id(recording) not in self._public

    def note_eager_call(self) -> None:
        self.may_hold_data = True

    def note_set_up(self, graph: Graph, has_read_a_float: bool) -> None:
        """Only the start of a set-up call is recorded. Assume that the rest behaves alike."""
        self._was_set_up = True
        self.may_hold_data |= has_read_a_float or _reads_constants(graph)

    def note_capture(self, outcome: Capture) -> None:
        recording = outcome.recording
        if recording is None:
            self.may_hold_data |= not outcome.was_set_up
            return
        keeps_a_float = any(type(step) is ReadNumber for step in recording.output_plan.steps)
        self.may_hold_data |= _reads_constants(recording.graph)
        self.may_hold_data |= keeps_a_float and self._was_set_up  # The set-up call kept one too.
        if not self.may_hold_data:
            self._public[id(recording)] = recording
        self.may_hold_data |= keeps_a_float or outcome.graph_break is not None


def _reads_constants(graph: Graph) -> bool:
    """A check on a bool is only a branch, which gives Python no number."""
    return any(node.op is CHECK and type(node.args[1]) is not bool for node in graph.nodes)
