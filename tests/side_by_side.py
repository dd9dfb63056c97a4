"""Runs one program eagerly and compiled, and compares what it saw."""

import contextlib
import functools

import pytest
import torch
from public import running_kernels

import firstlight

CALLS = 3


def observed(value):
    """A copy of what can be seen of a value now."""
    if isinstance(value, torch.Tensor):
        if hasattr(value, "__tensor_flatten__"):
            names, metadata = value.__tensor_flatten__()
            parts = [observed(getattr(value.detach(), name)) for name in names]
            return [type(value).__name__, metadata, value.requires_grad, parts]
        return [value.detach().clone(), value.requires_grad, value.is_leaf]
    if isinstance(value, (list, tuple)):
        return [observed(item) for item in value]
    if isinstance(value, dict):
        return [[key, observed(item)] for key, item in value.items()]
    return value


def assert_same(actual, expected, where="seen"):
    assert type(actual) is type(expected), f"{where}: {actual!r} is not {expected!r}"
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda m: f"{where}: {m}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert actual == expected, where


def compare(setup, *, calls=CALLS, refusal=None, kernels=1, **options):
    """`setup(compile)` gives a step. It must compile whole and run kernels, or else be refused.

    `refusal` is the reason code that it is refused with. `kernels` is the least number of graphs,
    forward or backward, that launch generated kernels.
    """

    def run(compile):
        torch.manual_seed(0)
        step = setup(compile)
        return [[observed(step()) for _ in range(calls)], torch.rand(2)]

    expected = run(lambda fn: fn)
    is_native = not options.keys() & {"backend", "background"}
    with running_kernels(kernels, is_native) if refusal is None else contextlib.nullcontext():
        actual = run(functools.partial(firstlight.compile, fullgraph=refusal is None, **options))
    assert_same(actual, expected)
    if refusal is not None:
        with pytest.raises(firstlight.CaptureError) as caught:
            run(functools.partial(firstlight.compile, fullgraph=True, **options))
        assert caught.value.reason == refusal, caught.value


def as_in_eager(setup=None, **options):
    """Makes a test of a function that takes `compile` and returns a step."""
    if setup is None:
        return functools.partial(as_in_eager, **options)

    def test():
        compare(setup, **options)

    test.__doc__ = setup.__doc__
    return test


def failure_of(fn, *args, **kwargs):
    """The type of the error and the start of its message, or the result."""
    try:
        return fn(*args, **kwargs)
    except firstlight.CaptureError:
        raise
    except RuntimeError as error:
        return type(error).__name__, str(error)[:40]


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape or (5,), dtype=dtype, requires_grad=True)


def training_step(compiled, module, *shape):
    def step():
        module.zero_grad()
        x = leaf(*shape)
        out = compiled(x)
        out.backward(torch.randn_like(out))
        return out, x.grad, [p.grad for p in module.parameters()], list(module.buffers())

    return step
