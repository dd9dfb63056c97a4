"""What the forward notes about its use of autograd, for recording and replaying the backward."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from firstlight import _torch
from firstlight.capture.recorder import Recorder
from firstlight.interpreter.frame import Place
from firstlight.ir.graph import Node
from firstlight.program.custom_functions import Signature
from firstlight.program.subclasses import leaves_of
from firstlight.program.tensor_guards import Edge

_next_number = _torch.next_sequence_number


class Packed(NamedTuple):
    """A tensor that autograd passed to a pack hook."""

    value: Any  # a node, or a Wrapper of nodes
    writes: int  # to its memory before it was packed
    requires_grad: bool
    is_outer_hook: bool  # whether the hook was installed outside the call
    version: tuple[torch.Tensor, int] | None  # set if eager has no hook and checks the version

    def has_changed(self, recorder: Recorder) -> bool:
        if self.version is not None:
            return _torch.version_of(self.version[0]) != self.version[1]
        return sum(recorder.change_counts[x.owner] for x in leaves_of(self.value)) != self.writes


@dataclass
class Application:
    """One call of a custom Function's ``apply``."""

    signature: Signature
    is_tensor: list[bool]  # by argument
    outputs: list[Any]  # None for a non-tensor
    saved: list[Any]
    versions: list[int]  # of the saved tensors
    packings: slice  # the saved tensors within `packed`


@dataclass
class AutogradNotes:
    hooked: list[tuple[torch.Tensor, Edge]] = field(default_factory=list)
    functions: dict[Any, Application] = field(default_factory=dict)  # by autograd node
    packed: list[Packed] = field(default_factory=list)
    function_packings: set[int] = field(default_factory=set)  # packed by custom Functions
    checkpointed: set[Node] = field(default_factory=set)
    effects_when_packed: int = 0  # at the last pack
    stored_when_packed: list[Any] = field(default_factory=list)  # write args at the first pack
    accumulates: bool = False  # whether the call ran a backward that sets `.grad`
    unpack: Callable[[int], torch.Tensor] | None = None  # replaces the hook in the dry backward
    # Each torch call that made autograd nodes has its place, and the next node's sequence number.
    places: list[tuple[int, Place]] = field(default_factory=lambda: [(_next_number(), ())])

    def note_new_nodes(self, place: Callable[[], Place]) -> None:
        if (number := _next_number()) != self.places[-1][0]:
            self.places.append((number, place()))

    def place_of(self, sequence_number: int | None) -> Place | None:
        """The instruction that made an autograd node."""
        if sequence_number is None:
            return None
        index = bisect.bisect(self.places, sequence_number, key=operator.itemgetter(0))
        return (self.places[index][1] or None) if index < len(self.places) else None

    def forget(self) -> None:
        self.hooked.clear()
        self.functions.clear()
        self.stored_when_packed.clear()
