"""Runs a scenario eagerly and compiled, and compares all that it saw."""

import functools
import random
import warnings

import torch

import firstlight

CALLS = 3


def snapshot(value):
    if isinstance(value, torch.Tensor):
        strides = [s for s, n in zip(value.stride(), value.shape, strict=True) if n > 1]
        version = None if value.is_inference() else value._version
        return value.detach().clone(), type(value), strides, value.requires_grad, version
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    return [snapshot(item) for item in value] if isinstance(value, (list, tuple)) else value


def assert_same(actual, expected):
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, equal_nan=True)
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected, (actual, expected)


def _attempt(step):
    try:
        return snapshot(step())
    except (ArithmeticError, LookupError, ValueError, RuntimeError) as error:
        return type(error), str(error)


def _observe(scenario, compile):
    """What each stage gave, and whether its last call was a replay."""
    torch.manual_seed(0)
    random.seed(0)
    seen, replayed = [], []
    for stage in scenario(compile):
        if not callable(stage):
            seen.append(snapshot(stage))
            continue
        for _ in range(CALLS):
            replays = firstlight.stats().replays
            seen.append(_attempt(stage))
        replayed.append(firstlight.stats().replays > replays)
    return [seen, torch.get_rng_state(), random.getstate()], replayed


def like_eager(*eager_stages):
    """Make a test of a generator that takes `compile`, and yields stages and values to compare.

    A stage is a function to call a few times. The last must replay, unless its number is given.
    """

    def decorate(scenario):
        def test():
            expected, _ = _observe(scenario, lambda target: target)
            made = []

            def compile(target):
                made.append(firstlight.compile(target))
                return made[-1]

            with warnings.catch_warnings():
                warnings.simplefilter("ignore", firstlight.FallbackWarning)
                actual, replayed = _observe(scenario, compile)
            assert_same(actual, expected)
            eager = tuple(stage for stage, is_replay in enumerate(replayed) if not is_replay)
            reasons = {f.detail for c in made for f in firstlight.explain(c).fallbacks}
            assert replayed
            assert eager == eager_stages, (eager, reasons)

        functools.update_wrapper(test, scenario)
        del test.__wrapped__  # or pytest would look for a fixture called `compile`
        return test

    return decorate


def fed(function, *shape):
    """The stage that calls a function on a fresh random tensor."""
    return lambda: function(torch.randn(shape or (2, 4)))


def kernel_replays(compiled):
    """How often a graph with generated kernels has replayed."""
    return sum(graph.replays for graph in firstlight.explain(compiled).graphs if graph.kernels)


def reasons(compiled):
    """The details of the callable's splits and fallbacks, by their reason codes."""
    explanation = firstlight.explain(compiled)
    causes = [*explanation.fallbacks, *[graph.split for graph in explanation.graphs if graph.split]]
    return {cause.reason: cause.detail for cause in causes}
