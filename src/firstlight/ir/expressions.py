"""Lazy tensors: the few whole-tensor primitives in which lowerings say what an op computes.

Nothing here promotes types or decides what is stored. Operands broadcast as in torch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from firstlight.ir.loops import COMPARISONS, weight
from firstlight.ir.sizes import Sym, UndecidedError
from firstlight.ir.types import Shape, Size, TensorType, contiguous_strides

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Value | Number"

HALF_TYPES = (torch.float16, torch.bfloat16)

# A shared operand is counted once for each use, so costs could grow exponentially without a cap.
_MAX_COST = 1000
_GATHER_COST = 4


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory.

    Its origin is ``planned`` if the program allocates it, ``result`` if a library call does, and
    ``given`` for an input or a constant.
    """

    type: TensorType
    origin: str = "planned"
    contents: Concatenation | Matmul | None = None  # what fills it, until that is scheduled
    escapes: bool = False  # whether unknown code may keep it, so that it is not reused


class Value:
    """A tensor that is not computed yet.

    ``const``    ``detail`` everywhere
    ``index``    the integer ``offset + sum(strides * position)``
    ``view``     the element at that address in ``source``, a Buffer or the memory that a Value
                 would have; an operand, if any, is added to the address
    ``copy``     its operand, broadcast to ``shape``
    ``checked``  its operand; the run stops if any element of the Value ``detail`` is true
    a reduction  combines its operand over the dimensions ``detail``, which stay with size 1
    any other    is elementwise

    Except in an ``index`` or a ``view``, ``strides`` is the dense layout that the value has if it
    is stored. It is None until something depends on it.
    """

    __slots__ = (
        "cost", "detail", "dtype", "offset", "op", "operands", "shape", "source", "strides",
    )  # fmt: skip

    def __init__(
        self,
        op: str,
        dtype: torch.dtype,
        shape: Shape,
        operands: tuple[Value, ...] = (),
        detail: Any = None,
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.shape = shape
        self.operands = operands
        self.detail = detail
        self.source: Value | Buffer | None = None
        self.strides: Shape | None = None
        self.offset = 0
        cost = weight(op)
        for operand in operands:
            cost += operand.cost
        self.cost: int = min(cost, _MAX_COST)  # the work to compute one element from memory

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def layout(self) -> Shape:
        """Return the strides, and fix them as contiguous if nothing has fixed them yet."""
        if self.strides is None:
            self.strides = contiguous_strides(self.shape)
        return self.strides

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("div", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __lt__(self, other: Operand) -> Value:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("gt", self, other)

    def __ge__(self, other: Operand) -> Value:
        return apply("ge", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: Operand) -> Value:
        return apply("eq", self, other)

    def differs(self, other: Operand) -> Value:
        return apply("ne", self, other)

    def is_nan(self) -> Value:
        return apply("ne", self, self)

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype is self.dtype else Value("cast", dtype, self.shape, (self,))

    def widened(self) -> Value:
        """Convert half precision to float32, in which eager does its arithmetic."""
        return self.to(torch.float32) if self.dtype in HALF_TYPES else self


class RuntimeNumber:
    """A finite float that is known only when the graph runs. Lowerings use it as a constant.

    Asking for its value raises UndecidedError, which leaves the call to ATen.
    """

    def __init__(self, value: Value) -> None:
        self.value = value  # a float64 with no dimensions

    def __neg__(self) -> RuntimeNumber:
        return RuntimeNumber(-self.value)

    def __rsub__(self, other: Number) -> RuntimeNumber:
        return RuntimeNumber(other - self.value)

    def __mul__(self, other: Any) -> Any:
        return other * self if isinstance(other, Value) else RuntimeNumber(self.value * other)

    def _undecided(self, *_: Any) -> Any:
        raise UndecidedError

    __rmul__ = __mul__
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __float__ = __abs__ = _undecided


class Window(NamedTuple):
    """Where the elements of a tensor lie in a block of memory."""

    shape: Shape
    strides: Shape
    offset: Size = 0

    @classmethod
    def of(cls, type: TensorType) -> Window:
        return cls(type.shape, type.strides, type.offset)

    def narrowed(self, dim: int, start: int, length: int, step: int = 1) -> Window:
        stride = self.strides[dim]
        return Window(
            replaced(self.shape, dim, length),
            replaced(self.strides, dim, stride * step),
            self.offset + start * stride,
        )

    def selected(self, dim: int, position: int) -> Window:
        offset = self.offset + position * self.strides[dim]
        return Window(replaced(self.shape, dim), replaced(self.strides, dim), offset)

    def split(self, dim: int, outer: int) -> Window:
        """Split one dimension in two, of which the first has size ``outer``."""
        inner, stride = self.shape[dim] // outer, self.strides[dim]
        return Window(
            replaced(self.shape, dim, outer, inner),
            replaced(self.strides, dim, stride * inner, stride),
            self.offset,
        )


def replaced(items: Shape, position: int, *new: int) -> Shape:
    return (*items[:position], *new, *items[position + 1 :])


def constant(number: Number | Sym | RuntimeNumber, dtype: torch.dtype) -> Value:
    if dtype in HALF_TYPES:
        return constant(number, torch.float32).to(dtype)
    if isinstance(number, RuntimeNumber):
        return number.value.to(dtype)
    if isinstance(number, Sym):
        return affine(Window((), (), number)).to(dtype)
    if dtype.is_floating_point:
        number = float(number)
    else:
        number = int(bool(number) if dtype is torch.bool else number)
    return Value("const", dtype, (), (), number)


def converted(operand: Operand, dtype: torch.dtype) -> Value:
    return operand.to(dtype) if isinstance(operand, Value) else constant(operand, dtype)


def broadcast_shape(values: Iterable[Value]) -> Shape:
    shape: Shape = ()
    for value in values:
        other = value.shape
        if not shape:
            shape = other
        elif other and other != shape:
            rank = max(len(shape), len(other))
            shape = _joined(_padded(shape, rank), _padded(other, rank))
    return shape


def _joined(first: Shape, second: Shape) -> Shape:
    return tuple([b if a == 1 else a for a, b in zip(first, second, strict=True)])


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _alike(operands: Sequence[Operand]) -> tuple[Value, ...]:
    """Turn numbers into constants of the dtype that all the other operands share."""
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Value)}
    return tuple([converted(operand, dtype) for operand in operands])


