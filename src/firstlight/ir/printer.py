"""Prints a graph as Python, without the data that it holds."""

from __future__ import annotations

import os
from typing import Any

import torch

from firstlight.diagnostics import UNKNOWN_LOCATION
from firstlight.ir.assumptions import Condition
from firstlight.ir.graph import Graph, Node
from firstlight.ir.sizes import Sym
from firstlight.ir.types import TensorType

# Strings and constant tensors may hold the user's data.
_PRINTED_AS_TEXT = (torch.device, torch.layout, torch.memory_format, TensorType, Condition)


def format_graph(graph: Graph, name: str = "graph", shows_numbers: bool = True) -> str:
    """Turn ``shows_numbers`` off if the numbers may have been read from tensors."""
    names = {node: f"in{i}" for i, node in enumerate(graph.inputs)}

    def text(arg: Any) -> str:
        if isinstance(arg, Node):
            return names.get(arg, "undefined")
        if isinstance(arg, tuple):
            return f"[{', '.join(map(text, arg))}]"
        if arg is None or isinstance(arg, (bool, torch.dtype, Sym)):
            return repr(arg)
        if isinstance(arg, (int, float, complex)) and shows_numbers:
            return repr(arg)
        return repr(str(arg)) if isinstance(arg, _PRINTED_AS_TEXT) else "..."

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
