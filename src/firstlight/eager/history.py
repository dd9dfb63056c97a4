"""Prepares the tensors at the two ends of an autograd graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from firstlight import _torch
from firstlight.program.subclasses import is_wrapper_type


def with_history(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Make the tensors non-leaves, as outputs of a node that never runs. No op is dispatched."""
    leaf = _torch.empty_strided_cpu((0,), (1,), torch.float32).requires_grad_()
    return _torch.apply_function(_Earlier, leaf, tensors)


class _Earlier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, tensors: list[torch.Tensor]) -> Any:
        return tuple(tensors)


def with_bases(tensors: list[torch.Tensor], is_input: Callable[[Any], bool]) -> list[torch.Tensor]:
    """Put the bases of views first, since a program can reach those too."""
    plain = [tensor for tensor in tensors if not is_wrapper_type(type(tensor))]
    bases = [base for base in map(_torch.base_of, plain) if base is not None and not is_input(base)]
    return list({id(tensor): tensor for tensor in (*bases, *tensors)}.values())