def apply(op: str, *operands: Operand) -> Value:
    values = _alike(operands)
    dtype = values[0].dtype
    assert dtype not in HALF_TYPES, f"{op} needs widened operands"
    return Value(op, torch.bool if op in COMPARISONS else dtype, broadcast_shape(values), values)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    operands = (condition, *_alike((if_true, if_false)))
    return Value("where", operands[1].dtype, broadcast_shape(operands), operands)


def expanded(value: Value, shape: Shape) -> Value:
    return value if value.shape == shape else Value("copy", value.dtype, shape, (value,))


def copied(value: Value) -> Value:
    """Return the same elements, with a layout that is still free to choose."""
    return Value("copy", value.dtype, value.shape, (value,))


def checked(value: Value, failure: Value) -> Value:
    """Return ``value``, and stop the run if any element of ``failure`` is true."""
    return Value("checked", value.dtype, value.shape, (value,), failure)


def positions(shape: Shape, dim: int) -> Value:
    """Return each element's index along ``dim``, with size 1 in the other dimensions."""
    ones = (1,) * len(shape)
    return affine(Window(replaced(ones, dim, shape[dim]), replaced((0,) * len(shape), dim, 1)))


def affine(window: Window) -> Value:
    """Return the offset of each element of a window, as an integer tensor."""
    value = Value("index", torch.int64, window.shape)
    value.strides, value.offset = window.strides, window.offset
    return value


def read(
    source: Value | Buffer, dtype: torch.dtype, window: Window, shift: Value | None = None
) -> Value:
    """Load a window of ``source``. A gather passes ``shift``, which is added to each offset."""
    value = Value("view", dtype, window.shape, () if shift is None else (shift,))
    value.source, value.strides, value.offset = source, window.strides, window.offset
    if shift is not None:
        value.cost += _GATHER_COST
    elif isinstance(source, Value):
        value.cost = source.cost
    return value


def memory_of(value: Value) -> tuple[Value | Buffer, Window]:
    """Return the source and the window from which ``read`` gives this value."""
    if value.op == "view" and not value.operands:
        assert value.source is not None
        return value.source, Window(value.shape, value.layout(), value.offset)
    if value.op in ("view", "index", "const"):
        value = copied(value)
    return value, Window(value.shape, value.layout())


def reduction(op: str, value: Value, dims: Sequence[int]) -> Value:
    """Reduce in one stage. ``dims`` must be sorted and longer than 1, and stay with size 1."""
    shape = tuple(1 if dim in dims else n for dim, n in enumerate(value.shape))
    result = Value(op, value.dtype, shape, (value,), tuple(dims))
    result.cost = _MAX_COST
    return result


class Concatenation(NamedTuple):
    """A tensor that is stored piece by piece, in order. Elements in no piece are undefined."""

    pieces: Sequence[tuple[Window, Value]]
    is_disjoint: bool = True


def concatenated(type: TensorType, pieces: Concatenation) -> Value:
    return read(Buffer(type, contents=pieces), type.dtype, Window.of(type))


class Im2col(NamedTuple):
    """How a convolution's window moves over an image. Each field is for rows and columns."""

    window: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    result: tuple[int, int]


class Matmul(NamedTuple):
    """``addend + left @ right``, over up to three batch dimensions, which broadcast.

    With ``im2col``, the last four dimensions of ``right`` are channels, images, height and width.
    They stand for a matrix with a row for each channel and element of the window, and a column for
    each image and position of the window.

    With ``im2row``, the dimensions of ``left`` are images, height, width and channels. They stand
    for a matrix with a row for each image and position of the window, and a column for each element
    of the window and channel.
    """

    left: Value
    right: Value
    addend: Value | None
    im2col: Im2col | None
    im2row: Im2col | None


def matmul(
    left: Value,
    right: Value,
    addend: Value | None = None,
    *,
    im2col: Im2col | None = None,
    im2row: Im2col | None = None,
    strides: Shape | None = None,
) -> Value:
    """Multiply float32 or float64 matrices into a new buffer whose rows are contiguous."""
    columns = right.shape[-1] if im2col is None else right.shape[-3] * math.prod(im2col.result)
    batch = right.shape[: -2 if im2col is None else -4]
    *outer, rows = left.shape[:-1] if im2row is None else [left.shape[0] * math.prod(im2row.result)]
    batch = _joined(batch, _padded(tuple(outer), len(batch)))
    type = TensorType(left.dtype, (*batch, rows, columns), strides)
    buffer = Buffer(type, contents=Matmul(left, right, addend, im2col, im2row))
    return read(buffer, type.dtype, Window.of(type))
