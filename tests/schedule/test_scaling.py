"""The cost of building follows the size of the graph, whatever its shape."""

import pytest
import torch
from backends.cpu.agreement import build_program, check
from helpers import count_work, trace

from firstlight.backends.cpu import jit


def diamonds(count):
    def fn(a):
        for _ in range(count):
            a = torch.cos(a) + torch.sin(a)
        return a

    return fn


def chain(count):
    """No two constants are alike, so no two parts can share code."""

    def fn(x):
        for i in range(count // 2):
            x = x * (1 - 1 / (i + 1000)) + 1 / (i + 7)
        return x

    return fn


def norms(count):
    def fn(x):
        for i in range(count):
            x = (x + i / count).softmax(-1).t()
        return x

    return fn


def updates(count):
    def fn(x):
        y = x.clone()
        for i in range(count):
            y[i % 16] += y[(i + 1) % 16] * (i / count)
        return y

    return fn


def fan_out(count):
    return lambda x: torch.stack([x * (i + 0.5) for i in range(count)])


@pytest.mark.parametrize(
    ("program", "size"), [(diamonds, 100), (chain, 400), (norms, 20), (updates, 30), (fan_out, 60)]
)
def test_work_is_linear(program, size):
    jit.launcher()
    graphs = [trace(program(count), torch.randn(16, 16)) for count in (size, 10 * size)]
    small, large = (count_work(lambda g=graph: build_program(g)) for graph in graphs)
    assert large <= 12 * small


def test_a_hundred_diamonds_are_one_kernel():
    assert check(diamonds(100), torch.randn(13)).launches == 1


def test_a_deep_chain_is_cut_into_short_functions(monkeypatch):
    lengths = []
    compile_module = jit.compile_module

    def measured(module):
        lengths.extend(str(function).count("\n") for function in module.functions.values())
        return compile_module(module)

    monkeypatch.setattr(jit, "compile_module", measured)
    program = check(chain(50_000), torch.randn(13))
    assert program.launches < 20
    assert sum(lengths) > 50_000
    assert max(lengths) < 300
