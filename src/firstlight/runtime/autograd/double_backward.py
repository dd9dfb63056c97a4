"""Gradients that are differentiated in turn.

They are computed in a private copy of eager's graph. A bridge node joins that copy to the
program's own graph, so that each hook and custom Function there runs once, on its whole gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.eager import segments, shape_only
from firstlight.eager.segments import Segment
from firstlight.ir.types import TensorType
from firstlight.program.tensor_guards import Edge


def propagate(
    part: Segment, tangents: Sequence[Any], links: dict[Edge, torch.Tensor], run_node: Any = None
) -> list[Any]:
    """``links`` gives, for edges of the private graph, the tensors that stand there in the real."""
    links, private = dict(links), []
    for tangent in tangents:
        if tangent is not None and tangent.requires_grad:
            twin = tangent.detach().requires_grad_()
            links[_edge(twin)] = tangent
            tangent = twin
        private.append(tangent)
    gradients = part.propagate(private, run_node)
    flowing = [i for i, g in enumerate(gradients) if g is not None and g.requires_grad]
    if flowing:
        inner = [gradients[i] for i in flowing]
        outer = _torch.apply_function(Bridge, (inner, links), *links.values())
        for i, gradient in zip(flowing, outer, strict=True):
            gradients[i] = gradient
    return gradients


def _edge(tensor: Any) -> Edge:
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


class Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[list[torch.Tensor], Any], *_: torch.Tensor) -> Any:
        gradients, ctx.links = call
        ctx.set_materialize_grads(False)
        ctx.gradients = gradients
        return tuple([gradient.detach() for gradient in gradients])

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        ctx.saved_tensors  # noqa: B018  (raises if an earlier backward has freed this node)
        links = ctx.links
        part = segments.between(list(map(_edge, ctx.gradients)), list(links))
        if not _torch.keeps_graph():
            ctx.links = ctx.gradients = None
        if torch.is_grad_enabled():
            return None, *propagate(part, tangents, links)
        return None, *part.propagate(tangents)


def with_history(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Make these the results of a node that never runs."""
    return _torch.apply_function(Earlier, torch.empty(0, device="cpu", requires_grad=True), tensors)


class Earlier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, tensors: list[torch.Tensor]) -> Any:
        return tuple(tensors)


def fence(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with no memory whose gradient goes to this one, as it is now."""
    return _torch.apply_function(Fence, tensor)


class Fence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        strides = (0,) * tensor.dim()
        return shape_only.empty(
            TensorType(tensor.dtype, tensor.shape, strides, device=tensor.device)
        )

    @staticmethod
    def backward(ctx: Any, tangent: Any) -> Any:
        return tangent
