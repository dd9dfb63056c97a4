"""Decompositions of the few torch functions whose C++ needs concrete sizes."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from firstlight import _torch

_MAX_DENOMINATOR = 1 << 10  # Up to this, multiplying a size by a float scale is exact.
_ALL = slice(None)
_BASIC = (int, torch.SymInt, slice, types.NoneType, types.EllipsisType)


def symbolic_form(function: Any) -> Callable[..., Any]:
    name = getattr(function, "__name__", "")
    if "upsample_" in name and function is getattr(_torch.nn_functions, name, None):
        return functools.partial(_resize, function)
    if function in (_torch.TensorBase.__getitem__, _torch.TensorBase.__setitem__):
        return functools.partial(_index, function)
    if function is _torch.TensorBase.tolist:
        return lambda _: None  # The graph checks the whole list, lengths included.
    return function


def _index(function: Any, tensor: torch.Tensor, key: Any, *value: Any) -> Any:
    """Apply a SymInt index with ``select``, since torch's indexing would specialize it."""
    items = list(key) if type(key) is tuple else [key]
    if torch.SymInt not in map(type, items) or not all(type(item) in _BASIC for item in items):
        return function(tensor, key, *value)
    if types.EllipsisType in map(type, items):
        at = next(i for i, item in enumerate(items) if item is Ellipsis)
        spanned = tensor.dim() - sum(item is not None for item in items) + 1
        items[at : at + 1] = [_ALL] * spanned
    dim = 0
    for item in items:
        if item is None:
            tensor, dim = tensor.unsqueeze(dim), dim + 1
        elif type(item) is not slice:
            tensor = tensor.select(dim, item)
        else:
            is_all = item.start is item.stop is item.step is None
            tensor, dim = tensor if is_all else tensor[(*[_ALL] * dim, item)], dim + 1
    return function(tensor, ..., *value) if value else tensor


def _resize(function: Any, image: torch.Tensor, size: Any, *options: Any) -> torch.Tensor:
    *flags, scales = options
    if size is None:
        ratios = [float(scale).as_integer_ratio() for scale in scales]
        size = [
            n * top // bottom if bottom <= _MAX_DENOMINATOR else int(int(n) * scale)
            for n, (top, bottom), scale in zip(image.shape[2:], ratios, scales, strict=True)
        ]
    op = getattr(torch.ops.aten, function.__name__).default
    return op(image, size, *flags, *(scales or [None] * len(size)))
