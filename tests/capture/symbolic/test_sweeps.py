"""Quick seeded slices of the sweeps over sizes."""

import random
from collections import Counter

import pytest
import torch
from capture.symbolic import resized_programs, resized_samples

from firstlight.ir.op import aten_op
from firstlight.ops.table import record_of

pytestmark = pytest.mark.filterwarnings("ignore")


def test_random_programs_at_other_sizes():
    assert sum(map(resized_programs.check, range(30)), Counter())["replays"] >= 30


def test_random_programs_at_sizes_of_0_and_1():
    tallies = [resized_programs.check(seed, small=True) for seed in range(30, 50)]
    assert sum(tallies, Counter())["replays"] >= 20


def test_samples_of_ops_at_other_sizes():
    ops = resized_samples.ops()
    names = [name for name in ops if random.Random(name).random() < 0.06]  # stable across versions
    verdicts = Counter(resized_samples.verdict(name, ops[name], 1) for name in names)
    assert verdicts["symbolic"] >= 3 * verdicts["specialized"] and verdicts["symbolic"] >= 20


def test_each_op_with_a_lowering_has_a_shape_rule():
    """An op without a shape rule would specialize its sizes."""
    names = {
        name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if "aten" in name
    }
    missing, lowered = [], 0
    for name in names:
        base, _, overload = name.partition(".")
        op = aten_op(getattr(getattr(torch.ops.aten, base), overload or "default"))
        if record_of(op).lowering and not op.is_composite:
            lowered += 1
            missing += [name] if record_of(op).shape is None else []
    assert lowered > 200 and not missing
