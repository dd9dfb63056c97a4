"""Records the ATen ops of a real run as a graph."""

from __future__ import annotations

import array
import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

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
from firstlight.ir.graph import Graph, Node, leaves
from firstlight.ir.modes import Autocast, Modes, in_modes, with_overrides
from firstlight.ir.op import CHECK, CONSTANT, CONTENTS, INPUT, VIEW, AtenOp, aten_op
from firstlight.ir.types import TensorType
from firstlight.program.outputs import ViewCall
from firstlight.program.subclasses import PLAIN_TYPES, unsupported_kind
from firstlight.program.tape import Dispatched, WrapperOp

MAX_NODES = 500_000
_REVIEWS = 100  # of the graph's size, on its way to the limit

_aten = torch.ops.aten
_LIFT, _BATCH_NORM = _aten.lift_fresh.default, _aten.native_batch_norm.default
_BATCH_NORM_TWIN = _aten._native_batch_norm_legit.default
_UNTRACKED_WRITERS = (_BATCH_NORM_TWIN, cuda_ops.BATCH_NORM)  # these raise no version counter
_SAME_STORAGE_SIZE = _aten._has_same_storage_numel.default  # decides only if a tangent is copied
_PLAIN_ARGUMENTS = {int, float, bool, str, type(None)}
_ARRAY_CODES = {torch.float32: "f", torch.float64: "d"}
_AS_STRIDED = (_aten.as_strided.default, _aten.as_strided_.default)
_LAYOUT_CHANGES = {"squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_", "detach_"}
# These read or change more than their schemas say.
_DISHONEST = {"batch_norm_update_stats", "_print", *cuda_ops.UNDECLARED_WRITERS}
_DISHONEST |= {"set_", "is_set_to", "is_pinned", "_pin_memory", "record_stream", "_lazy_clone"}
_DISHONEST |= {"as_strided_copy", "as_strided_scatter", "_resize_output_", "from_file"}


