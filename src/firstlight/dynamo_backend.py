"""The entry point for ``torch.compile(model, backend="firstlight")``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight import api


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile the graph's Python code. ``options`` are those of ``firstlight.compile``."""
    torch.fx.GraphModule.recompile(graph)  # Dynamo generates `forward` lazily
    return api.compile(graph.forward, mode=mode, **(options or {}))
