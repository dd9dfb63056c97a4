"""Runs ops for their results' layouts alone.

A shape-only tensor is an ordinary one whose memory is never touched, so it costs no pages, and its
views and aliases are exactly eager's. A layout comes from a rule or from a memo by signature. On a
miss the real kernel runs once, as only it knows its strides for sure.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from firstlight import _torch
from firstlight.ir.op import aten_op
from firstlight.ir.types import CPU, TensorType
from firstlight.ops.table import Kind, record_of
from firstlight.program.subclasses import unsupported_kind
from firstlight.trees import leaves, map_leaves

_MAX_MEMO_ENTRIES = 50_000
_memo: dict[Hashable, Any] = {}
_DATA_TAGS = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
_aten = torch.ops.aten
LAZY_ZEROS = _aten._efficientzerotensor.default  # Torch handles ops on these above dispatch modes.


class DataNeededError(Exception):
    """An op's result depends on values, which a shape-only tensor does not have."""

    sequence_number: int | None = None  # of the autograd node that ran the op


def empty(type: TensorType) -> torch.Tensor:
    if type.device is CPU or type.device == CPU:
        return _torch.empty_strided_cpu(type.shape, type.strides, type.dtype)
    return torch.empty_strided(type.shape, type.strides, dtype=type.dtype, device=type.device)


def zeros(type: TensorType) -> torch.Tensor:
    memory = torch.zeros(type.span, dtype=type.dtype, device=type.device)
    return memory.as_strided(type.shape, type.strides)


class DryRunner:
    """Replaces ``func(*args, **kwargs)``. Tensors that it did not make or adopt count as real."""

    def __init__(self) -> None:
        self._blank: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        self._blank.add(tensor.untyped_storage())
        return tensor

    def __call__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        strategy = _strategy(func)
        if strategy is _index and any(map(self._is_blank, leaves(args[1:], torch.Tensor))):
            args = args[0], [_zero_index(index) for index in args[1]]
        if strategy is not None:
            result = strategy(func, args, kwargs)
            return self.adopt(empty(result)) if type(result) is TensorType else result
        key = (func, _signature(args), *[(k, _signature(v)) for k, v in kwargs.items()])
        types = _memo.get(key)
        if types is None:
            types = self._learn(func, args, kwargs)
            if len(_memo) > _MAX_MEMO_ENTRIES:
                _memo.clear()
            _memo[key] = types
        return map_leaves(types, TensorType, lambda type: self.adopt(empty(type)))

    def _is_blank(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._blank

    def _learn(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_leaves((args, kwargs), torch.Tensor, self._with_values)
        return map_leaves(func(*args, **kwargs), torch.Tensor, _plain_type)

    def _with_values(self, tensor: torch.Tensor) -> torch.Tensor:
        """Zeros are valid indices, and never slow."""
        return zeros(TensorType.of(tensor)) if self._is_blank(tensor) else tensor


def _plain_type(tensor: torch.Tensor) -> TensorType:
    if (fault := unsupported_kind(tensor)) is not None:
        raise DataNeededError(f"making {fault}")
    return TensorType.of(tensor)


def _signature(arg: Any) -> Any:
    kind = type(arg)
    if kind is list or kind is tuple:
        return tuple([_signature(item) for item in arg])
    if isinstance(arg, torch.Tensor):
        return arg.dtype, arg.shape, arg.stride(), arg.device
    return kind, arg  # 1, 1.0 and True promote differently


@functools.cache
def _strategy(func: Any) -> Callable[..., Any] | None:
    op = aten_op(func)
    if record_of(op).kind is Kind.MATMUL and not op.writes:
        return _matmul
    if func is _aten.index.Tensor:
        return _index
    is_collective = "c10d" in func.namespace  # It cannot run, as other ranks may not be capturing.
    if is_collective or op.is_random or not op.tags.isdisjoint(_DATA_TAGS):
        raise DataNeededError(str(func))
    if op.changes_layout or func.is_view or func in (_aten._unsafe_view.default, LAZY_ZEROS):
        return lambda func, args, kwargs: func(*args, **kwargs)
    if op.writes and (op.writes != (0,) or any(op.fresh_results)):
        raise DataNeededError(str(func))
    return (lambda func, args, kwargs: args[0]) if op.writes else None


def _matmul(func: Any, args: Any, kwargs: dict[str, Any]) -> TensorType:
    """Running a matmul even once would cost too much."""
    left, right = args[-2:]
    if any(operand.dtype != right.dtype for operand in args):
        return TensorType.of(func(*args, **kwargs))  # This raises eager's error.
    return TensorType(left.dtype, (*left.shape[:-1], right.shape[-1]), device=left.device)


def _index(func: Any, args: Any, kwargs: dict[str, Any]) -> TensorType:
    """This is not memoized, because the values of a saved mask decide the result's size."""
    return TensorType.of(func(*args))


def _zero_index(index: torch.Tensor | None) -> torch.Tensor | None:
    if index is not None and index.dtype in (torch.bool, torch.uint8):
        raise DataNeededError(str(_aten.index.Tensor))
    return None if index is None else torch.zeros_like(index)


def is_on_meta(bound: list[Any]) -> bool:
    devices = leaves(bound, torch.device) or [x.device for x in leaves(bound, torch.Tensor)]
    return any(device.type == "meta" for device in devices)
