"""Prints a graph as Python."""

from __future__ import annotations

import os
from typing import Any

import torch

from firstlight.diagnostics import UNKNOWN_LOCATION
from firstlight.ir.graph import Graph, Node
from firstlight.ir.sizes import Sym
from firstlight.ir.types import TensorType

_MAX_PRINTED_ELEMENTS = 8


def format_graph(graph: Graph, name: str = "graph") -> str:
    names = {node: f"in{i}" for i, node in enumerate(graph.inputs)}

    def text(arg: Any) -> str:
        if isinstance(arg, Node):
            return names.get(arg, "undefined")
        if isinstance(arg, tuple):
            return f"[{', '.join(map(text, arg))}]"
        if isinstance(arg, torch.Tensor):
            small = arg.numel() <= _MAX_PRINTED_ELEMENTS and not arg.is_meta
            return repr(arg.tolist()) if small else "..."
        is_plain = arg is None or isinstance(arg, (int, float, complex, torch.dtype, Sym))
        return repr(arg if is_plain else str(arg))

    parameters = ", ".join(f'{names[node]}: "{node.type}"' for node in graph.inputs)
    lines = [f"def {name}({parameters}):"]
    location = UNKNOWN_LOCATION
    for index, node in enumerate(graph.nodes):
        line = f"{node.op}({', '.join(map(text, node.args))})"
        if node.type not in (None, ()):
            names[node] = f"v{index}"
            annotation = f': "{node.type}"' if isinstance(node.type, TensorType) else ""
            line = f"v{index}{annotation} = {line}"
        if node.location not in (location, UNKNOWN_LOCATION):
            location = node.location
            line += f"  # {os.path.basename(location.file)}:{location.line}"
        lines.append(f"    {line}")
    lines.append(f"    return {text(tuple(graph.outputs))}")
    return "\n".join(lines)
