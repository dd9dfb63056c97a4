"""Turns a recorded graph, whose ops write in place, into a functional one."""

from __future__ import annotations

from typing import NamedTuple

from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import COPY, INPUT, PICK, UPDATE, VIEW, WRITE
from firstlight.ir.subgraphs import close
from firstlight.ir.types import TensorType
from firstlight.ops.table import record_of
from firstlight.trees import map_leaves


class _InputWrite(NamedTuple):
    window: TensorType
    value: Node
    before: Node | None  # if given, only the elements that differ from it were written


def functionalize(recorded: Graph) -> Graph:
    state = Functionalizer(recorded.inputs)
    for node in recorded.nodes:
        state.visit(node)
    outputs = [state.read(node) for node in recorded.outputs]
    state.write_back()
    return close(recorded.inputs, state.graph.nodes, outputs)


class Functionalizer:
    """Follows each block of memory through its writes.

    For every owner in the recorded graph it keeps the functional node whose memory looks, byte for
    byte, as the owner's does now. Any alias is then a view of that node.
    """

    def __init__(self, inputs: list[Node]) -> None:
        self.graph = Graph(inputs)
        self._contents: dict[Node, Node] = {node: node for node in inputs}
        self._views: dict[tuple[Node, TensorType], Node] = {}
        self._fresh_results: dict[Node, list[Node]] = {}
        self._input_writes: dict[Node, list[_InputWrite]] = {}

    def add_input(self, node: Node) -> None:
        self._contents[node] = node

    def visit(self, node: Node) -> None:
        if node.op is VIEW:
            return  # a view is made when it is read, so that it sees all earlier writes
        if node.op.writes:
            self._visit_writer(node)
        elif node.op is PICK and node.args[0].op.writes:
            self._contents[node] = self._fresh_results[node.args[0]][node.args[1]]
        else:
            canonical = record_of(node.op).canonical
            plain = canonical(node) if canonical and isinstance(node.type, TensorType) else node
            rewired = plain.rewired({value: self.read(value) for value in plain.inputs})
            self.graph.nodes.append(rewired)
            self._contents[node] = rewired

    def read(self, node: Node) -> Node:
        """Return the value that a recorded node has at this point."""
        contents = self._contents[node.owner]
        if contents.type is node.type or not isinstance(node.type, TensorType):
            return contents
        if contents.op is UPDATE and contents.args[2] is node.type:
            return contents.args[1]
        return self._view(contents, node.type, node)

    def write_back(self) -> None:
        """Store into each input only the elements that were written."""
        for owner, writes in self._input_writes.items():
            for window, value, before in writes:
                target = owner if window is owner.type else self._view(owner, window, value)
                args = (target, value) if before is None else (target, value, before)
                self.graph.add(WRITE, args, None, value.location)

    def _view(self, base: Node, type: TensorType, origin: Node) -> Node:
        view = self._views.get((base, type))
        if view is None:
            view = self._views[base, type] = self.graph.add(VIEW, (base,), type, origin.location)
        return view

    def _visit_writer(self, node: Node) -> None:
        targets, fresh = node.written, node.result_types
        types = [*fresh, *(target.tensor.at(0) for target in targets)]
        old = {x: self.read(x) for x in node.inputs}
        before = {}
        if record_of(node.op).writes_partly:
            # Another thread may be writing the elements that the op skips, so they are not stored.
            for target in (x for x in targets if x.owner.op is INPUT):
                writes = self._input_writes.get(target.owner)
                if writes and writes[-1].window is target.type:
                    before[target] = writes[-1].before
                else:
                    # The op and the comparison must see the same contents, whoever else writes.
                    copy = self.graph.add(COPY, (old[target],), target.tensor.at(0), node.location)
                    before[target] = old[target] = copy
        args = map_leaves(node.args, Node, old.__getitem__)
        results = self.graph.add_with_results(node.op, args, types, node.location)
        if isinstance(node.type, tuple):
            self._fresh_results[node] = results
        else:
            self._contents[node] = results[0]
        for target, value in zip(targets, results[len(fresh) :], strict=True):
            self.store(target, value, before.get(target))

    def store(self, target: Node, value: Node, before: Node | None = None) -> None:
        owner, window = target.owner, target.tensor
        is_whole = window is owner.type or (
            window.numel == owner.tensor.numel and window.is_dense and owner.tensor.is_dense
        )
        if is_whole:
            self._contents[owner] = value
        else:
            base = self.read(owner)
            if base.op is UPDATE and base.args[2] is window:
                base = base.args[0]
            update = self.graph.add(UPDATE, (base, value, window), owner.type, value.location)
            self._contents[owner] = update

        if owner.op is INPUT:
            writes = self._input_writes.setdefault(owner, [])
            if is_whole and before is None:
                writes.clear()
            elif writes and writes[-1].window is window:
                writes.pop()
            writes.append(_InputWrite(window, value, before))
