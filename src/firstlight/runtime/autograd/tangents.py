"""Generates the function that turns a node's tangents into the plain tensors that its graph takes.

It visits each wrapper subclass once, and returns None for a tangent that the graph does not fit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.ir.evaluator import copy
from firstlight.ir.types import TensorType, concrete, is_symbolic
from firstlight.program.subclasses import PLAIN_TYPES, Wrapper, flatten, unsupported_kind
from firstlight.pysource import FunctionWriter


def tangent_unpacker(trees: Sequence[Any]) -> Callable[..., Sequence[torch.Tensor] | None]:
    writer = FunctionWriter(coerce=_coerce_wrapper, flatten=flatten)
    plain: dict[str, TensorType] = {}

    def unwrap(name: str, tree: Any) -> None:
        if type(tree) is not Wrapper:
            plain[name] = tree.tensor
            return
        flat = f"flatten({name})" if tree.others else f"{name}.__tensor_flatten__()"
        expected = writer.bind((tree.names, tree.metadata, *filter(None, [tree.others])))
        kind = writer.bind(tree.kind)
        with writer.block(f"if type({name}) is not {kind} or {flat} != {expected}:"):
            writer.add(f"if ({name} := coerce({name}, {writer.bind(tree)})) is None: return None")
        for attribute, part in zip(tree.names, tree.parts, strict=True):
            unwrap(writer.assign(f"getattr({name}, {writer.bind(attribute)})"), part)

    parameters = [f"t{i}" for i in range(len(trees))]
    for name, tree in zip(parameters, trees, strict=True):
        unwrap(name, tree)
    conform, listed = writer.bind(Conformer([*plain.values()])), "".join(f"{x}, " for x in plain)
    writer.add(f"return {conform}(({listed}), sizes)")
    return writer.source("unpack", ["sizes", *parameters]).build("<firstlight tangents>")


def _coerce_wrapper(tangent: Any, expected: Wrapper) -> Any:
    coerce = getattr(tangent, "__coerce_same_metadata_as_tangent__", None)
    # Resharding is a collective, which a rank that runs eager's backward would not join.
    if coerce is None or _torch.is_sharded_type(type(tangent)):
        return None
    new_kind = () if type(tangent) is expected.kind else (expected.kind,)
    tangent = coerce(expected.metadata, *new_kind)
    flat = expected.names, expected.metadata, expected.others
    return tangent if type(tangent) is expected.kind and flatten(tangent) == flat else None


class Conformer:
    """Copies tensors to the strides that a graph expects. Any other difference gives None."""

    def __init__(self, types: list[TensorType]) -> None:
        self._types = types
        self._is_symbolic = is_symbolic(types)
        self._fits: Callable[..., bool] | None = None  # built from the first tensors that fit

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
        is_alike = found.shape == expected.shape and found.dtype == expected.dtype
        if not is_alike or found.device != expected.device:
            return None
        conformed.append(tensor if found is expected else copy(expected, tensor))
    return conformed
