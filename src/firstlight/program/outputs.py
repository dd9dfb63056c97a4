"""The steps by which a replay turns the graph's outputs into the tensors that the program sees.

Those need eager's aliasing, version counters and autograd history. The steps work on one list of
values, which starts with the input tensors. Unless noted, an int is a position in that list.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from firstlight.ir.graph import Node
from firstlight.ir.op import AtenOp
from firstlight.ir.types import Size, TensorType
from firstlight.program.backward import Backward
from firstlight.program.custom_functions import Signature
from firstlight.program.subclasses import Wrapper


class ViewCall(NamedTuple):
    """The ATen call that made a view. A replay repeats it if the view outlives the call."""

    op: AtenOp
    args: tuple[Any, ...]
    grad_enabled: bool
    inference_mode: bool
    is_data: bool = False  # `.data` dispatches as a detach, but has its own version counter.


class MakeView(NamedTuple):
    target: int
    parent: int
    call: ViewCall
    which: int | None  # the index, if the op returns a list


class MakeWrapper(NamedTuple):
    target: int
    wrapper: Wrapper  # with positions as parts


class MakePlaceholder(NamedTuple):
    """Make a tensor that is never read, and only carries an autograd edge."""

    target: int
    type: TensorType


class ReadNumber(NamedTuple):
    target: int
    source: int
    kind: type = float  # or an array library's float


class ComputeSize(NamedTuple):
    target: int
    size: Size


class SetVersion(NamedTuple):
    target: int
    version: int


class RequireGrad(NamedTuple):
    target: int


class AttachSegment(NamedTuple):
    """Give the outputs an autograd node that runs one segment's backward."""

    number: int  # the segment's index
    backward: Backward
    outputs: list[int]
    inputs: list[int]  # by exit
    visible_inputs: list[int]  # indices of the inputs that are not placeholders
    leaf_order: list[int]  # indices of exits
    watched: dict[int, int]  # saved tensors, with the mask of the nodes that check their version
    saved_views: dict[Node, int]  # saved views that the program can reach
    dirty: list[int]
    packed: list[int]


class AttachFunction(NamedTuple):
    target: int  # for the `ctx`
    signature: Signature
    args: list[int | None]
    outputs: list[int | None]
    saved: list[int | None]
    packed: list[int]


class PackSaved(NamedTuple):
    """Give a tensor that eager saves to the caller's saved-tensor hook."""

    target: int
    source: int
    requires_grad: bool


@dataclass
class OutputPlan:
    input_count: int
    size: int
    owners: dict[Node, int] = field(default_factory=dict)  # the graph's outputs
    copies: dict[int, int] = field(default_factory=dict)  # of inputs, made before any write
    steps: list[Any] = field(default_factory=list)
    computed: list[int] = field(default_factory=list)  # the arguments of the effects
    numbers: int | None = None  # the tensor of input numbers that vary
    sizes: int | None = None  # the values of the symbols, if the graph takes them
    packs: list[PackSaved] = field(default_factory=list)  # run after the effects

    @property
    def segments(self) -> list[AttachSegment]:
        return [step for step in self.steps if type(step) is AttachSegment]
