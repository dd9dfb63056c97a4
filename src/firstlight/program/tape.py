"""The torch functions that a call ran, and the ATen ops that each dispatched.

Repeating the functions on shape-only tensors rebuilds eager's autograd graph. That serves what no
compiled backward can: double backward, and tangents of an unforeseen kind.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from firstlight.ir.graph import Node
from firstlight.program import torch_state


class TensorId(NamedTuple):
    number: int


class TorchCall(NamedTuple):
    """The arguments hold a TensorId for each tensor, and a Sym for each symbolic int."""

    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    results: list[TensorId]
    state: tuple[bool, bool, torch_state.Autocast]
    nodes: list[Any]  # by result: a node, a Wrapper of nodes, or None if unknown
    span: range  # its ops in the recorder's log
    has_history: bool  # whether an operand or a result requires grad
    contents: dict[TensorId, Any]  # the values of operands that it reads without dispatching
    numbers: dict[int | str, TensorId]  # by position or keyword, the tensors of those that vary


class Dispatched(NamedTuple):
    """One op as the dispatcher saw it, with nodes for its tensors."""

    func: Any
    args: tuple[Any, ...]
    results: Any
    node: Node  # for a view op, that of its first result


class WrapperOp(NamedTuple):
    """An op that a wrapper subclass's ``__torch_dispatch__`` handled."""

    func: Any
    operands: list[Node]  # the inner tensors of its arguments
    results: Any  # with a node, or a Wrapper of nodes, for each tensor
    stop: int  # the end of its inner ops in the log
