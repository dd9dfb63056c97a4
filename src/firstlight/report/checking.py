"""Runs each graph on ATen as well, and traces a difference to one op, its kernel and its line."""

from __future__ import annotations

import bisect
import contextlib
import textwrap
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from firstlight.backends import run_stages
from firstlight.backends.cpu import profile
from firstlight.backends.cpu.build import Program, program_stages
from firstlight.diagnostics import Phases
from firstlight.ir.evaluator import Evaluator, generators_of, restored_generators
from firstlight.ir.graph import Graph, Node
from firstlight.ir.loops import format_kernel
from firstlight.ir.op import CONSTANT, WRITE
from firstlight.ir.types import TensorType
from firstlight.passes.simplify import remove_dead_code
from firstlight.runtime import build

# In units of a dtype's epsilon times a tensor's largest element.
_ROUNDINGS = {torch.float16: 4, torch.bfloat16: 4}
_ROUNDINGS_IN_FULL_PRECISION = 256
# A graph may amplify rounding. Then so many times the effect of rounding its inputs is allowed.
_AMPLIFICATIONS = 8

Tensors = Sequence[torch.Tensor]


class Checker:
    """A watcher for ``building``. The program under check always gets the compiled result."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self.runs = self.differences = 0
        self._report = report
        self._reported: weakref.WeakSet[build.Built] = weakref.WeakSet()

    def __call__(self, built: build.Built, inputs: Tensors) -> Tensors:
        if isinstance(built.program, Evaluator):
            return built.program(*inputs)
        trial = _Trial(built.graph, inputs)
        outputs = built.program(*inputs)
        self.runs += 1
        difference = trial.difference(built.graph, [*outputs, *trial.written(inputs)])
        if difference is not None:
            self.differences += 1
            if built not in self._reported:
                self._reported.add(built)
                self._report(f"{difference}\n{_culprit(built, trial)}")
        return outputs


class _Trial:
    """The state before one run of a graph, from which it or a part of it can run again."""

    def __init__(self, graph: Graph, inputs: Tensors) -> None:
        targets = {node.args[0].owner for node in graph.nodes if node.op is WRITE}
        self._written = [i for i, node in enumerate(graph.inputs) if node in targets]
        self._inputs = self._protected(inputs)
        generators = {g for node in graph.nodes if node.uses_rng for g in generators_of(node.args)}
        self._seeds = [(generator, generator.get_state()) for generator in generators]

    def written(self, inputs: Tensors) -> Tensors:
        return [inputs[i] for i in self._written]

    def run(self, program: Callable[..., Tensors], inputs: Tensors | None = None) -> Tensors:
        inputs = self._protected(inputs or self._inputs)
        with restored_generators(self._seeds):
            return [*program(*inputs), *self.written(inputs)]

    def difference(self, graph: Graph, actual: Tensors) -> str | None:
        """How results differ from ATen's by more than rounding, if they do."""
        evaluator, nudged = Evaluator(graph), None
        for i, (ours, theirs) in enumerate(zip(actual, self.run(evaluator), strict=True)):
            distance = _distance(ours, theirs)
            if distance <= _rounding(theirs):
                continue
            nudged = nudged or self.run(evaluator, list(map(_nudged, self._inputs)))
            if distance > _AMPLIFICATIONS * _distance(nudged[i], theirs):
                amount = _amount(distance, theirs)
                return f"a result of type {TensorType.of(ours)} differs from ATen's {amount}"
        return None

    def _protected(self, inputs: Tensors) -> Tensors:
        return [_duplicate(x) if i in self._written else x for i, x in enumerate(inputs)]


def _duplicate(tensor: torch.Tensor) -> torch.Tensor:
    """With the storage around it, which a view may reach."""
    layout = int(tensor.storage_offset()), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(tensor.untyped_storage().clone(), *layout)


