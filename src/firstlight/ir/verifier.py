"""Checks that a graph is well formed. Tests run it after every pass."""

from __future__ import annotations

from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import CONSTANT, COPY, INPUT, PICK, UPDATE, VIEW, WRITE, AtenOp
from firstlight.ir.types import TensorType


class MalformedGraphError(Exception):
    pass


def verify(graph: Graph, *, functional: bool) -> None:
    defined: set[Node] = set()
    is_writing = False
    for index, node in enumerate((*graph.inputs, *graph.nodes)):
        _require(node not in defined, node, "is defined twice")
        _require(defined.issuperset(node.inputs), node, "reads a value that is not defined yet")
        is_input = index < len(graph.inputs)
        _require((node.op is INPUT) == is_input, node, "is misplaced among the inputs")
        _verify_types(node)
        if functional:
            _verify_functional(node)
            _require(node.op is WRITE or not is_writing, node, "comes after a write")
            is_writing = node.op is WRITE
        defined.add(node)

    for node in graph.outputs:
        _require(node in defined, node, "is output but not defined")
        if functional:
            _require(node.op not in (INPUT, VIEW, CONSTANT), node, "is output but owns no memory")
    if functional and len(set(graph.outputs)) != len(graph.outputs):
        raise MalformedGraphError("a node is output twice")


def _verify_types(node: Node) -> None:
    op, args = node.op, node.args
    if op is PICK:
        results = args[0].type
        _require(isinstance(results, tuple), node, "picks from a single value")
        _require(results[args[1]] is node.type, node, "differs from the result that it picks")
        return
    _require(not any(isinstance(x.type, tuple) for x in node.inputs), node, "reads a tuple")
    if isinstance(op, AtenOp):
        _require(len(args) == len(op.parameters), node, "has the wrong number of arguments")
    elif op is CONSTANT:
        _require(TensorType.of(args[0]) is node.type, node, "differs from its tensor")
    elif op is VIEW:
        _require(args[0].op is not VIEW, node, "is a view of a view")
        _require(node.tensor.lies_within(args[0].tensor), node, "leaves its base")
    elif op is COPY:
        _require(_same_elements(node.tensor, args[0].tensor), node, "changes shape or dtype")
    elif op is UPDATE:
        _require(node.type is args[0].type, node, "differs from its base")
        _require(_same_elements(args[2], args[1].tensor), node, "does not fit its window")
    elif op is WRITE:
        _require(_same_elements(args[0].tensor, args[1].tensor), node, "does not fit its target")


def _verify_functional(node: Node) -> None:
    if node.op is WRITE:
        _require(node.args[0].owner.op is INPUT, node, "stores into something other than an input")
    elif node.op is not VIEW and isinstance(node.type, TensorType):
        _require(node.type.offset == 0, node, "has an offset but is no view")


def _same_elements(first: TensorType, second: TensorType) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype


def _require(condition: bool, node: Node, complaint: str) -> None:
    if not condition:
        raise MalformedGraphError(f"{node} from {node.location} {complaint}")
