"""Another thread writes, while a replay's graph runs, to state that the call reads and writes."""

import types

import pytest
import torch
from interpreter.harness import another_thread  # noqa: F401

import firstlight
from firstlight.runtime.replay import Replay


def flush(state, x):
    state.total, state.pending = state.total + state.pending, 0
    return x * 2


def scale_by_pending(state, x):
    scale, state.pending = state.pending, 0
    return x * scale


def every_seventh(state, x):
    state.pending += 1
    if state.pending % 7 == 0:
        state.total += 1
    return x * 2


@pytest.mark.parametrize(
    ("program", "eager_calls"), [(flush, 0), (scale_by_pending, 1), (every_seventh, 1)]
)
def test_a_write_during_the_graph_is_not_lost(program, eager_calls, monkeypatch):
    compiled, compute = firstlight.compile(program), Replay.compute
    for n in range(1, 5):
        compiled(types.SimpleNamespace(total=n, pending=n), torch.ones(3))
    state, expected = (types.SimpleNamespace(total=10, pending=n) for n in (2, 6))
    replays = []

    def compute_and_write(replay, *match):
        replays.append(replay)
        state.pending += 4
        return compute(replay, *match)

    monkeypatch.setattr(Replay, "compute", compute_and_write)
    x, before = torch.arange(3.0), firstlight.stats().eager_calls
    assert torch.equal(compiled(state, x), program(expected, x))
    assert state == expected
    assert [replay.program.program.kernels > 0 for replay in replays] == [True]
    assert firstlight.stats().eager_calls - before == eager_calls
    assert ("another thread" in str(firstlight.explain(compiled))) == bool(eager_calls)
