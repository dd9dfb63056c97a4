"""Compares a native program with eager and with the evaluator."""

import torch
from helpers import trace

from firstlight.backends import BuildOptions, run_build
from firstlight.backends.cpu import build as cpu
from firstlight.diagnostics import Phases
from firstlight.ir.evaluator import Evaluator
from firstlight.runtime.build import exclusively


def twin(tensor, values=None):
    """A tensor with the same strides in memory of its own, holding `values` or the same ones."""
    values = tensor if values is None else values
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    copy[once].copy_(values.detach()[once])
    return copy


def shuffled(tensor):
    """Other data for the same layout. Integers stay, since they may be indices or lengths."""
    if not tensor.is_floating_point():
        return twin(tensor)
    if tensor.numel() == 1:
        return twin(tensor, tensor * 0.75)
    return twin(tensor, tensor.flatten().roll(1).view(tensor.shape))


def build_program(graph, target=None, frozen=()):
    return run_build(cpu.build(graph, BuildOptions(Phases(), exclusively, frozen), target))


def build(fn, *tensors, target=None, frozen=()):
    graph = trace(fn, *map(twin, tensors))
    return graph, build_program(graph, target, frozen)


def eager(fn, tensors):
    with torch.no_grad():
        results = fn(*tensors)
    return [results] if isinstance(results, torch.Tensor) else list(results or ())


def assert_rounds_alike(got, want, exact):
    """Close to eager, or no further from a float64 run than twice eager's distance."""
    try:
        torch.testing.assert_close(got, want, equal_nan=True)
    except AssertionError:
        if not want.is_floating_point() or got.shape != want.shape or got.dtype != want.dtype:
            raise
        finite = want.isfinite()
        torch.testing.assert_close(got[~finite], want[~finite], equal_nan=True)
        truth = exact()[finite]
        if not (got[finite] - truth).abs().max() <= 2 * (want[finite] - truth).abs().max():
            raise


def assert_runs_alike(fn, graph, program, tensors):
    """The results, and what is left in the inputs, are eager's."""
    theirs, ours, evaluated = ([twin(tensor) for tensor in tensors] for _ in range(3))
    want = eager(fn, theirs) + theirs
    with torch.no_grad():
        got = [*program(*ours), *ours]
        reference = [*Evaluator(graph)(*evaluated), *evaluated]

    def in_float64():
        wide = [twin(x).double() if x.is_floating_point() else twin(x) for x in tensors]
        return eager(fn, wide) + wide

    for i, (native, expected, defined) in enumerate(zip(got, want, reference, strict=True)):
        assert_rounds_alike(native, expected, lambda i=i: in_float64()[i].double())
        torch.testing.assert_close(defined, expected, equal_nan=True)
        assert native.stride() == defined.stride()
    for output in got[: len(graph.outputs)]:
        assert output._version == 0
        assert not output._is_view()


def check(fn, *tensors, library_calls=0, target=None):
    """Build on one set of data and compare on another. Returns the program."""
    graph, program = build(fn, *tensors, target=target)
    assert program.launches > 0
    assert library_calls is None or program.library_calls == library_calls, program.source
    assert_runs_alike(fn, graph, program, [shuffled(tensor) for tensor in tensors])
    return program
