"""Symbolic tensors, and the dispatch mode that matches their ops with the recorded ones."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.recorder import sizes_by_data
from firstlight.capture.symbolic import oblivious
from firstlight.capture.symbolic.annotations import Annotations, MismatchError, laid_out_like
from firstlight.capture.symbolic.overlap import assume_safe_write
from firstlight.capture.symbolic.symints import from_torch, to_torch
from firstlight.eager import dispatch_keys
from firstlight.ir.graph import Node
from firstlight.ir.op import CONSTANT, VIEW, AtenOp, aten_op
from firstlight.ir.sizes import Sym, captured, may_be_small
from firstlight.ir.types import CPU, Size, TensorType, is_symbolic, map_sizes
from firstlight.ops.shapes import NoRuleError
from firstlight.ops.table import record_of, result_shapes
from firstlight.program.subclasses import is_wrapper_type
from firstlight.program.tape import Dispatched
from firstlight.trees import leaves, map_leaves

_aten = torch.ops.aten
_DETACH = _aten.detach.default
# C++ code that does not support SymInts reads sizes through these ops.
_CONCRETE_READS = {_aten.size.default: "shape", _aten.stride.default: "strides"}
_CONCRETE_READS |= {_aten.numel.default: "numel", _aten.storage_offset.default: "offset"}


class _Blank(torch.Tensor):
    """Only a wrapper subclass can be made with symbolic sizes."""

    __torch_function__ = _torch.disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise MismatchError(f"{func} has reached a tensor with no memory")


def type_of(value: Any) -> TensorType | None:
    """Return None for anything but a symbolic tensor."""
    return vars(value).get("symbolic") if type(value) is torch.Tensor else None


class Matcher(_torch.DispatchMode):
    """Expects the ops of ``log`` in their order. Autograd's own detaches may differ."""

    def __init__(
        self,
        annotations: Annotations,
        log: list[Dispatched],
        unbacked: bool,
        least_size: Callable[[int], int],
    ) -> None:
        """``least_size`` gives the least value of the symbol for a data-dependent size."""
        super().__init__()
        self.allows_unbacked = unbacked  # whether data-dependent sizes become symbols
        self._least_size = least_size
        self.unmatched_views: set[Node] = set()
        self._annotations, self._assumptions, self._log = annotations, annotations.assumptions, log
        self._next = self._end = 0
        self._caller: Any = None

    @contextlib.contextmanager
    def expecting(self, span: range = range(0), caller: Any = None) -> Iterator[None]:
        self._next, self._end, self._caller = span.start, span.stop, caller
        _torch.push_dispatch_mode(self)
        try:
            yield
        finally:
            _torch.pop_dispatch_mode(None)
        self._skip_views()
        if self._next < self._end:
            raise MismatchError(f"the retrace has not run {self._log[self._next].func}")

    def tensor(self, type: TensorType) -> torch.Tensor:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # An inference tensor cannot view an input.
                return self.tensor(type)
        # It is a plain tensor, as autograd treats the views of a subclass differently.
        tensor = _torch.empty_strided_cpu((0,), (1,), type.dtype)
        self._lay_out(tensor, type)
        return tensor

    def _lay_out(self, tensor: torch.Tensor, type: TensorType) -> None:
        layout = type.shape, type.strides, type.offset
        if type.is_symbolic:
            layout = map_sizes(layout, functools.partial(to_torch, self._assumptions))
        blank = _torch.make_wrapper(_Blank, *layout, type.dtype, type.device)
        with _torch.DisableDispatch():
            tensor.data = blank
        vars(tensor)["symbolic"] = type

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(map(is_wrapper_type, types)):
            self._caller = dispatch_keys.SUBCLASS
            return NotImplemented  # The subclass dispatches, and its inner ops come back here.
        if func in _CONCRETE_READS:
            sizes = getattr(type_of(args[0]), _CONCRETE_READS[func])
            return map_sizes(sizes, self._assumptions.specialize)
        if dispatch_keys.expansion(op := aten_op(func)) is not None:
            return dispatch_keys.expand(self, op, self._caller, args, kwargs)
        if func is _aten.lift_fresh.default and type_of(args[0]) is None:
            return self.tensor(TensorType.of(args[0]))
        bound = op.bind(args, kwargs)
        if record_of(op).is_view:
            return self._view(op, bound)
        self._skip_views()
        if self._next == self._end or self._log[self._next].func is not func:
            raise MismatchError(f"the real call has not run {func} here")
        self._next += 1
        return self._compute(op, bound, self._log[self._next - 1])

    def _skip_views(self, only_detaches: bool = False) -> None:
        annotations = self._annotations
        while self._next < self._end and (entry := self._log[self._next]).node.op is VIEW:
            if entry.func is _DETACH:
                annotations.assign(entry.node, annotations.type_of(entry.args[0]))
                annotations.arguments[entry.node] = entry.args
            elif only_detaches:
                return
            else:
                self.unmatched_views.update(leaves(entry.results, Node))
            self._next += 1

    def _symbolic(self, arg: Any) -> Any:
        if symbolic := type_of(arg):
            return self._annotations.resolved(symbolic)
        if type(arg) is list or type(arg) is tuple:
            return tuple([self._symbolic(item) for item in arg])
        return TensorType.of(arg) if isinstance(arg, torch.Tensor) else from_torch(arg)

    def _paired(self, real: Any, arg: Any) -> Any:
        """Return the symbolic form of a recorded argument, and annotate its nodes."""
        if type(real) is Node:
            if symbolic := type_of(arg):
                self._annotations.assign(real, symbolic)
            elif real.op is not CONSTANT or not _is_same_constant(real.args[0], arg):
                raise MismatchError("an operand is not symbolic")
            return real
        if type(real) is tuple and len(real) == len(arg):
            return tuple(map(self._paired, real, arg))
        if isinstance(arg, torch.Generator):
            return real  # Each dispatch wraps a generator anew.
        arg = from_torch(arg)
        if type(real) is not type(captured(arg)) or (real != captured(arg) and real == real):
            raise MismatchError(f"the argument {arg} was {real}")
        return arg

    def _view(self, op: AtenOp, bound: list[Any]) -> Any:
        annotations = self._annotations
        types = result_shapes(self._assumptions, op, self._symbolic(bound))
        if op.overload is not _DETACH:
            self._skip_views(only_detaches=True)
            entry = self._log[self._next] if self._next < self._end else None
            if entry is not None and entry.func is op.overload:
                self._next += 1
                args, nodes = self._paired(entry.args, bound), leaves(entry.results, Node)
                pairs = zip(types, nodes, strict=True)
                types = [_with_unused_strides(type, node.tensor) for type, node in pairs]
                for node, type in zip(nodes, types, strict=True):
                    annotations.assign(node, type)
                    annotations.arguments[node] = args
                if op.base_name.startswith("as_strided"):
                    self._assumptions.exclude_small(
                        oblivious.small_sizes([*types, *self._symbolic(bound[:1])])
                    )
                    span = annotations.type_of(nodes[0].owner).span
                    self._assumptions.at_least(span, types[0].offset + types[0].span)
        if op.changes_layout:
            self._lay_out(bound[0], types[0])
            return bound[0]
        tensors = list(map(self.tensor, types))
        return tensors if _returns_list(op) else tensors[0]

    def _compute(self, op: AtenOp, bound: list[Any], entry: Dispatched) -> Any:
        annotations, node = self._annotations, entry.node
        if op.writes and node.args != entry.args:
            raise MismatchError(f"{op} has resized an argument")
        args = annotations.arguments[node] = self._paired(entry.args, bound)
        operands = dict(zip(leaves(args, Node), leaves(bound, torch.Tensor), strict=True))
        fresh = [x for x in leaves(entry.results, Node) if x not in operands]
        symbolic = self._symbolic(bound)
        if self._assumptions.has_oblivious and not oblivious.is_oblivious(op, symbolic):
            sizes = oblivious.small_sizes(leaves(symbolic, TensorType)) + leaves(symbolic, Sym)
            self._assumptions.exclude_small(sizes)
            symbolic = self._symbolic(bound)
        types = self._result_types(op, symbolic, entry, fresh)
        for result, type in zip(fresh, types, strict=True):
            annotations.assign(result, type)
            operands[result] = self.tensor(type)
        if op.base_name in oblivious.COPIES and (
            args[0].owner in annotations.had_gaps or not oblivious.is_contiguous(symbolic[0])
        ):
            annotations.had_gaps.update(fresh)
        if op.writes:
            assume_safe_write(annotations, node)
        self._bound_scalars(op, args, [x.tensor.dtype for x in operands])
        return map_leaves(entry.results, Node, operands.__getitem__)

    def _result_types(
        self, op: AtenOp, args: tuple[Any, ...], entry: Dispatched, fresh: list[Node]
    ) -> list[TensorType]:
        assumptions = self._assumptions
        is_unbacked = self.allows_unbacked and sizes_by_data(op, entry.args)
        if not is_unbacked and not is_symbolic(args):
            return [node.tensor for node in fresh]
        outs = [args[i] for i in op.writes if i > 0 and not fresh and 0 not in op.writes]
        try:
            operands = [None if outs and i in op.writes else arg for i, arg in enumerate(args)]
            found = result_shapes(assumptions, op, operands)
        except NoRuleError:
            if record_of(op).lowering or outs:  # A kernel or an `out=` would not check the sizes.
                raise
            found = [(None,) * len(node.tensor.shape) for node in fresh]
        else:
            for out, shape in zip(leaves(outs, TensorType), found, strict=False):
                is_equal = all(map(assumptions.equal, out.shape, shape))
                if not is_equal or len(out.shape) != len(shape):
                    raise MismatchError(f"{out.shape} is not {shape}")
            results = [x for x in _flat(entry.results) if x is None or x in fresh]
            found = [x for x, node in zip(found, results, strict=False) if node is not None]
        strides = [stride for type in leaves(args, TensorType) for stride in type.strides]
        types = []
        for node, shape in zip(fresh, found, strict=True):
            real = node.tensor
            if type(shape) is TensorType:
                types.append(TensorType(real.dtype, shape.shape, shape.strides, 0, real.device))
                continue
            # A vector has one layout, so any op may give one of data-dependent length.
            may_shrink = is_unbacked and (len(shape) == 1 or oblivious.is_oblivious(op, args))
            extents = tuple(
                self._unbacked(node, dim, may_shrink) if size is None else assumptions.extent(size)
                for dim, size in enumerate(shape)
            )
            if op.overload is _aten.nonzero.default and may_be_small(extents[0]):
                types.append(TensorType(real.dtype, extents, (1, extents[0]), 0, real.device))
            else:
                types.append(laid_out_like(real, extents, strides))
        return types

    def _unbacked(self, node: Node, dim: int, may_shrink: bool) -> Size:
        may_shrink &= node.tensor.device == CPU
        least = self._least_size(node.tensor.shape[dim]) if may_shrink else 2
        return self._annotations.unbacked_symbol(node, dim, least)

    def _bound_scalars(self, op: AtenOp, args: tuple[Any, ...], dtypes: list[torch.dtype]) -> None:
        """Ops may reject a number that is 0, or that their type cannot hold."""
        for size in (args[i] for i in _scalar_positions(op) if type(args[i]) is Sym):
            self._assumptions.at_least(abs(size) if captured(size) == 0 else size, 1)
            self._assumptions.at_least(size, 0)
            for dtype in dtypes:
                if dtype.itemsize < 8 and dtype is not torch.bool and not dtype.is_complex:
                    limit = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
                    if limit < 1 << 32:
                        self._assumptions.at_least(
                            int(limit), size if captured(size) > 0 else -size
                        )


def _is_same_constant(real: torch.Tensor, other: Any) -> bool:
    # A tensor with no memory is a symbolic one that has lost its type, and must not be read.
    is_real = isinstance(other, torch.Tensor) and other.untyped_storage().data_ptr() != 0
    return is_real and repr(real.tolist()) == repr(other.tolist())


def _with_unused_strides(type: TensorType, real: TensorType) -> TensorType:
    """A shape rule may differ from torch in strides that no element uses."""
    strides = [
        stride if (size == 1 or type.numel == 0) and captured(ruled) != stride else ruled
        for size, stride, ruled in zip(type.shape, real.strides, type.strides, strict=True)
    ]
    return TensorType(type.dtype, type.shape, strides, type.offset, type.device)


def _flat(results: Any) -> list[Any]:
    items = results if type(results) in (tuple, list) else [results]
    return [x for item in items for x in (item if type(item) is list else [item])]


@functools.cache
def _returns_list(op: AtenOp) -> bool:
    return _torch.schema_of(op.overload).returns[0].type.kind() == "ListType"


@functools.cache
def _scalar_positions(op: AtenOp) -> list[int]:
    arguments = _torch.schema_of(op.overload).arguments
    return [i for i, x in enumerate(arguments) if "int" not in str(x.type)]
