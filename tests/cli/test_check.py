"""`firstlight check` finds a wrong kernel, and raises no false alarm."""

import re

import pytest
import torch
from public import firstlight_command, write
from side_by_side import compare

import firstlight
from firstlight.report.checking import Checker
from firstlight.runtime import build

SCRIPT = """
    import sys, torch
    from firstlight.backends.cpu import selection

    def miscompiled(kernel, *rest, vectorize=selection.vectorize):
        body = [s._replace(op="cos") if s.op == "sin" else s for s in kernel.body]
        return vectorize(kernel._replace(body=tuple(body)), *rest)

    if "--break" in sys.argv:
        selection.vectorize = miscompiled

    @torch.compile
    def fn(x, total):
        y = (x @ x).softmax(-1)
        z = y.sin()  # here
        total += (z @ x).exp() + torch.rand(8)

    total = torch.zeros(8, 8)
    for _ in range(3):
        fn(torch.randn(8, 8), total)
"""


def test_a_right_program_passes(tmp_path):
    done = firstlight_command("check", write(tmp_path / "script.py", SCRIPT))
    assert done.stderr == "firstlight: replays checked 2, different from ATen 0\n"


def test_a_wrong_kernel_is_named_with_its_source_line(tmp_path):
    script = write(tmp_path / "script.py", SCRIPT)
    line = next(n for n, text in enumerate(script.read_text().split("\n"), 1) if "# here" in text)
    report = firstlight_command("check", script, "--break", status=1).stderr
    assert re.search(rf"aten\.sin\.default at {script}:{line}, in kernel\d+\[", report), report
    assert report.count("It begins") == 1 and "checked 2, different from ATen 2" in report


def test_checking_nothing_is_a_failure(tmp_path):
    done = firstlight_command("check", write(tmp_path / "script.py", "pass"), status=1)
    assert "nothing was checked" in done.stderr


@pytest.fixture
def checker(monkeypatch):
    checker = Checker(pytest.fail)
    monkeypatch.setattr(build, "watcher", checker)
    return checker


def test_checking_changes_no_value_state_or_random_number(checker):
    def setup(compile):
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.Dropout(), torch.nn.GELU())
        compiled = compile(model)

        def step():
            x = torch.randn(4, 6, requires_grad=True)
            return torch.autograd.grad(compiled(x).sum(), x), list(model.buffers())

        return step

    compare(setup)
    assert checker.runs == 4


def test_rounding_that_the_program_amplifies_is_no_difference(checker):
    def fn(x):
        return x.softmax(-1).sum(-1) - 1

    compiled, x = firstlight.compile(fn), torch.randn(64, 300)
    compiled(x + 1)
    assert not torch.equal(compiled(x), fn(x))
    assert (checker.runs, checker.differences) == (1, 0)
