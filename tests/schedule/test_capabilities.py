"""The schedule follows the Capabilities that it is given, and no tuning of its own."""

from collections import Counter

import pytest
import torch
from helpers import trace
from torch.nn import functional

from firstlight.backends.cpu.capabilities import CAPABILITIES
from firstlight.diagnostics import Phases
from firstlight.schedule.blocks import schedule
from firstlight.schedule.steps import Call, LoopNest


def scheduled(graph, **changes):
    return schedule(graph, CAPABILITIES._replace(**changes), lambda _: False, Phases())


def counts(result):
    kinds = Counter(map(type, result.steps))
    return kinds[LoopNest], kinds[Call]


@pytest.mark.parametrize(
    ("fn", "changes", "expected"),
    [
        (lambda x: x.sin().cos(), {"dtypes": frozenset({torch.float64})}, (0, 2)),
        (lambda x: x.sin().cos(), {"device": torch.device("meta")}, (0, 2)),
        (lambda x: (x.sin(), x.cos()), {"max_kernel_stores": 1}, (2, 0)),
        (lambda x: x.amax(), {"long_reduction": 64}, (2, 0)),
        (lambda x: functional.avg_pool2d(x, 2), {"max_pooling_taps": 3}, (0, 1)),
    ],
    ids=["dtypes", "device", "fusion", "split reduction", "lowering"],
)
def test_another_record_changes_the_schedule(fn, changes, expected):
    graph = trace(fn, torch.randn(4, 16, 16))
    assert counts(scheduled(graph)) == (1, 0)
    assert counts(scheduled(graph, **changes)) == expected


def test_blocks_are_shared_only_under_equal_records():
    graph = trace(lambda x: ((x @ x).erf() @ x).cos() @ x, torch.randn(9, 9))
    first = scheduled(graph)
    assert first.shared and scheduled(graph).shared == first.shared
    assert scheduled(graph, cheap_cost=0).shared.isdisjoint(first.shared)
