"""Chooses which input sizes of a capture are symbols, and follows them to the finished graph.

A size that cannot be followed is specialized: the capture is then valid for its current value only.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.capture.autograd.notes import Packed
from firstlight.capture.symbolic import oblivious
from firstlight.capture.symbolic.annotations import Annotations, dense_strides
from firstlight.capture.symbolic.overlap import assume_no_overlap
from firstlight.capture.symbolic.python_ints import LIMIT, SizeNumbers
from firstlight.capture.tape import Tape
from firstlight.diagnostics import log
from firstlight.eager.segments import Segment
from firstlight.interpreter.frame import Place
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.native.faults import describe_error
from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.interpreter.state.records import Slot, path_of, root_of
from firstlight.interpreter.state.scalars import own_copy
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import INPUT, VIEW
from firstlight.ir.sizes import Sym, Symbol, captured, may_be_small
from firstlight.ir.types import CPU, Shape, Size, TensorType, is_symbolic, map_sizes
from firstlight.program.backward import Backward
from firstlight.program.recording import Specialization
from firstlight.program.size_guards import SizeGuard, function_of
from firstlight.program.subclasses import leaves_of
from firstlight.program.tape import TorchCall
from firstlight.program.tensor_guards import Edge, InputTensor
from firstlight.program.torch_state import TorchState
from firstlight.trees import leaves, map_leaves

if TYPE_CHECKING:
    from firstlight.capture.symbolic.retrace import Retracer

_FEW = 8  # A data-dependent size below this is likely to be 0 or 1 in another call.


class SizeHistory:
    """The input layouts that the captures of one region have seen."""

    def __init__(self) -> None:
        self.data_sizes_vary = False  # whether a data-dependent size has changed
        self.has_seen_dropout = False  # whether a finished capture has run dropout
        self.returns_dropout = False  # whether a result of dropout has outlived a call
        self.rejects_small = False  # whether the program has needed the value of a small input size
        self._has_seen_few = self._has_seen_empty = False
        self._small: dict[int, set[Hashable]] = {}  # by capture, the varying sizes that were 0 or 1
        self.captures: list[list[tuple[Slot | None, TensorType]]] = []
        # Finding a tensor's path is slow, so captures are indexed only once a layout differs.
        self._by_path: dict[Hashable, set[TensorType]] = {}
        self._indexed = 0

    def least_size(self, size: int) -> int:
        """Data-dependent sizes may be 0 or 1 only once one was small, as that costs some fusion."""
        self._has_seen_few |= size < _FEW
        return 0 if self._has_seen_few else 2

    def note_small(self, which: Hashable, is_empty: bool = False) -> None:
        self._small.setdefault(len(self.captures), set()).add(which)
        self._has_seen_empty |= is_empty

    @property
    def least_input_size(self) -> int:
        """A capture of its own is the fastest for a size of 1, so inputs get a few of those."""
        earlier = [x for at, x in self._small.items() if at != len(self.captures)]
        # Sizes that are small independently of each other take a capture for each combination.
        is_breeding = any(x - y and y - x for x in earlier for y in earlier)
        if self.rejects_small or not (is_breeding or self._has_seen_empty):
            return 2
        return 0 if self._has_seen_empty else 1

    def index(self, count: int | None = None) -> None:
        """File the layouts of the first captures, or of all, by path. Their slots are dropped."""
        for found in self.captures[self._indexed : count]:
            for position, (slot, type) in enumerate(found):
                if slot is not None:
                    self._by_path.setdefault(path_of(slot), set()).add(type)
                    found[position] = None, type
        self._indexed = len(self.captures) if count is None else count

    def changes(self, slot: Slot, type: TensorType) -> tuple[set[int], set[int]]:
        """Note an input, and return the dimensions whose sizes, and whose strides, have changed."""
        *earlier, current = self.captures
        index = len(current)
        current.append((slot, type))
        if all(index < len(found) and found[index][1] is type for found in earlier):
            return set(), set()
        self.index(len(earlier))
        dims = range(len(type.shape))
        others = [t for t in self._by_path.get(path_of(slot), ()) if len(t.shape) == len(dims)]
        sizes = {d for d in dims for other in others if other.shape[d] != type.shape[d]}
        is_empty = any(x.shape[d] == 0 for d in sizes for x in (type, *others))
        if (small := frozenset(d for d in sizes if type.shape[d] < 2)) or is_empty:
            self.note_small((path_of(slot), small), is_empty)
        return sizes, {d for d in dims for other in others if other.strides[d] != type.strides[d]}


class SizeTracker:
    def __init__(self, vm: Machine, tape: Tape, state: TorchState, packed: list[Packed]) -> None:
        self.annotations = Annotations()
        self.assumptions = self.annotations.assumptions
        self.assumptions.on_specialize = self._note_specialization
        self.numbers = SizeNumbers(
            vm, self.assumptions, self.blame, self._number_symbol, self._note_branch
        )
        self.retracer: Retracer | None = None  # created with the first symbol
        self.specializations: dict[Place, Specialization] = {}  # the first of each instruction
        self.first_argument = 0  # the slot of `args`, which that of `kwargs` follows
        self.dropouts: set[Node | None] = set()  # the results of dropout
        self.dropout_inputs: dict[Node | None, Node | None] = {}  # by the result of its steps
        self._vm, self._tape, self._recorder = vm, tape, tape.recorder
        self._state, self._packed = state, packed
        self._history = SizeHistory()
        self._tensors: dict[int, TensorType] = {}
        self._numbers: dict[Symbol, tuple[Slot, int]] = {}
        self._dimensions: dict[Sym, tuple[int, int]] = {}  # an input's id, and its dimension
        self._for_guards: dict[Sym, int] = {}
        self._is_allowed = self._at_once = self._is_in_op = False

    def allow(self, history: SizeHistory, at_once: bool) -> None:
        """With ``at_once``, the arguments' sizes are symbols even if they have not changed."""
        self._is_allowed, self._history, self._at_once = True, history, at_once
        history.captures.append([])
        self.assumptions.allows_small = history.least_input_size < 2
        if at_once or history.data_sizes_vary:
            self._start()

    @property
    def follows_data(self) -> bool:
        """Whether data-dependent sizes become symbols."""
        return self.retracer is not None and (self._at_once or self._history.data_sizes_vary)

    @property
    def returns_dropout(self) -> bool:
        return self._history.returns_dropout

    @property
    def has_seen_dropout(self) -> bool:
        return self._history.has_seen_dropout

    def assume_within(self, number: int, low: int, high: int) -> None:
        size = self.numbers.size_of(number)
        self.assumptions.at_least(size, low)
        self.assumptions.at_least(high, size)

    def blame(self) -> None:
        """Attribute the next assumptions to the current line."""
        self.assumptions.location = self._recorder.locate()

    def _note_branch(self, outcome: bool) -> None:
        self._recorder.hooks.on_check(outcome)

    def _start(self) -> None:
        if self.retracer is None:
            from firstlight.capture.symbolic.retrace import Retracer  # Few programs need it.

            unbacked = self._at_once or self._history.data_sizes_vary
            least = self._history.least_size
            self.retracer = Retracer(
                self._tape, self.annotations, self._state, self._packed, unbacked, least
            )
            self._tape.on_call = self._follow_call

    def _follow_call(self) -> None:
        if self._vm.is_recording:
            self._is_in_op = True
            self._catch_up()
            self._is_in_op = False

    def _catch_up(self) -> None:
        if self.retracer is not None:
            self.blame()
            if (error := self.retracer.catch_up()) is not None:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.blame()
        location = self.assumptions.location
        log("captures", lambda: f"{location}: sizes stay constant, as {describe_error(error)}")
        self.assumptions.specialize_all()
        self._is_allowed, self.retracer = False, None

    def _note_specialization(self, value: int) -> None:
        if self._vm.breaker is not None and self._vm.frame is not None:
            place = self._vm.outermost_place()
            self.specializations.setdefault(place, Specialization(value, self._is_in_op))

    def _symbol(self, value: int, least: int, is_dimension: bool = False) -> Any:
        self._start()
        self.blame()
        make = self.assumptions.dimension if is_dimension else self.assumptions.symbol
        return make(value, least, "a size")

    def _number_symbol(self, number: int) -> Size | None:
        slot = self._vm.ledger.slot_of(number)
        if slot is None or abs(number) >= LIMIT or not self._is_allowed:
            return None
        sign, symbol = -1 if number < 0 else 1, self._symbol(abs(number), 0)
        self.assumptions.at_least(LIMIT, symbol)
        self._numbers[symbol.symbol] = slot, sign
        if sign > 0:
            self._for_guards[symbol] = number
        return sign * symbol

    def for_guards(self, number: int, inputs: dict[int, InputTensor]) -> int | None:
        """Have the guards on Python values compute a size, from the shapes of the inputs."""
        if number not in self.numbers:
            return None
        size = self.numbers.size_of(number)
        return self._derived(size, inputs) if isinstance(size, Sym) else size

    def _derived(self, size: Sym, inputs: dict[int, InputTensor]) -> int | None:
        if size not in self._for_guards:
            copy, symbols = own_copy(size.captured), sorted(size.symbols, key=lambda x: x.number)
            if copy is None or (size.symbol is not None and size not in self._dimensions):
                return None
            if size.symbol is not None:
                key, dim = self._dimensions[size]
                self._vm.ledger.derive(copy, _torch.TensorBase.size, inputs[key].tensor, dim)
            else:
                parts = [self._derived(self.assumptions.symbols[x.number], inputs) for x in symbols]
                if None in parts:
                    return None
                self._vm.ledger.derive(copy, function_of(size, symbols), *parts)
            self._for_guards[size] = copy
        return self._for_guards[size]

    def add_input(self, inp: InputTensor, position: int) -> None:
        if not self._is_allowed or inp.node is None or inp.slot.kind is torch.nn.Parameter:
            return
        real, marks = inp.node.tensor, vars(inp.tensor)
        sizes, strides = self._history.changes(inp.slot, real)
        if self._at_once and root_of(inp.slot).index - self.first_argument in (0, 1):
            sizes = strides = set(range(len(real.shape)))
        if marks:  # `mark_dynamic` and `mark_static` set attributes.
            dynamic = [marks.get(name, ()) for name in _torch.DYNAMIC_MARKS]
            sizes = sizes.union(*dynamic).difference(marks.get(_torch.STATIC_MARK, ()))
        if not sizes and not strides:
            return
        # A size of 0 or 1 does not show in the strides, so those must be the usual ones.
        is_usual = real.strides == tuple(
            math.prod(real.shape[d + 1 :]) for d in range(len(real.shape))
        )
        least = self._history.least_input_size if is_usual and real.device == CPU else 2
        shape = tuple(self._size(n, dim in sizes, least) for dim, n in enumerate(real.shape))
        for dim, size in enumerate(shape):
            if isinstance(size, Sym):
                self._dimensions[size] = id(inp.tensor), dim
        steps = None if any(map(may_be_small, shape)) else self._strides(real, shape, strides)
        type = TensorType(real.dtype, shape, steps, 0, real.device)
        if type.is_symbolic:
            self._tensors[position] = inp.symbolic = type
            self.annotations.assign(inp.node, type)

    def _size(self, value: int, varies: bool, least: int = 2) -> Size:
        return self._symbol(value, least, is_dimension=True) if varies and value >= least else value

    def _strides(self, real: TensorType, shape: Any, changed: set[int]) -> list[Size]:
        """Guess that a stride is the span of a dimension that equals it. The guard checks this."""
        strides = dense_strides(real, shape)
        for dim in sorted(range(len(shape)), key=real.strides.__getitem__):
            if strides[dim] is None:
                spans = [s * n for s, n in zip(strides, shape, strict=True) if s is not None]
                found = [span for span in spans if captured(span) == real.strides[dim]]
                strides[dim] = found[0] if found else self._size(real.strides[dim], dim in changed)
        if not real.may_overlap and Sym in map(type, (*shape, *strides)):
            assume_no_overlap(self.assumptions, TensorType(real.dtype, shape, strides))
        return strides

    def symbolic_type(self, tensor: torch.Tensor) -> TensorType | None:
        node = self._recorder.value_of(tensor)
        if node is None:  # A wrapper subclass has constant sizes, so its inner tensors must too.
            parts = filter(None, self._recorder.nodes_of(tensor))
            self.annotations.specialize([self.annotations.type_of(part) for part in parts])
        type = node and self.annotations.type_of(node)
        return type if type and type.is_symbolic else None

    def finish_retrace(
        self,
        escaping: Sequence[torch.Tensor],
        segments: list[Segment],
        backwards: dict[Segment, Backward],
    ) -> dict[Edge, Shape]:
        """Return the symbolic shape of the gradient at each entry and exit of a segment."""
        symbols, resolved = self.assumptions.symbols, self.assumptions.resolved
        visible = leaves([*map(self._recorder.nodes_of, escaping)], Node)
        self._history.has_seen_dropout |= bool(self.dropouts)
        self._history.returns_dropout |= any(node.owner in self.dropouts for node in visible)
        if symbols:
            self._catch_up()
        if self.retracer is None or not any(type(resolved(x)) is Sym for x in symbols):
            return {}
        if self.assumptions.has_oblivious:
            self._fix_visible_strides(visible)
        # For an empty tensor, the caller must get dropout's input itself.
        for node in filter(self.dropout_inputs.__contains__, visible):
            self.assumptions.at_least(self.annotations.type_of(node).shape[0], 1)
        try:
            shapes = self.retracer.backward(escaping, segments, backwards) if segments else {}
            self.retracer.check_views(escaping)
        except Exception as error:
            reraise_if_asynchronous(error)
            self._give_up(error)
            return {}
        return {edge: map_sizes(shape, resolved) for edge, shape in shapes.items()}

    def _fix_visible_strides(self, visible: list[Node]) -> None:
        for node in visible + [x for packed in self._packed for x in leaves_of(packed.value)]:
            type, had_gaps = self.annotations.type_of(node), node.owner in self.annotations.had_gaps
            oblivious.assume_eager_strides(self.assumptions, type, had_gaps)

    def apply(
        self, graph: Graph, backwards: Collection[Backward], position: Callable[[Slot], int]
    ) -> SizeGuard | None:
        """Make the graphs symbolic, and return a guard for all but their unbacked symbols."""
        annotations, assumptions, views = self.annotations, self.assumptions, self._recorder.views
        if not assumptions.symbols:
            return None
        small = [size for size in self._dimensions if size.captured < 2]
        self._history.rejects_small |= bool(small) and not any(
            is_symbolic(assumptions.resolved(x)) for x in small
        )
        for symbol, (slot, _) in self._numbers.items():
            if assumptions.resolved(assumptions.symbols[symbol.number]) in (0, 1):
                self._history.note_small(path_of(slot))
        annotations.apply()
        for node, args in annotations.arguments.items():
            args = map_sizes(args, assumptions.resolved)
            if node.op is VIEW:
                views[node] = views[node][0]._replace(args=args), views[node][1]
            else:
                node.args = args
        conditions = assumptions.conditions()
        unbacked = [x for x in conditions if x.size.is_unbacked]
        graph.nodes = annotations.with_checks(graph.nodes, unbacked)
        for backward in backwards:
            backward.nodes = annotations.with_checks(backward.nodes, unbacked)
        nodes = (*graph.inputs, *graph.nodes, *(x for b in backwards for x in b.nodes))
        if annotations.unbacked or any(node.is_symbolic for node in nodes):
            graph.inputs.append(Node(INPUT, (), list))
        symbols = assumptions.algebra.symbols
        backed = [x for x in conditions if not x.size.is_unbacked]
        return SizeGuard(symbols, self._tensors, self._numbers, backed, position)

    def resolved_calls(self) -> list[TorchCall]:
        """Return the tape with eliminated symbols replaced, since a replay does not bind those."""
        if not self.assumptions.solved:
            return self._tape.calls
        calls = []
        for call in self._tape.calls:
            args, kwargs = map_leaves((call.args, call.kwargs), Sym, self.assumptions.resolved)
            calls.append(call._replace(args=args, kwargs=kwargs))
        return calls
