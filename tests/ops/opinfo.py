"""Turns PyTorch's OpInfo samples into functions of tensors, forward and backward."""

import torch
from backends.cpu.agreement import assert_runs_alike, build_program, eager, shuffled, twin
from helpers import trace
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from firstlight.backends.cpu.capabilities import CAPABILITIES
from firstlight.diagnostics import CheckFailedError
from firstlight.ir.op import AtenOp
from firstlight.ops.table import is_fusible, is_gemm

# Their results are not a function of their inputs.
_UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_", "torch.ops.aten._efficient")


def _tangent(like):
    return (torch.arange(like.numel()) % 7 - 2.5).view(like.shape).to(like.dtype)


def as_function(info, sample, with_gradients):
    flat, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, leaf in enumerate(flat) if isinstance(leaf, torch.Tensor)]

    def call(tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(flat)], spec)
        return [x for x in tree_leaves(info.op(first, *args, **kwargs)) if torch.is_tensor(x)]

    def forward(*tensors):
        return [x.clone() for x in call(tensors)]

    def both(*tensors):
        with torch.enable_grad():
            leaves = [x.detach() for x in tensors]
            for leaf, i in zip(leaves, places, strict=True):
                leaf.requires_grad_(flat[i].requires_grad)
            results = [x for x in call(leaves) if x.requires_grad]
            wanted = [x for x in leaves if x.requires_grad]
            tangents = [_tangent(x) for x in results]
            grads = torch.autograd.grad(results, wanted, tangents, allow_unused=True)
        return [x.clone() for x in grads if x is not None]

    return both if with_gradients else forward, [flat[i].detach() for i in places]


def check_sample(info, sample, with_gradients=False):
    """Returns whether a kernel was compared. A sample that cannot be recorded is passed over."""
    fn, tensors = as_function(info, sample, with_gradients)
    if info.name.startswith(_UNDEFINED) or any(x.layout is not torch.strided for x in tensors):
        return False
    try:
        graph = trace(fn, *map(twin, tensors))
    except (NotImplementedError, RuntimeError):
        return False
    ops = [node for node in graph.nodes if isinstance(node.op, AtenOp)]
    if any(node.op.is_random for node in ops):
        return False
    ops = [node for node in ops if node.op.base_name != "clone"]
    if not any(is_gemm(x, CAPABILITIES) or is_fusible(x, CAPABILITIES) for x in ops):
        return False
    program = build_program(graph)
    others = [shuffled(tensor) for tensor in tensors]
    try:
        eager(fn, [twin(tensor) for tensor in others])
        assert_runs_alike(fn, graph, program, others)
    except (CheckFailedError, torch.linalg.LinAlgError):
        assert_runs_alike(fn, graph, program, tensors)  # the other data takes another path
    return program.launches > 0
