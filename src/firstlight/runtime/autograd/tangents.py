"""Writes the function that turns a node's tangents into the plain tensors that its graph takes.

It is straight-line code that visits each wrapper once: check, coerce the metadata, unwrap, and
coerce the layout. It gives None for a tangent that the graph was not made for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.ir.evaluator import copy
from firstlight.ir.types import TensorType, concrete, is_symbolic
from firstlight.program.subclasses import PLAIN_TYPES, Wrapper, flatten, unsupported_kind


def tangent_unpacker(trees: Sequence[Any]) -> Callable[..., Sequence[torch.Tensor] | None]:
    scope: dict[str, Any] = {"coerce": _coerce_wrapper, "flatten": flatten}
    parameters = [f"t{i}" for i in range(len(trees))]
    lines, plain, types = [f"def unpack(sizes, {', '.join(parameters)}):"], [], []
    pending = list(zip(parameters, trees, strict=True))[::-1]
    while pending:
        name, tree = pending.pop()
        if type(tree) is not Wrapper:
            plain.append(name)
            types.append(tree.tensor)
            continue
        scope |= {f"{name}_is": tree, f"{name}_kind": tree.kind}
        scope[f"{name}_flat"] = (tree.names, tree.metadata, *filter(None, [tree.others]))
        flat = f"flatten({name})" if tree.others else f"{name}.__tensor_flatten__()"
        lines += (
            f"if type({name}) is not {name}_kind or {flat} != {name}_flat:",
            f"    if ({name} := coerce({name}, {name}_is)) is None: return None",
        )
        parts = [f"{name}_{i}" for i in range(len(tree.parts))]
        lines += [f"{p} = getattr({name}, {n!r})" for p, n in zip(parts, tree.names, strict=True)]
        pending += list(zip(parts, tree.parts, strict=True))[::-1]

    listed = "".join(f"{name}, " for name in plain)
    scope["conform"] = Conformer(types)
    lines.append(f"return conform(({listed}), sizes)")
    exec(compile("\n    ".join(lines), "<firstlight tangents>", "exec"), scope)
    return scope.pop("unpack")


def _coerce_wrapper(tangent: Any, expected: Wrapper) -> Any:
    coerce = getattr(tangent, "__coerce_same_metadata_as_tangent__", None)
    # Resharding is a collective, which a rank on eager's nodes would not join.
    if coerce is None or _torch.is_sharded_type(type(tangent)):
        return None
    is_same_kind = type(tangent) is expected.kind
    tangent = (
        coerce(expected.metadata) if is_same_kind else coerce(expected.metadata, expected.kind)
    )
    if type(tangent) is not expected.kind:
        return None
    return (
        tangent
        if flatten(tangent) == (expected.names, expected.metadata, expected.others)
        else None
    )


class Conformer:
    """Gives tensors the strides that a graph expects, or gives None if they differ in more."""

    def __init__(self, types: list[TensorType]) -> None:
        self._types = types
        self._is_symbolic = is_symbolic(types)
        self._fits: Callable[..., bool] | None = None  # a quick guard, from tensors that did

    def __call__(self, tensors: Sequence[Any], sizes: Any) -> Sequence[torch.Tensor] | None:
        if self._fits is not None and self._fits(*tensors):
            return tensors
        if self._is_symbolic:
            return _conform(tensors, concrete(self._types, sizes))
        conformed = _conform(tensors, self._types)
        if conformed is not None and self._fits is None:
            options = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
            self._fits = _torch.TensorGuards(*conformed, **options).check
        return conformed


def _conform(tensors: Sequence[Any], types: list[TensorType]) -> list[torch.Tensor] | None:
    conformed = []
    for tensor, expected in zip(tensors, types, strict=True):
        if _torch.is_pending_type(type(tensor)):
            tensor = tensor.wait()
        if type(tensor) not in PLAIN_TYPES or not _torch.has_storage(tensor):
            return None
        if unsupported_kind(tensor) or _torch.is_functorch_wrapper(tensor):
            return None
        found = TensorType.of(tensor)
        if (found.shape, found.dtype, found.device) != (
            expected.shape,
            expected.dtype,
            expected.device,
        ):
            return None
        conformed.append(tensor if found is expected else copy(expected, tensor))
    return conformed
