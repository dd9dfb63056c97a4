"""Records the ATen ops of a real run as a graph."""

from __future__ import annotations

import array
import contextlib
import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from firstlight import _torch
from firstlight.capture import cuda_ops
from firstlight.diagnostics import Location, Reason
from firstlight.eager import dispatch_keys
from firstlight.eager.dispatch_keys import expand, expansion
from firstlight.eager.shape_only import LAZY_ZEROS, is_on_meta
from firstlight.interpreter.native.faults import describe_error
from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.ir import rng
from firstlight.ir.evaluator import fresh_results, generators_of
from firstlight.ir.graph import Graph, Node
from firstlight.ir.modes import Autocast, Modes, in_modes, with_overrides
from firstlight.ir.op import CHECK, CONSTANT, CONTENTS, INPUT, VIEW, AtenOp, Op, aten_op
from firstlight.ir.types import TensorType
from firstlight.ops.table import record_of
from firstlight.program.outputs import ViewCall
from firstlight.program.subclasses import PLAIN_TYPES, plain_parts, unsupported_kind
from firstlight.program.tape import Dispatched, WrapperOp
from firstlight.trees import leaves, map_leaves

MAX_NODES = 500_000
_REVIEWS = 100  # how often the final size is predicted on the way to MAX_NODES

_aten = torch.ops.aten
_LIFT, _BATCH_NORM = _aten.lift_fresh.default, _aten.native_batch_norm.default
_BATCH_NORM_LEGIT = _aten._native_batch_norm_legit.default
_UNTRACKED_WRITERS = (_BATCH_NORM_LEGIT, cuda_ops.BATCH_NORM)  # They bump no version.
_SAME_STORAGE_SIZE = _aten._has_same_storage_numel.default  # It only decides a tangent's copy.
_PLAIN_ARGUMENTS = {int, float, bool, str, type(None)}
_ARRAY_CODES = {torch.float32: "f", torch.float64: "d"}
_AS_STRIDED = (_aten.as_strided.default, _aten.as_strided_.default)
_LAYOUT_CHANGES = {"squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_", "detach_"}


class _RefusedError(Exception):
    def __init__(self, detail: str, reason: Reason = Reason.UNSUPPORTED_OP) -> None:
        super().__init__(reason, detail)


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if aten_op(func).is_custom:
        return with_overrides(_torch.raw_callable(func), *args, **kwargs)
    return _torch.raw_callable(func)(*args, **kwargs)


class RecorderHooks(NamedTuple):
    """The ways to customize the recorder. ``Recorder.using`` installs them."""

    refuse: Callable[[Reason, str], None]  # is told of an op that cannot be recorded
    run: Callable[[Any, Any, dict[str, Any]], Any] = _run  # runs an op's kernel
    before_op: Callable[[AtenOp, tuple[Any, ...]], None] | None = None  # gets nodes as arguments
    on_check: Callable[[Any], None] = lambda expected: None
    on_subclass: Callable[[Any, Any, Any], None] = lambda func, types, args: None
    final_size: Callable[[int], float] = float  # predicts the node count from the current one


