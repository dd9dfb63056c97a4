"""The backward under ``create_graph=True``.

The gradients are computed in a private copy of eager's graph. A bridge node joins that copy to the
program's graph, so that each hook and custom Function there runs once, on its total gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.eager import shape_only
from firstlight.eager.segments import Segment, between
from firstlight.ir.types import TensorType
from firstlight.program.tensor_guards import Edge


def propagate(
    segment: Segment, tangents: Sequence[Any], links: dict[Edge, torch.Tensor], run_node: Any = None
) -> list[Any]:
    """``links`` maps edges of the private graph to the matching tensors of the program."""
    links, private = dict(links), []
    for tangent in tangents:
        if tangent is not None and tangent.requires_grad:
            leaf = tangent.detach().requires_grad_()
            links[_edge(leaf)] = tangent
            tangent = leaf
        private.append(tangent)
    gradients = segment.propagate(private, run_node)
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
        segment = between(list(map(_edge, ctx.gradients)), list(links))
        if not _torch.keeps_graph():
            ctx.links = ctx.gradients = None
        if torch.is_grad_enabled():
            return None, *propagate(segment, tangents, links)
        return None, *segment.propagate(tangents)


def fence(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor without memory whose gradient flows to this tensor's current ``grad_fn``."""
    return _torch.apply_function(Fence, tensor)


class Fence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        type = TensorType(tensor.dtype, tensor.shape, (0,) * tensor.dim(), device=tensor.device)
        return shape_only.empty(type)

    @staticmethod
    def backward(ctx: Any, tangent: Any) -> Any:
        return tangent
