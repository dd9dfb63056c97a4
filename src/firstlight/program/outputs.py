"""The steps by which a replay turns the graph's outputs into the tensors that the program sees.

Those need eager's aliasing, version counters and autograd history. The steps work on one list of
values, which starts with the input tensors.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from firstlight import _torch
from firstlight.ir.graph import Node
from firstlight.ir.op import AtenOp
from firstlight.ir.types import Size, TensorType
from firstlight.program.backward import Backward
from firstlight.program.custom_functions import Signature
from firstlight.program.subclasses import Wrapper, is_wrapper_type


class ViewCall(NamedTuple):
    """The ATen call that made some views. A view that outlives the call is made the same way."""

    op: AtenOp
    args: tuple[Any, ...]
    grad_enabled: bool
    inference_mode: bool
    is_data: bool = False  # `.data` shows as a detach, but has a version counter of its own


class MakeView(NamedTuple):
    target: int
    parent: int
    call: ViewCall
    which: int | None  # of several results


class MakeWrapper(NamedTuple):
    target: int
    wrapper: Wrapper  # its parts are positions


class MakePlaceholder(NamedTuple):
    """A tensor that nobody reads, for an autograd edge to hang on."""

    target: int
    type: TensorType


class ReadNumber(NamedTuple):
    target: int
    source: int


class ComputeSize(NamedTuple):
    target: int
    size: Size


class SetVersion(NamedTuple):
    target: int
    version: int


class RequireGrad(NamedTuple):
    target: int


class AttachSegment(NamedTuple):
    """Give the outputs a node of ours, which runs one part's backward."""

    number: int  # of the part
    backward: Backward
    outputs: list[int]
    inputs: list[int]  # by exit
    shown_inputs: list[int]  # which of those the program can see
    leaf_order: list[int]  # among the exits
    watched: dict[int, int]  # eager saved these, and the nodes of that mask fail if they change
    saved_views: dict[Node, int]  # views that eager saves themselves, and that the program can see
    dirty: list[int]
    packed: list[int]  # the places of what it unpacks


class AttachFunction(NamedTuple):
    target: int  # gets the context
    signature: Signature
    args: list[int | None]
    outputs: list[int | None]
    saved: list[int | None]
    packed: list[int]  # the places of those, once packed


class PackSaved(NamedTuple):
    """Give a tensor that eager saves to the caller's saved-tensor hook."""

    target: int
    source: int
    requires_grad: bool


@dataclass
class OutputPlan:
    input_count: int
    size: int
    owners: dict[Node, int] = field(default_factory=dict)  # the graph's outputs, and their places
    copies: dict[int, int] = field(default_factory=dict)  # of old tensors, made before any write
    steps: list[Any] = field(default_factory=list)
    computed: list[int] = field(default_factory=list)  # what the effects take
    numbers: int | None = None  # the input that holds the old numbers which vary
    sizes: int | None = None  # the values of the symbols, if the graph takes them
    packs: list[PackSaved] = field(default_factory=list)  # these come after the effects

    @property
    def segments(self) -> list[AttachSegment]:
        return [step for step in self.steps if type(step) is AttachSegment]


def with_bases(tensors: list[torch.Tensor], is_old: Any) -> list[torch.Tensor]:
    """Whoever sees a view sees its base too. Bases come first."""
    plain = [tensor for tensor in tensors if not is_wrapper_type(type(tensor))]
    bases = [base for base in map(_torch.base_of, plain) if base is not None and not is_old(base)]
    return list({id(tensor): tensor for tensor in (*bases, *tensors)}.values())