class Recorder(_torch.DispatchMode):
    """Runs each op for real and adds it to ``graph``. It keeps no tensor alive.

    A node's owner is the node that allocated its memory.
    """

    def __init__(
        self, locate: Callable[[], Location], refuse: Callable[[Reason, str], None]
    ) -> None:
        super().__init__()
        self.locate, self.hooks = locate, RecorderHooks(refuse)
        self.graph = Graph()
        self.log: list[Dispatched] = []
        self.wrapper_ops: dict[int, WrapperOp] = {}  # by log index of the first inner op
        self.is_active = True
        self.open_ops = 0
        self.caller: Any = None  # the running torch function, if known
        self.reached: set[Node] = set()  # operands read since this was last cleared
        self.write_counts: Counter[Node] = Counter()  # by owner
        self.change_counts: Counter[Node] = Counter()  # only the writes that bump a version
        self.views: dict[Node, tuple[ViewCall, int | None]] = {}  # with the result's index
        self.offset_dependent: set[Node] = set()  # inputs whose storage offset matters
        self.conditions: dict[Any, Callable[[], bool]] = {}  # see Backward.conditions
        self.saved_wrappers: set[int] = set()  # ids of input wrappers that the backward reads
        self.awaited: set[Node] = set()  # owners that a collective writes
        self.vouched_for: set[str] = set()  # non-ATen ops that may be recorded
        self.generators: list[torch.Generator] = []  # one for each GeneratorInput
        self.generator_uses = 0
        self._is_stopped = self._ignores_meta = False
        self._next_review = MAX_NODES // _REVIEWS
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Node]] = {}
        self._storage_offsets: dict[Node, int] = {}  # by owner, in bytes

    @contextlib.contextmanager
    def using(self, hooks: RecorderHooks) -> Iterator[None]:
        usual, self.hooks = self.hooks, hooks
        try:
            yield
        finally:
            self.hooks = usual

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        was_active, self.is_active = self.is_active, False
        try:
            yield
        finally:
            self.is_active = was_active and not self._is_stopped

    def stop(self) -> None:
        self.is_active, self._is_stopped = False, True

    def refuse(self, reason: Reason, detail: str) -> None:
        self.hooks.refuse(reason, detail)

    def ignore_meta_ops(self) -> None:
        """Forward-mode AD computes the shapes of zero tangents on the meta device."""
        self._ignores_meta = True

    def add(self, op: Op, args: tuple[Any, ...], type: Any) -> Node:
        return self.graph.add(op, args, type, self.locate())

    def add_input(self, tensor: torch.Tensor) -> Node:
        node = Node(INPUT, (), TensorType.of(tensor))
        self.graph.inputs.append(node)
        self._bind_owner(tensor, node)
        return node

    def value_of(self, tensor: torch.Tensor) -> Node | None:
        entry = self._values.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def nodes_of(self, tensor: torch.Tensor) -> list[Node | None]:
        """A wrapper subclass has a node for each inner tensor. An unknown tensor has None."""
        if type(tensor) not in PLAIN_TYPES:
            return [self.value_of(part) for part in plain_parts(tensor)]
        while (node := self.value_of(tensor)) is None and _torch.is_transformed(tensor):
            tensor = _torch.unwrap_once(tensor)  # Ops reach the recorder below torch.func.
        return [node]

    def forget_tensors(self) -> None:
        """``torch.utils.swap_tensors`` refuses a tensor that has even a weak reference."""
        self._values.clear()

    def mark_as_data(self, tensor: torch.Tensor) -> None:
        node = self.value_of(tensor)
        if node in self.views:
            self.views[node] = self.views[node][0]._replace(is_data=True), None

    def stand_in(self, node: Node) -> torch.Tensor:
        """Make an uninitialized tensor that ops will record as this node."""
        type, owner = node.tensor, node.owner
        start = self._storage_offsets[owner] // type.dtype.itemsize + type.offset
        with self.pause():
            memory = torch.empty(start + type.span, dtype=type.dtype, device=type.device)
            tensor = memory.as_strided(type.shape, type.strides, start)
        self._bind(tensor, node)
        return tensor

    def scalar_for(self, node: Node, number: float) -> torch.Tensor:
        """Make a tensor of the number that ops will record as this node."""
        dtype = node.tensor.dtype
        if dtype in _ARRAY_CODES:  # This is faster, as it bypasses the dispatcher.
            memory = torch.frombuffer(array.array(_ARRAY_CODES[dtype], [number]), dtype=dtype)
            tensor = _torch.reinterpret_tensor(memory, (), (), 0)
        else:
            with self.pause():
                tensor = torch.scalar_tensor(number, dtype=torch.float64).to(dtype)
        self._bind_owner(tensor, node)
        return tensor

    def check_contents(self, tensor: torch.Tensor) -> None:
        """Make the graph valid only for the values that the tensor holds now."""
        with self.pause():
            values = tensor.tolist()
        self.check(self.add(CONTENTS, (self._argument(tensor),), type(values)), values)

    def check(self, node: Node, expected: Any) -> None:
        self.add(CHECK, (node, expected), None)
        self.hooks.on_check(expected)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _torch.is_faking():
            return func(*args, **kwargs)
        if not self.is_active:
            return self._run_unrecorded(aten_op(func), args, kwargs)
        if types and any(kind not in PLAIN_TYPES for kind in types):
            self.caller = dispatch_keys.SUBCLASS
            self.hooks.on_subclass(func, types, (*args, *kwargs.values()))
            return NotImplemented  # The subclass dispatches, and its inner ops come back here.
        tracer = sys.gettrace()
        sys.settrace(None)  # The interpreter's watch for callbacks would slow the recorder.
        self.open_ops += 1
        try:
            with _torch.DisableFunctions():
                return self._dispatch(func, args, kwargs)
        finally:
            self.open_ops -= 1
            sys.settrace(tracer)

    def _run_unrecorded(self, op: AtenOp, args: Any, kwargs: dict[str, Any]) -> Any:
        autocast = dispatch_keys.autocast_inside(op, self.caller)
        run = dispatch_keys.run_parts if expansion(op) else dispatch_keys.run_kernel
        return run(op, autocast, _run, op.overload, args, kwargs)

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        op = aten_op(func)
        if expansion(op) is not None:
            return expand(self, op, self.caller, args, kwargs)

        bound = op.bind(args, kwargs)
        if self._ignores_meta and (func is _SAME_STORAGE_SIZE or is_on_meta(bound)):
            return func(*args, **kwargs)
        try:
            if func is _LIFT and self.value_of(args[0]) is None:
                self._add_constant(args[0])
                return args[0]
            node_args = tuple(
                [x if type(x) in _PLAIN_ARGUMENTS else self._argument(x) for x in bound]
            )
        except _RefusedError as refused:
            self.refuse(*refused.args)
            return self._run_unrecorded(op, args, kwargs)

        if op.name == _torch.WAIT:
            self.awaited.add(node_args[0].owner)
            return func(*args, **kwargs)
        autocast = dispatch_keys.autocast_inside(op, self.caller)
        op = _as_it_behaves(op, bound, autocast)
        if op.is_random and not op.is_custom and Node(op, node_args, None).uses_rng:
            rng.note_generator_use(generators_of(node_args))
        if self.hooks.before_op is not None:
            self.hooks.before_op(op, node_args)
        try:
            returned = dispatch_keys.run_kernel(op, autocast, self.hooks.run, func, args, kwargs)
        except Exception as error:
            reraise_if_asynchronous(error)
            # If the program catches this, its path depends on a failure that no graph holds.
            self.refuse(Reason.UNSUPPORTED_OP, f"{op} raised {type(error).__name__}")
            raise
        try:
            nodes, start = self.graph.nodes, len(self.graph.nodes)
            self._record(op, bound, node_args, returned)
            if len(nodes) > start:
                node = nodes[-1] if nodes[-1].op is op else nodes[start]
                results = map_leaves(returned, torch.Tensor, self.value_of)
                self.log.append(Dispatched(func, node_args, results, node))
        except _RefusedError as refused:
            self.refuse(*refused.args)
        except Exception as error:
            reraise_if_asynchronous(error)
            self.refuse(Reason.COMPILER_FAULT, f"recording {op} raised {describe_error(error)}")
        return returned

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            node = self.value_of(arg)
            if node is None:
                # C++ wraps some Python numbers in tensors without dispatching.
                if arg.dim() or arg.requires_grad:
                    raise _RefusedError("a tensor of unknown origin", Reason.UNSUPPORTED_TENSOR)
                node = self._add_constant(arg)
            self.reached.add(node)
            return node
        if type(arg) is list:
            return tuple([self._argument(item) for item in arg])
        return self._generator(arg) if type(arg) is torch.Generator else arg

    def _generator(self, generator: torch.Generator) -> rng.GeneratorInput:
        """The dispatcher wraps a generator anew for each op, so compare what it wraps."""
        address = _torch.address_of(generator)
        for index, known in enumerate(self.generators):
            if _torch.address_of(known) == address:
                self.generator_uses += 1
                return rng.GeneratorInput(index)
        raise _RefusedError("a generator of unknown origin")

    def _record(self, op: AtenOp, bound: list[Any], args: tuple[Any, ...], returned: Any) -> None:
        if (op.is_custom or not record_of(op).is_recordable) and op.name not in self.vouched_for:
            raise _RefusedError(f"{op} may do more than compute tensors")
        if (size := len(self.graph.nodes)) >= self._next_review:
            self._next_review = size + MAX_NODES // _REVIEWS
            if self.hooks.final_size(size) > MAX_NODES:
                detail = f"the call would run over {MAX_NODES:,} ops"
                raise _RefusedError(detail, Reason.TOO_MANY_OPS)
        if op.changes_layout:
            self._record_layout_change(op, bound[0], args)
            return

        if op.writes and not any(op.fresh_results):
            self.add(op, self._note_writes(op, bound, args), ())
            return
        results = fresh_results(op, returned)
        tensors = leaves(results, torch.Tensor)
        for tensor in tensors if op.overload is not LAZY_ZEROS else ():
            if (fault := unsupported_kind(tensor)) is not None:
                raise _RefusedError(f"{op} gives {fault}", Reason.UNSUPPORTED_TENSOR)
            if op.is_custom and tensor.requires_grad:
                raise _RefusedError(f"the kernel of {op} gives its result history", Reason.AUTOGRAD)
        operands = leaves(bound, torch.Tensor)
        may_view = op.overload.is_view if op.is_custom else not op.writes
        if tensors and may_view and operands and _torch.is_alias_of(tensors[0], operands[0]):
            self._record_views(op, args, results, is_list=not isinstance(returned, torch.Tensor))
            return
        if any(_torch.is_alias_of(result, operand) for result in tensors for operand in operands):
            raise _RefusedError(f"{op} returns the memory of an argument")
        if op.writes:
            args = self._note_writes(op, bound, args)
        nodes = self.graph.add_with_results(op, args, list(map(_type_of, results)), self.locate())
        for result, node in zip(results, nodes, strict=True):
            if isinstance(result, torch.Tensor):
                self._bind_owner(result, node)
            elif result is not None:
                self.check(node, result)

    def _record_views(
        self, op: AtenOp, args: tuple[Any, ...], views: Sequence[torch.Tensor], is_list: bool
    ) -> None:
        owner = args[0].owner
        call = ViewCall(op, args, torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        for index, view in enumerate(views):
            size = view.dtype.itemsize
            offset, misfit = divmod(
                int(view.storage_offset()) * size - self._storage_offsets[owner], size
            )
            type = TensorType.of(view, offset)
            if op.overload in _AS_STRIDED:
                misfit = misfit or not (owner.tensor.is_dense and type.lies_within(owner.tensor))
                if owner.op is INPUT and args[3] is not None:
                    self.offset_dependent.add(owner)
            if misfit:
                raise _RefusedError(f"{op} reaches outside its tensor")
            node = self.add(VIEW, (owner,), type)
            self.views[node] = (call, index if is_list else None)
            self._bind(view, node)

    def _record_layout_change(self, op: AtenOp, tensor: torch.Tensor, args: Any) -> None:
        target = args[0]
        if target.op is not INPUT and op.base_name in _LAYOUT_CHANGES:
            self._record_views(op, args, [tensor], is_list=False)
        elif op.base_name in ("resize_", "resize_as_"):
            self._resized(op, tensor, target)
        else:
            raise _RefusedError(f"{op} changes a tensor's layout in place")

    def _resized(self, op: AtenOp, tensor: torch.Tensor, target: Node) -> Node:
        """Return the node of a tensor that ``op`` may have resized, such as an empty ``out=``."""
        if tensor.shape == target.tensor.shape and tensor.stride() == target.tensor.strides:
            return target
        type = TensorType.of(tensor, target.tensor.offset)
        if target.op in (INPUT, VIEW) or target.tensor.numel:
            raise _RefusedError(f"{op} resizes a tensor in place")
        args = (type.shape, type.strides, type.dtype, None, type.device, None)
        node = self.add(aten_op(_aten.empty_strided.default), args, type)
        self._bind_owner(tensor, node)
        return node

    def _note_writes(self, op: AtenOp, bound: list[Any], args: tuple[Any, ...]) -> tuple[Any, ...]:
        if _resizes_by_data(op):
            raise _RefusedError(f"{op} sizes its argument by the data")
        updated = list(args)
        for position in op.writes:
            if isinstance(bound[position], torch.Tensor):
                updated[position] = self._resized(op, bound[position], args[position])
        targets = leaves([updated[position] for position in op.writes], Node)
        for target in targets:
            owner = target.owner.tensor
            if owner.may_overlap or target.tensor.may_overlap or target.tensor.dtype != owner.dtype:
                raise _RefusedError(f"{op} writes to overlapping elements", Reason.ALIASED_WRITE)
            self.write_counts[target.owner] += 1
            self.change_counts[target.owner] += op.overload not in _UNTRACKED_WRITERS
        if len(targets) == 1:
            target = targets[0]
            others = (x for x in leaves(updated, Node) if x.owner is target.owner)
            # The result would depend on the order in which eager's kernel visits the elements.
            if any(x.type is not target.type and _share_elements(x, target) for x in others):
                raise _RefusedError(f"{op} reads elements that it writes", Reason.ALIASED_WRITE)
        elif len(targets) > 1:
            uses = Counter(node.owner for node in leaves(updated, Node))
            if any(uses[target.owner] > 1 for target in targets):
                raise _RefusedError(f"the arguments of {op} share memory", Reason.ALIASED_WRITE)
        return tuple(updated)

    def _add_constant(self, tensor: torch.Tensor) -> Node:
        if (fault := unsupported_kind(tensor)) is not None:
            raise _RefusedError(fault, Reason.UNSUPPORTED_TENSOR)
        with torch.inference_mode(False), torch.no_grad():
            private = tensor.clone()  # The program may change the original later.
        node = self.add(CONSTANT, (private,), TensorType.of(private))
        self._bind_owner(tensor, node)
        return node

    def _bind_owner(self, tensor: torch.Tensor, node: Node) -> None:
        self._storage_offsets[node] = int(tensor.storage_offset()) * tensor.dtype.itemsize
        self._bind(tensor, node)

    def _bind(self, tensor: torch.Tensor, node: Node) -> None:
        self._values[id(tensor)] = (weakref.ref(tensor), node)


def _share_elements(first: Node, second: Node) -> bool:
    one, other = first.tensor, second.tensor
    if one.dtype is not other.dtype:
        return True
    if one.offset >= other.offset + other.span or other.offset >= one.offset + one.span:
        return False
    marks = torch.zeros(first.owner.tensor.span, dtype=torch.bool, device="cpu")
    marks.as_strided(other.shape, other.strides, other.offset).fill_(True)
    return bool(marks.as_strided(one.shape, one.strides, one.offset).any())


def _type_of(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return TensorType.of(result)
    return None if result is None else type(result)


def sizes_by_data(op: Any, args: Sequence[Any]) -> bool:
    """Whether a result's size depends on the operands' values."""
    if torch.Tag.dynamic_output_shape not in getattr(op, "tags", ()):
        return False
    masks = (x.tensor.dtype in (torch.bool, torch.uint8) for x in leaves(args[1:], Node))
    return op.overload is not _aten.index.Tensor or any(masks)


@functools.cache
def _resizes_by_data(op: AtenOp) -> bool:
    """Look at all overloads, since an ``out=`` overload may lack the tag."""
    packet = op.overload.overloadpacket
    forms = [getattr(packet, name) for name in packet.overloads()]
    return any(torch.Tag.dynamic_output_shape in form.tags for form in forms)


def _as_it_behaves(op: AtenOp, bound: list[Any], autocast: Autocast) -> AtenOp:
    if op.is_custom:
        modes = Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)
        return in_modes(op.overload, modes)
    if op.base_name == "mkldnn_rnn_layer" and torch.is_grad_enabled():
        return in_modes(op.overload, Modes(grad_mode=True))  # Only grad mode fills its workspace.
    # In training, batch norm updates its statistics. Only the `legit` schema declares that.
    if op.overload is _BATCH_NORM and bound[5] and bound[3] is not None:
        return aten_op(_BATCH_NORM_LEGIT)
    if op.overload is cuda_ops.BATCH_NORM:
        return cuda_ops.batch_norm_as_it_behaves(op, bound)
    if autocast:
        return in_modes(op.overload, Modes(autocast=autocast))
    return op
