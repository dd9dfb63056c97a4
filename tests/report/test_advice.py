"""Advice is chosen by the words of a refusal, so each of its rules must match one that occurs."""

import ast
import io
import logging
import random
import re
import threading
import time
from pathlib import Path

import numpy
import pytest
import torch
import torch.utils.checkpoint
from helpers import PACKAGE

import firstlight
from firstlight.diagnostics import Reason, advice

STATE = numpy.random.RandomState()
ARRAY, LOCK, TEXT = numpy.ones(4), threading.Lock(), io.StringIO()


def defines_a_class(x):
    class Local:
        pass


def takes_a_lock(x):
    with LOCK:
        return x + 1


def sets_data(x):
    x.data = torch.ones(9, dtype=torch.int64)


# The refusals of these are partly made of names, which the source does not spell out.
EXAMPLES = [
    (lambda x: print("a"), "Print or log"),
    (lambda x: TEXT.write("a"), "Print or log"),
    (lambda x: logging.getLogger(__name__).error("a"), "Print or log"),
    (lambda x: x * time.time(), "Read the clock"),
    (lambda x: x * random.random(), "Draw the number with torch"),
    (lambda x: torch.from_numpy(numpy.sort(x.numpy())), "in place of NumPy's"),
    (lambda x: x * numpy.random.rand(), "Draw the number with torch"),
    (lambda x: numpy.random.RandomState.seed(STATE), "Set the seed"),
    (lambda x: ARRAY.cumsum(), "in place of NumPy's"),
    (lambda x: x * len(str(x)), "format it"),
    (lambda x: x.to_sparse().to_dense(), "sparse"),
    (lambda x: x.clone().resize_(9), "returns a new tensor"),
    (lambda x: x * (x.data_ptr() > 0), "memory"),
    (lambda x: (x + i for i in range(2)), "Use a list"),
    (defines_a_class, "Define the class"),
    (takes_a_lock, "Take the lock"),
    (sets_data, "in place of setting .data"),
]


def refusal_of(program):
    with pytest.raises(firstlight.CaptureError) as caught:
        firstlight.compile(program, fullgraph=True)(torch.ones(4))
    return caught.value.args[0]


@pytest.mark.parametrize(("program", "words"), EXAMPLES)
def test_advice_fits_the_cause(program, words):
    refusal = refusal_of(program)
    assert words in refusal.advice, refusal


def texts_of_the_source():
    for path in Path(PACKAGE).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.name != "advice.py" else ():
            if isinstance(node, ast.JoinedStr):
                yield "".join(x.value if type(x) is ast.Constant else "X" for x in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def test_no_rule_is_dead():
    assert advice._BY_DETAIL.keys() <= Reason.__members__.keys()
    details = [refusal_of(program).detail for program, _ in EXAMPLES]
    details.append(torch.utils.checkpoint.CheckpointFunction.__name__)
    texts = "\n".join([*texts_of_the_source(), *details])
    patterns = [pattern for rules in advice._BY_DETAIL.values() for pattern, _ in rules]
    assert [x for x in patterns if not re.search(x, texts, re.MULTILINE)] == []
