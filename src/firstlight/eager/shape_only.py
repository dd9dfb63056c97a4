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
from firstlight.ir.graph import leaves
from firstlight.ir.op import aten_op
from firstlight.ir.types import CPU, TensorType
from firstlight.program.subclasses import unsupported_kind

_MAX_MEMO_ENTRIES = 50_000
_memo: dict[Hashable, Any] = {}
_aten = torch.ops.aten
LAZY_ZEROS = _aten._efficientzerotensor.default  # torch settles ops on these before we see them


class DataNeededError(Exception):
    """An op's result depends on values, which a shape-only tensor does not have."""


def empty(type: TensorType) -> torch.Tensor:
    if type.device is CPU or type.device == CPU:
        return _torch.empty_strided_cpu(type.shape, type.strides, type.dtype)
    return torch.empty_strided(type.shape, type.strides, dtype=type.dtype, device=type.device)


def zeros(type: TensorType) -> torch.Tensor:
    memory = torch.zeros(type.span, dtype=type.dtype, device=type.device)
    return memory.as_strided(type.shape, type.strides)


class DryRunner:
    """Stands in for ``func(*args, **kwargs)``. Tensors that it did not make are taken as real."""

    def __init__(self) -> None:
        self._blank: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        self._blank.add(tensor.untyped_storage())
        return tensor

    def __call__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        strategy = _strategy(func)
        if strategy is _index and not any(map(self._is_blank, leaves(args[1:], torch.Tensor))):
            strategy = _index_for_real  # a saved mask has its values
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
        return _mapped(types, TensorType, lambda type: self.adopt(empty(type)))

    def _is_blank(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._blank

    def _learn(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = _mapped((args, kwargs), torch.Tensor, self._with_values)
        return _mapped(func(*args, **kwargs), torch.Tensor, _plain_type)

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


def _mapped(value: Any, wanted: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, wanted):
        return convert(value)
    if type(value) in (tuple, list):
        return type(value)([_mapped(item, wanted, convert) for item in value])
    if type(value) is dict:
        return {key: _mapped(item, wanted, convert) for key, item in value.items()}
    return value


@functools.cache
def _strategy(func: Any) -> Callable[..., Any] | None:
    op = aten_op(func)
    if func in _RULES:
        return _RULES[func]
    if "c10d" in func.namespace:  # the other ranks may not be capturing
        return _needs_data
    if op.is_random or not op.tags.isdisjoint(_DATA_TAGS):
        return _needs_data
    if op.changes_layout or func.is_view or func in (_aten._unsafe_view.default, LAZY_ZEROS):
        return _for_real
    return _in_place if op.writes else None


_DATA_TAGS = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


def _for_real(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _needs_data(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    raise DataNeededError(str(func))


def _in_place(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    op = aten_op(func)
    if op.writes != (0,) or any(op.fresh_results):
        raise DataNeededError(str(func))
    return args[0]


def _product(func: Any, args: Any, kwargs: dict[str, Any]) -> TensorType:
    left, right = args[-2:]
    if any(operand.dtype != right.dtype for operand in args):
        return TensorType.of(func(*args, **kwargs))  # which raises, as in eager
    return TensorType(left.dtype, (*left.shape[:-1], right.shape[-1]), device=left.device)


def _index(func: Any, args: Any, kwargs: dict[str, Any]) -> TensorType:
    indices = leaves(args[1:], torch.Tensor)
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        raise DataNeededError(str(func))
    zeros = [None if index is None else torch.zeros_like(index) for index in args[1]]
    return TensorType.of(func(args[0], zeros))


def _index_for_real(func: Any, args: Any, kwargs: dict[str, Any]) -> TensorType:
    return TensorType.of(func(*args))


# The ops that would cost most to run.
_RULES: dict[Any, Callable[..., Any]] = {
    _aten.mm.default: _product,
    _aten.bmm.default: _product,
    _aten.addmm.default: _product,
    _aten.index.Tensor: _index,
}


def is_on_meta(bound: list[Any]) -> bool:
    devices = leaves(bound, torch.device) or [x.device for x in leaves(bound, torch.Tensor)]
    return any(device.type == "meta" for device in devices)
