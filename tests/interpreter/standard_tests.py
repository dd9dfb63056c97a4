"""Runs the language tests of the installed standard library through the interpreter.

    python tests/interpreter/standard_tests.py [module ...]

Each test that passes on CPython runs twice more: as in a capture, which goes on natively after a
refusal, and on a machine that ignores refusals and so interprets all it can.
"""

import collections
import contextlib
import functools
import importlib
import io
import sys
import unittest
import warnings
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent.parent))

from firstlight.diagnostics import Reason
from firstlight.interpreter.calls import Interpreter
from firstlight.interpreter.decoding import decode
from firstlight.interpreter.machine import Host
from firstlight.interpreter.native import tracebacks

MODULES = ("grammar", "generators", "exceptions", "with", "descr", "scope", "patma", "dataclasses")


class Persistent(Interpreter):
    def refuse(self, reason, detail, location=None):
        if reason in (Reason.COMPILER_FAULT, Reason.TOO_MANY_OPS):
            super().refuse(reason, detail, location)

    def opaque(self, function, args, kwargs=None):
        try:
            return tracebacks.call_from(self.frame, function, args, kwargs or {})
        finally:
            self.forget_classes()

    def _on_callback(self, code):
        self.forget_classes()


def _cases(suite):
    for test in suite:
        yield from _cases(test) if isinstance(test, unittest.TestSuite) else [test]


def _run(case, machine=None):
    """The case's complaint or None, and the machine's refusal."""
    case = type(case)(case._testMethodName)
    method, refusals = getattr(case, case._testMethodName), [None]

    @functools.wraps(method)
    def interpreted():
        vm, limit = machine(Host()), sys.getrecursionlimit()
        try:
            vm.call(method)
        finally:
            sys.setrecursionlimit(limit)
            refusals[0] = vm.refusal
            vm.stop()
            vm.forget()

    if machine is not None:
        setattr(case, case._testMethodName, interpreted)
    result = unittest.TestResult()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        unittest.TestSuite([case]).run(result)
    complaints = [text for _, text in (*result.errors, *result.failures, *result.skipped)]
    if refusals[0] is not None and refusals[0].reason is Reason.COMPILER_FAULT:
        complaints.insert(0, str(refusals[0]))
    return next(iter(complaints), None), refusals[0]


def run_module(name):
    """Counts of the tests, and what each that differs from CPython says."""
    counts, differences = collections.Counter(), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = importlib.import_module(f"test.test_{name}")
        for case in _cases(unittest.defaultTestLoader.loadTestsFromModule(module)):
            if not type(case).__module__.startswith("test.") or _run(case)[0] is not None:
                continue
            complaint, refusal = _run(case, Interpreter)
            counts["tests"] += 1
            counts["recorded whole"] += refusal is None
            code = getattr(getattr(case, case._testMethodName), "__code__", None)
            counts["interpreted"] += code is not None and not isinstance(decode(code), str)
            counts["differing in a capture"] += complaint is not None
            if complaint := complaint or _run(case, Persistent)[0]:
                differences[case.id().removeprefix("test.")] = complaint
    return counts, differences


if __name__ == "__main__":
    total = collections.Counter()
    for name in sys.argv[1:] or MODULES:
        counts, differences = run_module(name)
        total.update(counts, **{"differing in either run": len(differences)})
        print(name, dict(counts))
        for test, complaint in differences.items():
            print(f"  {test}: {complaint.strip().splitlines()[-1][:150]}")
    print("in all", dict(total))
