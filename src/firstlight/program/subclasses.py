"""Describes and rebuilds wrapper subclasses, the tensors that define ``__tensor_flatten__``."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from firstlight import _torch

# A class that overrides one of these would mislead the recorder.
_TRUSTED_MEMBERS = ("shape", "stride", "storage_offset", "dtype", "device", "data", "requires_grad")


class _PlainTypes:
    """The classes whose instances hold their own elements, and leave each op to ATen."""

    def __contains__(self, kind: Any) -> bool:
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            return True
        if not issubclass(kind, torch.Tensor):
            return False
        if kind.__torch_dispatch__ is not _torch.disabled_torch_dispatch:
            return False
        return all(getattr(kind, name) is getattr(torch.Tensor, name) for name in _TRUSTED_MEMBERS)


PLAIN_TYPES = _PlainTypes()


class Wrapper(NamedTuple):
    """The structure of a wrapper. Each part is another Wrapper, or stands for a plain tensor."""

    kind: Any
    names: list[str]
    metadata: Any
    others: dict[str, Any]  # listed attributes that are not tensors, such as a device mesh
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    parts: tuple[Any, ...]

    def wrap(self, *parts: torch.Tensor) -> torch.Tensor:
        inner = dict(zip(self.names, parts, strict=True)) | self.others
        return self.kind.__tensor_unflatten__(inner, self.metadata, self.shape, self.strides)


def is_wrapper_type(kind: Any) -> bool:
    return hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")


def flatten(tensor: Any) -> tuple[list[str], Any, dict[str, Any]]:
    """Return a Wrapper's ``names``, ``metadata`` and ``others``."""
    names, metadata = tensor.__tensor_flatten__()
    others = {x: value for x in names if not torch.is_tensor(value := getattr(tensor, x))}
    return [name for name in names if name not in others], metadata, others


def unlisted_attributes(tensor: Any) -> set[str]:
    """Name the attributes that a wrapper would lose by being flattened."""
    names, metadata, others = flatten(tensor) if is_wrapper_type(type(tensor)) else ([], None, {})
    given, pending = set(), [metadata]
    while pending:
        if id(value := pending.pop()) not in given:
            given.add(id(value))
            if isinstance(value, (tuple, list, dict)):
                pending += value.values() if isinstance(value, dict) else value
            elif dataclasses.is_dataclass(value):
                pending += getattr(value, "__dict__", {}).values()
    return {k for k, v in vars(tensor).items() if id(v) not in given} - {*names, *others}


def structure(tensor: Any, leaf: Callable[[torch.Tensor], Any]) -> Any:
    """Describe the tensor as a tree of Wrappers, with ``leaf`` applied to each plain tensor."""
    if type(tensor) in PLAIN_TYPES or not is_wrapper_type(type(tensor)):
        return leaf(tensor)
    names, metadata, others = flatten(tensor)
    parts = tuple([structure(getattr(tensor, name), leaf) for name in names])
    return Wrapper(type(tensor), names, metadata, others, tensor.shape, tensor.stride(), parts)


def rebuild(tree: Any, leaf: Callable[[Any], torch.Tensor]) -> torch.Tensor:
    if type(tree) is not Wrapper:
        return leaf(tree)
    return tree.wrap(*[rebuild(part, leaf) for part in tree.parts])


def map_parts(tree: Any, convert: Callable[[Any], Any]) -> Any:
    if type(tree) is not Wrapper:
        return convert(tree)
    return tree._replace(parts=tuple([map_parts(part, convert) for part in tree.parts]))


def leaves_of(tree: Any) -> list[Any]:
    if type(tree) is Wrapper:
        return [leaf for part in tree.parts for leaf in leaves_of(part)]
    return [] if tree is None else [tree]


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    return leaves_of(structure(tensor, lambda part: part))


class Flattens:
    """A guard on ``__tensor_flatten__``."""

    __name__ = "has_the_same_structure"

    def __init__(self, tensor: Any) -> None:
        self.answer = flatten(tensor)

    def __call__(self, tensor: Any) -> bool:
        return bool(flatten(tensor) == self.answer)


def unsupported_kind(tensor: torch.Tensor) -> str | None:
    """Describe a tensor whose elements are not plain strided memory."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a sparse, nested or quantized tensor"
    if tensor.is_conj() or tensor.is_neg() or _torch.is_zero_tensor(tensor):
        return "a lazily conjugated, negated or zeroed tensor"
    return None
