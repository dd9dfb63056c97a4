"""What many tests share."""

import sys
from pathlib import Path

import torch

import firstlight
from firstlight.backends.cpu.backend import CpuBackend
from firstlight.capture.recorder import Recorder
from firstlight.diagnostics import UNKNOWN_LOCATION, Phases
from firstlight.passes.functionalize import functionalize
from firstlight.pipeline import Pipeline

PACKAGE = str(Path(firstlight.__file__).parent)


def record(fn, *tensors):
    """The recorded graph of one real call. A result that is a view or an input is cloned."""
    refusals = []
    recorder = Recorder(lambda: UNKNOWN_LOCATION, lambda *refusal: refusals.append(refusal))
    for tensor in tensors:
        recorder.add_input(tensor)
    with torch.no_grad(), recorder:
        results = fn(*tensors)
        results = [results] if isinstance(results, torch.Tensor) else list(results or ())
        for result in results:
            node = recorder.value_of(result)
            if node is not None and (node.owner is not node or node in recorder.graph.inputs):
                node = recorder.value_of(result.clone())
            recorder.graph.outputs.append(node)
    if refusals:
        raise NotImplementedError(*refusals[0])
    return recorder.graph


def trace(fn, *tensors):
    """The functional graph of one real call, which changes `tensors` if `fn` does."""
    return Pipeline(CpuBackend()).simplify(functionalize(record(fn, *tensors)), Phases())


def count_work(fn):
    """The lines of firstlight's Python that `fn()` runs."""
    lines = 0

    def on_line(frame, event, arg):
        nonlocal lines
        lines += event == "line"
        return on_line

    def on_call(frame, event, arg):
        return on_line if frame.f_code.co_filename.startswith(PACKAGE) else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        fn()
    finally:
        sys.settrace(previous)
    return lines
