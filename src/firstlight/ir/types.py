"""The types of graph values. They are interned, so ``is`` compares them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import torch

from firstlight.ir.sizes import Sym, captured, hint, proves, value_of

# An int or a Sym. Syms do an int's arithmetic, and a union would need a cast at every use.
Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]

CPU = torch.device("cpu")


class TensorType:
    """A tensor's exact layout in eager.

    ``offset`` counts elements from the first element of the tensor that owns the memory, so it is
    0 for all but views. A symbolic dimension is at least 2, unless it is size-oblivious.
    """

    __slots__ = (
        *("__weakref__", "device", "dtype", "is_symbolic", "may_overlap"),
        *("numel", "offset", "shape", "span", "strides"),
    )
    _interned: ClassVar = weakref.WeakValueDictionary[Any, "TensorType"]()

    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: Size
    device: torch.device
    numel: Size
    span: Size  # the elements from the first to the last, gaps included
    may_overlap: bool  # False if no two elements can share an address
    is_symbolic: bool

    def __new__(
        cls,
        dtype: torch.dtype,
        shape: Sequence[Size],
        strides: Sequence[Size] | None = None,
        offset: Size = 0,
        device: torch.device = CPU,
    ) -> TensorType:
        shape = tuple(shape)
        strides = contiguous_strides(shape) if strides is None else tuple(strides)
        key = (dtype, shape, strides, offset, device)
        self = cls._interned.get(key)
        if self is None:
            self = object.__new__(cls)
            self.dtype, self.shape, self.strides, self.offset, self.device = key
            self.numel = math.prod(shape)
            steps = sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
            self.span = 0 if 0 in shape else 1 + steps
            self.may_overlap = 0 not in shape and _may_overlap(shape, strides)
            self.is_symbolic = Sym in map(type, (*shape, *strides, offset))
            self = cls._interned.setdefault(key, self)
        return self

    @classmethod
    def of(cls, tensor: torch.Tensor, offset: Size = 0) -> TensorType:
        key = (tensor.dtype, tensor.shape, tensor.stride(), offset, tensor.device)
        return cls._interned.get(key) or cls(*key)

    def at(self, offset: Size) -> TensorType:
        if offset == self.offset:
            return self
        return TensorType(self.dtype, self.shape, self.strides, offset, self.device)

    def converted(self, convert: Callable[[Size], Size]) -> TensorType:
        if not self.is_symbolic:
            return self
        shape, strides = tuple(map(convert, self.shape)), tuple(map(convert, self.strides))
        return TensorType(self.dtype, shape, strides, convert(self.offset), self.device)

    @property
    def nbytes(self) -> Size:
        return self.span * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their span, in any order."""
        return self.span == self.numel and not self.may_overlap

    def lies_within(self, base: TensorType) -> bool:
        """Whether this view stays inside the span of its base, at the sizes of the capture."""
        start = captured(self.offset * self.dtype.itemsize)
        end = start + captured(self.nbytes)
        return captured(self.numel) == 0 or (start >= 0 and end <= captured(base.nbytes))

    def __repr__(self) -> str:
        text = f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"
        if self.strides != contiguous_strides(self.shape):
            text += f" strides {list(self.strides)}"
        if self.offset != 0:
            text += f" +{self.offset}"
        return text if self.device == CPU else f"{text} on {self.device}"


# An op with several results has a tuple of types. A run-time scalar or list has its Python class.
ValueType: TypeAlias = "TensorType | tuple[TensorType | type | None, ...] | type | None"


def map_sizes(value: Any, convert: Callable[[Sym], Size]) -> Any:
    """Convert each Sym in a type, an argument or a sequence of those."""
    kind = type(value)
    if kind is Sym:
        return convert(value)
    if kind is TensorType:
        return value.converted(convert)
    if kind is tuple or kind is list:
        return kind([map_sizes(item, convert) for item in value])
    return value


def concrete(value: Any, sizes: Sequence[int]) -> Any:
    return map_sizes(value, lambda size: value_of(size, sizes))


def is_symbolic(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is list:
        return any(map(is_symbolic, value))
    return kind is Sym or (kind is TensorType and value.is_symbolic)


def _may_overlap(shape: Shape, strides: Shape) -> bool:
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True), key=lambda dim: hint(dim[0])):
        if size != 1:
            if not proves(stride - reach - 1):
                return True
            reach += (size - 1) * stride
    return False


def contiguous_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= 1 if size == 0 else size
    return tuple(reversed(strides))
