"""Runs a random program once, with a backward, and says what a caller can see."""

import contextlib
import random
import threading
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
from sweeps.comparing import assert_all_alike, facts_of

import firstlight
from firstlight.runtime import build

PROGRAM_ERRORS = (RuntimeError, ValueError, IndexError, TypeError)


class Call(NamedTuple):
    seed: int
    sizes: list
    sharing: str | None


class _Runs(threading.local):
    on_kernels = 0


_runs = _Runs()


def counting_kernel_runs():
    """Inside this, `observe` can tell whether generated kernels ran."""

    def watch(built, inputs):
        outputs = built.program(*inputs)
        _runs.on_kernels += getattr(built.program, "kernels", 0) > 0
        return outputs

    return mock.patch.object(build, "watcher", watch)


@contextlib.contextmanager
def _noting(seen, name, tally, ran_kernels):
    before = _runs.on_kernels
    try:
        yield
    except firstlight.CaptureError:
        raise
    except PROGRAM_ERRORS as error:
        seen[name] = type(error)
    tally[ran_kernels] += _runs.on_kernels > before


def observe(program, function, seed, sizes, sharing, is_wide=False, tally=None):
    """All that a caller can see of one call, and of a backward from some of its results.

    The tally counts the calls, and those calls and backwards that ran generated kernels.
    """
    arguments, leaves = program.arguments(seed, sizes, sharing, is_wide)
    extras, tally = program.extras(seed), Counter() if tally is None else tally
    if program.draws:
        torch.manual_seed(seed)
    seen, results = {}, []
    tally["calls"] += 1
    with _noting(seen, "error", tally, "replayed"):
        results = function(*arguments, *extras)
    tensors = [*arguments, *results]
    seen |= facts_of(arguments, results)
    if not program.draws:
        del seen["next draw"]  # other threads may be drawing

    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    roots = [x for x in tensors[::-1] if x.requires_grad and rng.random() < 0.75]
    tangents = [
        program.values(x.shape[::-1], x.dtype, generator).permute(*range(x.dim())[::-1])
        if x.dim() and rng.random() < 0.2
        else program.values(x.shape, x.dtype, generator)
        for x in roots
    ]
    program.meddle(tensors, rng)
    with _noting(seen, "error of the backward", tally, "backwards"):
        torch.autograd.backward(roots, tangents)
        seen |= {f"gradient {number}": leaf.grad for number, leaf in enumerate(leaves)}
    return seen


def assert_as_in_eager(program, call, actual, wrap=lambda function: function):
    try:
        assert_all_alike(
            actual,
            observe(program, wrap(program.function()), *call),
            lambda: observe(program, wrap(program.function(True)), *call, is_wide=True),
        )
    except AssertionError as error:
        error.add_note(str(call))
        raise
