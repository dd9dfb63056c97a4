"""The calls into torch as the program made them, above autograd.

Making them again on shape-only tensors gives eager's own autograd graph. That serves the backward
passes that no compiled graph does: those that are differentiated in turn, and those with unforeseen
tangents.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from firstlight.ir.graph import Node
from firstlight.program import torch_state


class TensorId(NamedTuple):
    """A tensor, by number."""

    number: int


class TorchCall(NamedTuple):
    """Among its arguments a Ref stands for each tensor, and a Sym for each number that varies."""

    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    results: list[TensorId]
    state: tuple[bool, bool, torch_state.Autocast]
    nodes: list[Any]  # of the results: a node, a Wrapper of nodes, or None if it is unknown
    span: range  # its part of the recorder's log
    has_history: bool  # whether an operand or a result requires grad
    contents: dict[TensorId, Any]  # of the operands whose elements it reads directly


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


_ATOMS = {int, float, bool, str, type(None)}


def mapped(value: Any, wanted: Any, convert: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if issubclass(kind, wanted):
        return convert(value)
    if issubclass(kind, (tuple, list)) and kind is not torch.Size:
        items = [x if type(x) in _ATOMS else mapped(x, wanted, convert) for x in value]
        return tuple(items) if issubclass(kind, tuple) else items
    if kind is dict:
        return {key: mapped(item, wanted, convert) for key, item in value.items()}
    if kind is slice:
        return slice(*mapped((value.start, value.stop, value.step), wanted, convert))
    return value


class Dispatched(NamedTuple):
    """One op as the dispatcher saw it, with nodes for its tensors."""

    func: Any
    args: tuple[Any, ...]
    results: Any
    node: Node  # the op's own, or that of its first view


class WrapperOp(NamedTuple):
    """An op that a subclass's dispatch has answered."""

    func: Any
    operands: list[Node]  # of the plain parts of its arguments
    results: Any  # with a node, or a Wrapper of nodes, for each tensor
    stop: int  # the end of its inner ops in the log
