"""The steps of a program: what lowering hands to fusion, and fusion to a backend."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch

from firstlight.diagnostics import Location
from firstlight.ir.expressions import Buffer, Im2col, Value, Window
from firstlight.ir.graph import Node
from firstlight.ir.loops import Kernel
from firstlight.ir.op import Op
from firstlight.ir.types import Shape, Size, TensorType
from firstlight.trees import leaves, map_leaves

KernelT = TypeVar("KernelT")


@dataclass(frozen=True)
class Ref:
    """A tensor in a buffer."""

    buffer: Buffer
    type: TensorType

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.buffer, self.type.offset * self.type.dtype.itemsize)


class Pointer(NamedTuple):
    buffer: Buffer
    offset: Size  # in bytes


@dataclass(frozen=True)
class Deferred:
    """A number that is chosen as the graph runs: ``function(*args)[index]``."""

    function: Callable[..., Sequence[int]]
    args: tuple[Any, ...]  # sizes, and routines, which are passed as their addresses
    index: int


class Variable:
    """A Python value that is known only at run time."""

    __slots__ = ()


# When steps are copied, this maps each Buffer and Variable to its replacement.
Places: TypeAlias = Mapping[Any, Any]


def _moved(args: Any, places: Places) -> Any:
    def move(x: Any) -> Any:
        return Ref(places[x.buffer], x.type) if type(x) is Ref else places[x]

    return map_leaves(args, (Ref, Buffer, Variable), move)


@dataclass
class Store:
    """Puts a value in a window on a buffer. Fusion turns these into loop nests."""

    buffer: Buffer
    window: Window
    value: Value
    is_piece: bool = False  # one of several stores that fill a new buffer and do not overlap
    mask: Value | None = None  # the elements to store, if not all


@dataclass
class Call:
    """Calls ``function(*args, **keywords)`` in Python, with a tensor for each Ref.

    With ``results`` as a tuple, the function gives a list of as many. A result that goes to a
    Buffer is checked against its type; one that goes to None is dropped.
    """

    node: Node
    function: Callable[..., Any]
    args: Sequence[Any]
    results: Buffer | Variable | tuple[Buffer | Variable | None, ...] | None = None
    keywords: dict[str, Any] = field(default_factory=dict)
    writes: Sequence[Buffer] = ()

    @property
    def buffers(self) -> list[Buffer]:
        return [ref.buffer for ref in leaves((*self.args, *self.keywords.values()), Ref)]

    def moved(self, places: Places) -> Call:
        fields = (self.args, self.results, self.keywords, self.writes)
        return Call(self.node, self.function, *_moved(fields, places))


@dataclass
class LoopNest:
    """A fused kernel and its operands. A backend turns it into a Launch."""

    kernel: Kernel
    args: Sequence[Pointer]
    writes: Sequence[Buffer] = ()

    @property
    def buffers(self) -> list[Buffer]:
        return [arg.buffer for arg in self.args]

    def moved(self, places: Places) -> LoopNest:
        pointers = [Pointer(places[buffer], offset) for buffer, offset in self.args]
        return LoopNest(self.kernel, pointers, [places[buffer] for buffer in self.writes])


@dataclass
class Launch(Generic[KernelT]):
    """Runs native code over ``items`` units of work."""

    code: KernelT
    args: Sequence[Any]
    writes: Sequence[Buffer] = ()
    items: Size | Deferred = 1
    threads: Size | Deferred = 1  # how many the work is worth; 0 skips the launch
    has_own_threads: bool = False

    @property
    def buffers(self) -> list[Buffer]:
        return [arg.buffer for arg in self.args if isinstance(arg, Pointer)]


@dataclass
class Require:
    """Stops the run if the byte in ``flag`` is set."""

    flag: Buffer
    location: Location
    op_to_decline: Op | None = None  # if given, the run can be retried with this op left to ATen
    writes: Sequence[Buffer] = ()

    @property
    def buffers(self) -> list[Buffer]:
        return [self.flag]

    def moved(self, places: Places) -> Require:
        return Require(places[self.flag], self.location, self.op_to_decline)


@dataclass
class Gemm:
    """A GEMM. Each matrix has three batch dimensions, and contiguous rows or columns."""

    left: Ref
    right: Ref
    addend: Ref | None
    result: Ref
    im2col: Im2col | None
    im2row: Im2col | None
    is_packed: bool = False  # whether ``right`` is the result of a Pack

    @property
    def batch(self) -> Shape:
        return self.result.type.shape[:-2]

    @property
    def sizes(self) -> Shape:
        """Return M, N and K: the rows, the columns and the depth."""
        depth = self.right.type.shape[-2] if self.im2row else self.left.type.shape[-1]
        return *self.result.type.shape[-2:], depth

    @property
    def matrices(self) -> tuple[Ref | None, ...]:
        return self.left, self.right, self.addend, self.result

    @property
    def signature(self) -> Hashable:
        """Return all that describes this GEMM apart from its buffers."""
        types = [ref and ref.type for ref in self.matrices]
        return *types, self.im2col, self.im2row, self.is_packed

    @property
    def writes(self) -> Sequence[Buffer]:
        return [self.result.buffer]

    @property
    def buffers(self) -> list[Buffer]:
        return [ref.buffer for ref in self.matrices if ref]

    def moved(self, places: Places) -> Gemm:
        left, right, addend, result = _moved(self.matrices, places)
        return Gemm(left, right, addend, result, self.im2col, self.im2row, self.is_packed)


@dataclass
class Pack:
    """Packs a matrix into the panels that the micro-kernel reads.

    The strides of ``result`` are the step between a panel's rows, and a panel's size per column.
    """

    source: Ref
    result: Ref

    @property
    def writes(self) -> Sequence[Buffer]:
        return [self.result.buffer]

    @property
    def buffers(self) -> list[Buffer]:
        return [self.source.buffer, self.result.buffer]


Fused: TypeAlias = Call | LoopNest | Gemm | Require
Step: TypeAlias = Fused | Launch[Any] | Pack


@dataclass
class Plan:
    """A lowered graph. ``sequence`` has each value after its operands, and before its readers."""

    inputs: list[Buffer] = field(default_factory=list)
    sizes: Variable | None = None  # the last input of a symbolic graph
    journal: Variable | None = None  # how to undo the writes that were done early
    constants: dict[Buffer, torch.Tensor] = field(default_factory=dict)
    sequence: list[Value | Store | Fused] = field(default_factory=list)
    homes: dict[Value, Buffer] = field(default_factory=dict)  # where stored values go
    outputs: list[Ref] = field(default_factory=list)