def _nudged(tensor: Any) -> Any:
    """Each element moved by about one rounding. The list of sizes stays as it is."""
    if type(tensor) is list or not tensor.is_floating_point() or TensorType.of(tensor).may_overlap:
        return tensor
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor)
    return _duplicate(tensor).mul_(1 + noise * torch.finfo(tensor.dtype).eps)


def _rounds(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """The largest difference, infinite if only one is NaN; for whole numbers, how many differ."""
    differs = (a != b) & ~(a.isnan() & b.isnan())
    if not _rounds(a) or not differs.any():
        return float(differs.sum())
    return float((a[differs] - b[differs]).abs().nan_to_num(torch.inf, torch.inf).max())


def _amount(distance: float, reference: torch.Tensor) -> str:
    """Relative, as the distance itself could be one of the user's numbers."""
    if not _rounds(reference):
        return f"in {distance:.0f} places"
    largest = float(reference.abs().nan_to_num(0.0, 0.0).max())
    return f"by up to {distance / largest if largest else torch.inf:.2g} of its largest element"


def _rounding(tensor: torch.Tensor) -> float:
    if not tensor.numel() or not _rounds(tensor):
        return 0.0
    roundings = _ROUNDINGS.get(tensor.dtype, _ROUNDINGS_IN_FULL_PRECISION)
    largest = float(tensor.abs().nan_to_num(0.0, 0.0).max())
    return roundings * torch.finfo(tensor.dtype).eps * largest


def _culprit(built: build.Built, trial: _Trial) -> str:
    """Cuts the graph short at the first op after which what is still needed differs."""
    if not isinstance(built.program, Program):
        return "The graph ran on another backend, whose kernels cannot be searched."
    graph = built.graph
    nodes = [node for node in graph.nodes if node.op is not WRITE]

    def differs_after(position: int) -> bool:
        later = [x for node in graph.nodes[position + 1 :] for x in node.inputs]
        cut = _cut(graph, position, [*later, *graph.outputs])
        return trial.difference(cut, trial.run(_compiled(cut))) is not None

    position = bisect.bisect_left(range(len(nodes)), True, key=differs_after)
    if position == len(nodes):
        return "No single op is to blame: it shows only when the whole graph is built as one."
    node = nodes[position]
    alone = _compiled(_cut(graph, position, [node]))
    return f"It begins with {node.op} at {node.location}{_last_kernel(alone, built.program, trial)}"


def _cut(graph: Graph, last: int, wanted: Sequence[Node]) -> Graph:
    """The nodes up to ``last``, giving those tensors of ``wanted`` that they compute."""
    nodes = graph.nodes[: last + 1]
    computed = {n for n in nodes if isinstance(n.type, TensorType) and n.op is not CONSTANT}
    outputs = [node for node in dict.fromkeys(x.owner for x in wanted) if node in computed]
    return remove_dead_code(Graph(graph.inputs, nodes, outputs))


def _compiled(graph: Graph) -> Program:
    stages = program_stages(graph, Phases(), is_private=True)
    return build.exclusively(lambda: run_stages(stages))


def _last_kernel(part: Program, whole: Program, trial: _Trial) -> str:
    launched: list[str] = []

    @contextlib.contextmanager
    def noting(name: str) -> Iterator[None]:
        launched.append(name)
        yield

    trial.run(lambda *inputs: profile.run(part, inputs, noting))
    if not launched:
        return ""
    address = next(a for a, name in profile.kernel_names(part).items() if name == launched[-1])
    # Where the whole program has no such kernel, the op is fused with later ones there.
    name = profile.kernel_names(whole).get(address, f"a kernel that begins like {launched[-1]}")
    kernel = profile.loop_nest(part.routines[address])
    if not kernel:
        return f", in {name}"
    # A constant may be a number that Python has read from a tensor.
    body = tuple(x._replace(op="constant") if x.op == "const" else x for x in kernel.body)
    return f", in {name}:\n{textwrap.indent(format_kernel(kernel._replace(body=body)), '  ')}"
