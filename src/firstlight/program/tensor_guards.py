"""The input tensors of a call, parameters and globals included, and the guard on them."""

from __future__ import annotations

import array
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from firstlight import _torch
from firstlight.interpreter.state.records import Slot
from firstlight.ir.graph import Node
from firstlight.ir.types import TensorType

Edge = tuple[Any, int]  # an autograd node, and the index of one of its inputs
_MANY = 256  # Above this count, torch sorts faster than Python.


@dataclass
class InputTensor:
    """An input tensor, with its state before the call."""

    tensor: torch.Tensor
    slot: Slot
    node: Node | None  # None for a wrapper subclass, whose inner tensors are inputs too
    version: int
    requires_grad: bool
    edge: Edge | None  # None for a leaf
    symbolic: TensorType | None = None  # its type, if that has symbols

    @property
    def has_new_history(self) -> bool:
        """Whether the call has changed it in place with gradients on."""
        return edge_of(self.tensor) != self.edge

    def as_found(self) -> torch.Tensor:
        if self.tensor.requires_grad == self.requires_grad:
            return self.tensor
        bare = self.tensor.detach()
        return torch.nn.Parameter(bare, False) if type(self.tensor) is torch.nn.Parameter else bare


def edge_of(tensor: torch.Tensor) -> Edge | None:
    try:
        node = tensor.grad_fn
    except RuntimeError:
        return None  # Autograd has invalidated this view, because its base changed.
    return None if node is None else (node, tensor.output_nr)


class TensorCheck:
    """Guards type, layout, dtype, device and gradient flag, and aliasing of mutated inputs."""

    def __init__(
        self, inputs: Sequence[InputTensor], written: set[Node], anchored: set[Node]
    ) -> None:
        tensors = [inp.as_found() for inp in inputs]
        self._layouts = _layout_guard(tensors, [inp.symbolic for inp in inputs])
        self._offsets = [
            (i, inp.tensor.storage_offset()) for i, inp in enumerate(inputs) if inp.node in anchored
        ]
        self._has_memory = [
            inp.node is not None and _has_memory(inp.symbolic or inp.node.tensor) for inp in inputs
        ]
        inputs = list(itertools.compress(inputs, self._has_memory))
        self._extents = [(x.node.tensor.nbytes, x.node in written) for x in inputs if x.node]
        self._resizable = [i for i, inp in enumerate(inputs) if inp.symbolic]
        self.watches_memory = any(is_written for _, is_written in self._extents)
        self.overlaps = self.watches_memory and self._overlap(tensors)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> bool:
        if not self._layouts.check(*tensors):
            return False
        if self._offsets and any(tensors[i].storage_offset() != at for i, at in self._offsets):
            return False
        return not self.watches_memory or self.memory_fits(tensors)

    def memory_fits(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._overlap(tensors) == self.overlaps

    def failure(self, tensors: Sequence[torch.Tensor], name: Callable[[int], str]) -> str:
        marks = [f"#{i}#" for i in range(len(tensors))]
        verdict = self._layouts.check_verbose(*tensors, tensor_check_names=marks)
        if not isinstance(verdict, str):
            return "the tensors lie differently in memory"
        return re.sub(r"#(\d+)#", lambda mark: name(int(mark[1])), verdict)

    def _overlap(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether a written tensor shares memory with another."""
        tensors, extents = list(itertools.compress(tensors, self._has_memory)), self._extents
        starts = list(map(_torch.address_for_reading, tensors))
        if self._resizable:
            extents = extents[:]
            for i in self._resizable:
                extents[i] = _bytes_spanned(tensors[i]), extents[i][1]
        elif len(starts) > _MANY:
            return self._overlap_of_many(starts)
        reach = written_reach = 0
        for start, (extent, is_written) in sorted(zip(starts, extents, strict=True)):
            if start < (reach if is_written else written_reach):
                return True
            reach = max(reach, start + extent)
            if is_written:
                written_reach = start + extent
        return False

    def _overlap_of_many(self, addresses: list[int]) -> bool:
        starts, order = torch.frombuffer(array.array("q", addresses), dtype=torch.int64).sort()
        extents, is_written = self._extent_table[:, order]
        ends = starts + extents
        reach, written_reach = (x.cummax(0).values[:-1] for x in (ends, ends * is_written))
        return bool((starts[1:] < torch.maximum(reach * is_written[1:], written_reach)).any())

    @functools.cached_property
    def _extent_table(self) -> torch.Tensor:
        return torch.tensor(self._extents, dtype=torch.int64, device="cpu").t()


def _layout_guard(tensors: list[torch.Tensor], types: list[TensorType | None]) -> Any:
    """Symbolic sizes and strides are left to the SizeGuard."""
    sizes = strides = None
    if any(types):
        pairs = list(zip(types, tensors, strict=True))
        sizes = [_constants((type or x).shape) for type, x in pairs]
        strides = [_constants(type.strides if type else x.stride()) for type, x in pairs]
    return _torch.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)


def _constants(sizes: Sequence[Any]) -> list[int | None]:
    return [size if type(size) is int else None for size in sizes]


def _bytes_spanned(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum([(size - 1) * stride for size, stride in steps])) * tensor.itemsize


def _has_memory(type: TensorType) -> bool:
    return type.numel != 0 and type.device.type != "meta"
