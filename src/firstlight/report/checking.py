"""Runs each graph on ATen as well, and traces a difference to one op, its kernel and its line."""

from __future__ import annotations

import bisect
import contextlib
import textwrap
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight.backends import BuildOptions, Executable, KernelInfo, run_build
from firstlight.diagnostics import Phases
from firstlight.ir import rng
from firstlight.ir.evaluator import Evaluator, generators_of, restored_generators
from firstlight.ir.graph import Graph, Node
from firstlight.ir.loops import format_kernel
from firstlight.ir.op import CONSTANT, WRITE
from firstlight.ir.types import TensorType
from firstlight.passes.simplify import remove_dead_code
from firstlight.runtime import build

# The tolerance, in units of the dtype's epsilon times the tensor's largest element.
_ROUNDINGS = {torch.float16: 4, torch.bfloat16: 4}
_ROUNDINGS_IN_FULL_PRECISION = 256
# A graph may amplify rounding, so this multiple of the effect of rounding its inputs is allowed.
_AMPLIFICATIONS = 8

Tensors = Sequence[torch.Tensor]


class Checker:
    """A ``build.watcher``. The user's program always gets the compiled result."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self.runs = self.differences = 0
        self._report = report
        self._reported: weakref.WeakSet[build.Built] = weakref.WeakSet()

    def __call__(self, built: build.Built, inputs: Tensors) -> Tensors:
        if built.program.is_reference:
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
        self._seeds = [(x, x.get_state()) for x in map(rng.resolve, generators)]

    def written(self, inputs: Tensors) -> Tensors:
        return [inputs[i] for i in self._written]

    def run(self, program: Callable[..., Tensors], inputs: Tensors | None = None) -> Tensors:
        inputs = self._protected(inputs or self._inputs)
        with restored_generators(self._seeds):
            return [*program(*inputs), *self.written(inputs)]

    def difference(self, graph: Graph, actual: Tensors) -> str | None:
        """Describe the first result that differs from ATen's by more than rounding."""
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
    """Copy the whole storage, as a view in the graph may reach outside the tensor."""
    layout = int(tensor.storage_offset()), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(tensor.untyped_storage().clone(), *layout)


def _nudged(tensor: Any) -> Any:
    """Move each element by about one rounding error. Other inputs are returned unchanged."""
    if type(tensor) is list or not tensor.is_floating_point() or TensorType.of(tensor).may_overlap:
        return tensor
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor)
    return _duplicate(tensor).mul_(1 + noise * torch.finfo(tensor.dtype).eps)


def _rounds(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """The largest difference (infinite if one side is NaN), or how many integers differ."""
    differs = (a != b) & ~(a.isnan() & b.isnan())
    if not _rounds(a) or not differs.any():
        return float(differs.sum())
    return float((a[differs] - b[differs]).abs().nan_to_num(torch.inf, torch.inf).max())


def _amount(distance: float, reference: torch.Tensor) -> str:
    """Give a relative distance, as the absolute one could reveal one of the user's numbers."""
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
    """Bisect for the first op after which a live value differs from ATen's."""
    if not built.compiler.backend.builds_quickly:
        return "The graph ran on another backend, whose kernels cannot be searched."
    graph = built.graph
    nodes = [node for node in graph.nodes if node.op is not WRITE]

    def differs_after(position: int) -> bool:
        later = [x for node in graph.nodes[position + 1 :] for x in node.inputs]
        cut = _cut(graph, position, [*later, *graph.outputs])
        return trial.difference(cut, trial.run(_compiled(built, cut))) is not None

    position = bisect.bisect_left(range(len(nodes)), True, key=differs_after)
    if position == len(nodes):
        return "No single op is to blame: it shows only when the whole graph is built as one."
    node = nodes[position]
    alone = _compiled(built, _cut(graph, position, [node]))
    return f"It begins with {node.op} at {node.location}{_last_kernel(alone, built.program, trial)}"


def _cut(graph: Graph, last: int, wanted: Sequence[Node]) -> Graph:
    """The graph of the nodes up to ``last``. Its outputs are the wanted tensors among them."""
    nodes = graph.nodes[: last + 1]
    computed = {n for n in nodes if isinstance(n.type, TensorType) and n.op is not CONSTANT}
    outputs = [node for node in dict.fromkeys(x.owner for x in wanted) if node in computed]
    return remove_dead_code(Graph(graph.inputs, nodes, outputs))


def _compiled(built: build.Built, graph: Graph) -> Executable:
    options = BuildOptions(Phases(), build.exclusively, is_private=True)
    return build.exclusively(lambda: run_build(built.compiler.backend.build(graph, options)))


def _last_kernel(part: Executable, whole: Executable, trial: _Trial) -> str:
    launched: list[KernelInfo] = []

    def note(kernel: KernelInfo) -> contextlib.nullcontext[None]:
        launched.append(kernel)
        return contextlib.nullcontext()

    trial.run(lambda *inputs: part.run_with_hook(inputs, note))
    if not launched:
        return ""
    name, key, kernel = launched[-1]
    # If the whole graph has no such kernel, it has fused the op with later ones.
    names = {each.key: each.name for each in whole.list_kernels()}
    name = names.get(key, f"a kernel that begins like {name}")
    if not kernel:
        return f", in {name}"
    # Constants are hidden, as Python may have read one from a tensor.
    body = tuple(x._replace(op="constant") if x.op == "const" else x for x in kernel.body)
    return f", in {name}:\n{textwrap.indent(format_kernel(kernel._replace(body=body)), '  ')}"
