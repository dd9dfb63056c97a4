"""Calls one program at many sizes, eagerly and compiled."""

import torch
from public import counting
from side_by_side import assert_same, observed

import firstlight

PAIRS = ((3, 5), (4, 9), (2, 2), (7, 7), (6, 3), (2, 33))


def with_gradients(function, args, parameters=()):
    torch.manual_seed(1)
    result = function(*args)
    results = result if isinstance(result, (tuple, list)) else [result]
    tensors = [x for x in results if torch.is_tensor(x)]
    roots = [x for x in tensors if x.requires_grad]
    leaves = [x for x in (*args, *parameters) if torch.is_tensor(x) and x.requires_grad]
    gradients = ()
    if roots and leaves:
        tangents = [torch.randn(x.shape, dtype=x.dtype) for x in roots]
        gradients = torch.autograd.grad(roots, leaves, tangents, allow_unused=True)
    strides = [[s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in tensors]
    return observed([result, gradients, strides, args])


def compare(function, make, sizes=PAIRS, captures=2, parameters=(), **options):
    """`make(*size)` gives the arguments. Past that many captures, every call must replay."""
    compiled = firstlight.compile(function, **{"fullgraph": True} | options)
    with counting() as counts:
        for size in sizes:
            seen = []
            for candidate in (compiled, function):
                torch.manual_seed(0)
                args = make(*size)
                args = args if isinstance(args, tuple) else (args,)
                seen.append(with_gradients(candidate, args, parameters))
            assert_same(*seen, f"at {size}")
    causes = [graph.cause for graph in firstlight.explain(compiled).graphs]
    assert (counts.captures, counts.eager_calls) == (captures, 0), causes
    assert counts.replays >= max(len(sizes) - captures, 1)
    return compiled


def matrix(rows, columns):
    return torch.randn(rows, columns, dtype=torch.float64, requires_grad=True)
