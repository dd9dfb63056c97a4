"""Runs a few of the modules that standard_tests.py covers."""

import pytest
from interpreter.standard_tests import run_module

# These watch lines with a trace function.
NEEDS_REAL_FRAMES = ".TestTracing."


@pytest.mark.parametrize("name", ["grammar", "with", "scope", "patma"])
def test_language_tests_pass_as_on_cpython(name):
    pytest.importorskip(f"test.test_{name}", reason="this Python came without its own tests")
    counts, differences = run_module(name)
    assert {t: c for t, c in differences.items() if NEEDS_REAL_FRAMES not in t} == {}
    assert counts["interpreted"] >= 0.95 * counts["tests"] > 30
    assert counts["recorded whole"] >= 0.4 * counts["tests"]
