"""Other ways to write the few torch functions whose C++ insists on concrete sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from firstlight import _torch

_MAX_DENOMINATOR = 1 << 10  # with a scale this simple, float arithmetic on a size is exact


def for_shadows(function: Any) -> Callable[..., Any]:
    name = getattr(function, "__name__", "")
    if "upsample_" in name and function is getattr(_torch.nn_functions, name, None):
        return functools.partial(_resize, function)
    return function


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