class _RefusedError(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        self.reason, self.detail = reason, detail


class Recorder(_torch.DispatchMode):
    """Runs each op for real and adds it to ``graph``. It keeps no tensor alive.

    What it cannot record goes to ``refuse``, and from then on it only runs ops.
    """

    def __init__(
        self, locate: Callable[[], Location], refuse: Callable[[Reason, str], None]
    ) -> None:
        super().__init__()
        self.graph = Graph()
        self.log: list[Dispatched] = []
        self.wrapper_ops: dict[int, WrapperOp] = {}  # by the start of their inner ops in the log
        self.is_active = True
        self.open_ops = 0
        self.caller: Any = None  # the torch function that is running, if it is known
        self.reached: set[Node] = set()  # what ops have read since the caller last cleared this
        self.write_counts: Counter[Node] = Counter()  # by owner
        self.change_counts: Counter[Node] = Counter()  # the writes that autograd knows of
        self.view_calls: dict[Node, tuple[ViewCall, int | None]] = {}  # with the result's index
        self.offset_dependent: set[Node] = set()  # inputs whose storage offset was relied on
        self.conditions: dict[Any, Callable[[], bool]] = {}  # on which the backward's ops depend
        self.saved_wrappers: set[int] = set()  # the ids of the old wrappers that the backward reads
        self.awaited: set[Node] = set()  # owners that a collective may still have been filling
        self.run: Callable[[Any, Any, dict[str, Any]], Any] = _run
        self.before_op: Callable[[AtenOp, tuple[Any, ...]], None] | None = None
        self.on_check: Callable[[Any], None] = lambda outcome: None
        self.on_subclass: Callable[[Any, Any, Any], None] = lambda func, types, args: None
        self.final_size: Callable[[int], float] = lambda size: size  # a guess, from the size now
        self.ignores_meta = False  # forward-mode AD works out the shapes of zeros on that device
        self.vouched_for: set[str] = set()  # other libraries' ops that may be recorded
        self._locate = locate
        self._next_review = MAX_NODES // _REVIEWS
        self.refuse = refuse
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Node]] = {}
        self._storage_offsets: dict[Node, int] = {}  # by owner, in bytes

    def add_input(self, tensor: torch.Tensor) -> Node:
        node = Node(INPUT, (), TensorType.of(tensor))
        self.graph.inputs.append(node)
        self._bind_owner(tensor, node)
        return node

    def value_of(self, tensor: torch.Tensor) -> Node | None:
        entry = self._values.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def forget_tensors(self) -> None:
        """``torch.utils.swap_tensors`` refuses a tensor that has even a weak reference."""
        self._values.clear()

    def mark_as_data(self, tensor: torch.Tensor) -> None:
        node = self.value_of(tensor)
        if node is not None and node in self.view_calls:
            self.view_calls[node] = self.view_calls[node][0]._replace(is_data=True), None

    def stand_in(self, node: Node) -> torch.Tensor:
        """A tensor that ops take for the node's value. Its memory is never touched."""
        type, owner = node.tensor, node.owner
        start = self._storage_offsets[owner] // type.dtype.itemsize + type.offset
        was_active, self.is_active = self.is_active, False
        memory = torch.empty(start + type.span, dtype=type.dtype, device=type.device)
        tensor = memory.as_strided(type.shape, type.strides, start)
        self.is_active = was_active
        self._bind(tensor, node)
        return tensor

    def scalar_for(self, node: Node, number: float) -> torch.Tensor:
        """A tensor that holds the number, and that ops take for the node's value."""
        dtype = node.tensor.dtype
        if dtype in _ARRAY_CODES:  # made without the dispatcher, which would come back to us
            memory = torch.frombuffer(array.array(_ARRAY_CODES[dtype], [number]), dtype=dtype)
            tensor = _torch.reinterpret_tensor(memory, (), (), 0)
        else:
            was_active, self.is_active = self.is_active, False
            tensor = torch.scalar_tensor(number, dtype=torch.float64).to(dtype)
            self.is_active = was_active
        self._bind_owner(tensor, node)
        return tensor

    def check_contents(self, tensor: torch.Tensor) -> None:
        """Make the graph valid only for the values that the tensor holds now."""
        location = self._locate()
        was_active, self.is_active = self.is_active, False
        values = tensor.tolist()
        self.is_active = was_active
        contents = self.graph.add(CONTENTS, (self._argument(tensor),), type(values), location)
        self.check(contents, values)

    def check(self, node: Node, expected: Any) -> None:
        self.graph.add(CHECK, (node, expected), None, self._locate())
        self.on_check(expected)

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
            self.on_subclass(func, types, (*args, *kwargs.values()))
            return NotImplemented  # a subclass unpacks itself, and its inner ops come back here
        tripwire = sys.gettrace()
        sys.settrace(None)  # it watches the user's C call, and would only slow us down
        self.open_ops += 1
        try:
            with _torch.DisableFunctions():
                return self._dispatch(func, args, kwargs)
        finally:
            self.open_ops -= 1
            sys.settrace(tripwire)

    def _run_unrecorded(self, op: AtenOp, args: Any, kwargs: dict[str, Any]) -> Any:
        autocast = dispatch_keys.autocast_inside(op, self.caller)
        run = dispatch_keys.run_parts if expansion(op) else dispatch_keys.run_kernel
        return run(op, autocast, _run, op.overload, args, kwargs)

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        op = aten_op(func)
        if expansion(op) is not None:
            return expand(self, op, self.caller, args, kwargs)

        bound = op.bind(args, kwargs)
        if self.ignores_meta and (func is _SAME_STORAGE_SIZE or is_on_meta(bound)):
            return func(*args, **kwargs)
        try:
            if func is _LIFT and self.value_of(args[0]) is None:
                self._add_constant(args[0])
                return args[0]
            node_args = tuple(
                [x if type(x) in _PLAIN_ARGUMENTS else self._argument(x) for x in bound]
            )
        except _RefusedError as refused:
            self.refuse(refused.reason, refused.detail)
            return self._run_unrecorded(op, args, kwargs)

        if op.name == _torch.WAIT:
            self.awaited.add(node_args[0].owner)
            return func(*args, **kwargs)
        autocast = dispatch_keys.autocast_inside(op, self.caller)
        op = _as_it_behaves(op, bound, autocast)
        if op.is_random and not op.is_custom and Node(op, node_args, None).uses_rng:
            rng.note_generator_use(generators_of(node_args))
        if self.before_op is not None:
            self.before_op(op, node_args)
        try:
            returned = dispatch_keys.run_kernel(op, autocast, self.run, func, args, kwargs)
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
                self.log.append(Dispatched(func, node_args, self._nodes_in(returned), node))
        except _RefusedError as refused:
            self.refuse(refused.reason, refused.detail)
        except Exception as error:
            reraise_if_asynchronous(error)
            self.refuse(Reason.COMPILER_FAULT, f"recording {op} raised {describe_error(error)}")
        return returned

    def _nodes_in(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._values[id(value)][1] if id(value) in self._values else None
        if isinstance(value, (tuple, list)):
            return (list if type(value) is list else tuple)(map(self._nodes_in, value))
        return value

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            node = self.value_of(arg)
            if node is None:
                # C++ wraps some Python numbers in tensors without dispatching.
                if arg.dim() or arg.requires_grad:
                    raise _RefusedError(Reason.UNSUPPORTED_TENSOR, "a tensor of unknown origin")
                node = self._add_constant(arg)
            self.reached.add(node)
            return node
        if type(arg) is list:
            return tuple([self._argument(item) for item in arg])
        return arg

    def _review_size(self) -> None:
        size = len(self.graph.nodes)
        self._next_review = size + MAX_NODES // _REVIEWS
        if self.final_size(size) > MAX_NODES:
            raise _RefusedError(Reason.TOO_MANY_OPS, f"the call would run over {MAX_NODES:,} ops")

    def _record(self, op: AtenOp, bound: list[Any], args: tuple[Any, ...], returned: Any) -> None:
        if not _is_recordable(op) and op.name not in self.vouched_for:
            raise _RefusedError(Reason.UNSUPPORTED_OP, f"{op} may do more than compute tensors")
        if len(self.graph.nodes) >= self._next_review:
            self._review_size()
        if op.changes_layout:
            self._record_layout_change(op, bound[0], args)
            return

        if op.writes and not any(op.fresh_results):
            self.graph.add(op, self._note_writes(op, bound, args), (), self._locate())
            return
        results = fresh_results(op, returned)
        tensors = leaves(results, torch.Tensor)
        for tensor in tensors if op.overload is not LAZY_ZEROS else ():
            if (fault := unsupported_kind(tensor)) is not None:
                raise _RefusedError(Reason.UNSUPPORTED_TENSOR, f"{op} gives {fault}")
            if op.is_custom and tensor.requires_grad:
                raise _RefusedError(Reason.AUTOGRAD, f"the kernel of {op} gives its result history")
        operands = leaves(bound, torch.Tensor)
        may_view = op.overload.is_view if op.is_custom else not op.writes
        if tensors and may_view and operands and _torch.is_alias_of(tensors[0], operands[0]):
            self._record_views(op, args, results, is_list=not isinstance(returned, torch.Tensor))
            return
        if any(_torch.is_alias_of(result, operand) for result in tensors for operand in operands):
            raise _RefusedError(Reason.UNSUPPORTED_OP, f"{op} returns the memory of an argument")
        if op.writes:
            args = self._note_writes(op, bound, args)
        self._record_results(op, args, results)

    def _record_results(self, op: AtenOp, args: tuple[Any, ...], results: list[Any]) -> None:
        location = self._locate()
        types = [_type_of(result) for result in results]
        nodes = self.graph.add_with_results(op, args, types, location)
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
                raise _RefusedError(Reason.UNSUPPORTED_OP, f"{op} reaches outside its tensor")
            node = self.graph.add(VIEW, (owner,), type, self._locate())
            self.view_calls[node] = (call, index if is_list else None)
            self._bind(view, node)

    def _record_layout_change(self, op: AtenOp, tensor: torch.Tensor, args: Any) -> None:
        target = args[0]
        if target.op is not INPUT and op.base_name in _LAYOUT_CHANGES:
            self._record_views(op, args, [tensor], is_list=False)
        elif op.base_name in ("resize_", "resize_as_"):
            self._resized(op, tensor, target)
        else:
            raise _RefusedError(Reason.UNSUPPORTED_OP, f"{op} changes a tensor's layout in place")

    def _resized(self, op: AtenOp, tensor: torch.Tensor, target: Node) -> Node:
        """The value of a tensor that ``op`` may have resized, as ``out=`` does to an empty one."""
        if tensor.shape == target.tensor.shape and tensor.stride() == target.tensor.strides:
            return target
        type = TensorType.of(tensor, target.tensor.offset)
        if target.op in (INPUT, VIEW) or target.tensor.numel:
            raise _RefusedError(Reason.UNSUPPORTED_OP, f"{op} resizes a tensor in place")
        args = (type.shape, type.strides, type.dtype, None, type.device, None)
        node = self.graph.add(aten_op(_aten.empty_strided.default), args, type, self._locate())
        self._bind_owner(tensor, node)
        return node

    def _note_writes(self, op: AtenOp, bound: list[Any], args: tuple[Any, ...]) -> tuple[Any, ...]:
        if _resizes_by_data(op):
            raise _RefusedError(Reason.UNSUPPORTED_OP, f"{op} sizes its argument by the data")
        updated = list(args)
        for position in op.writes:
            if isinstance(bound[position], torch.Tensor):
                updated[position] = self._resized(op, bound[position], args[position])
        targets = leaves([updated[position] for position in op.writes], Node)
        for target in targets:
            owner = target.owner.tensor
            if owner.may_overlap or target.tensor.may_overlap or target.tensor.dtype != owner.dtype:
                raise _RefusedError(Reason.ALIASED_WRITE, f"{op} writes to overlapping elements")
            self.write_counts[target.owner] += 1
            self.change_counts[target.owner] += op.overload not in _UNTRACKED_WRITERS
        if len(targets) == 1:
            target = targets[0]
            others = (x for x in leaves(updated, Node) if x.owner is target.owner)
            # The result would depend on the order in which eager's kernel visits the elements.
            if any(x.type is not target.type and _share_elements(x, target) for x in others):
                raise _RefusedError(Reason.ALIASED_WRITE, f"{op} reads elements that it writes")
        elif len(targets) > 1:
            uses = Counter(node.owner for node in leaves(updated, Node))
            if any(uses[target.owner] > 1 for target in targets):
                raise _RefusedError(Reason.ALIASED_WRITE, f"the arguments of {op} share memory")
        return tuple(updated)

    def _add_constant(self, tensor: torch.Tensor) -> Node:
        if (fault := unsupported_kind(tensor)) is not None:
            raise _RefusedError(Reason.UNSUPPORTED_TENSOR, fault)
        with torch.inference_mode(False), torch.no_grad():
            private = tensor.clone()  # the program may go on to change its own
        node = self.graph.add(CONSTANT, (private,), TensorType.of(private), self._locate())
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


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if aten_op(func).is_custom:
        return with_overrides(_torch.raw_callable(func), *args, **kwargs)
    return _torch.raw_callable(func)(*args, **kwargs)


def _type_of(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return TensorType.of(result)
    return None if result is None else type(result)


@functools.cache
def _is_recordable(op: AtenOp) -> bool:
    return op.name.startswith("aten.") and op.base_name not in _DISHONEST


def sizes_by_data(op: Any, args: Sequence[Any]) -> bool:
    """Whether the size of a result depends on the values of operands."""
    if torch.Tag.dynamic_output_shape not in getattr(op, "tags", ()):
        return False
    masks = (x.tensor.dtype in (torch.bool, torch.uint8) for x in leaves(args[1:], Node))
    return op.overload is not _aten.index.Tensor or any(masks)


@functools.cache
def _resizes_by_data(op: AtenOp) -> bool:
    """Whether other values could make an op resize its ``out=``. Not all such forms are tagged."""
    packet = op.overload.overloadpacket
    forms = [getattr(packet, name) for name in packet.overloads()]
    return any(torch.Tag.dynamic_output_shape in form.tags for form in forms)


def _as_it_behaves(op: AtenOp, bound: list[Any], autocast: Autocast) -> AtenOp:
    if op.is_custom:
        modes = Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)
        return in_modes(op.overload, modes)
    if op.base_name == "mkldnn_rnn_layer" and torch.is_grad_enabled():
        return in_modes(op.overload, Modes(grad_mode=True))  # only so it fills its workspace
    # In training, native_batch_norm updates its statistics, and only its twin says so.
    if op.overload is _BATCH_NORM and bound[5] and bound[3] is not None:
        return aten_op(_BATCH_NORM_TWIN)
    if op.overload is cuda_ops.BATCH_NORM:
        return cuda_ops.batch_norm_as_it_behaves(op, bound)
    if autocast:
        return in_modes(op.overload, Modes(autocast=autocast))
    return op
