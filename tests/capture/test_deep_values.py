"""The work for a deeply nested or shared value is linear in its distinct parts."""

import os

import pytest
import torch
from helpers import count_work
from outcomes import kernel_replays, reasons

import firstlight
from firstlight.ir.sizes import Algebra, source_of, value_of


def chain(length, leaf, links=1):
    value = None
    for _ in range(length):
        value = (leaf, *[value] * links)
    return value


def length_of(value):
    length = 0
    while value is not None:
        value, length = value[-1], length + 1
    return length


@pytest.mark.parametrize("links", [1, 2])
@pytest.mark.parametrize("leaf", [1, torch.ones(2)], ids=["number", "tensor"])
def test_long_chain_of_tuples_goes_in_and_out(leaf, links):
    f = firstlight.compile(lambda x, old, n: (x * n + old[0], chain(1100, n, links), old))
    for call in range(3):
        x, old = torch.randn(2), chain(1100, leaf, links)
        y, new, same = f(x, old, call + 0.5)
        torch.testing.assert_close(y, x * (call + 0.5) + 1)
        assert (length_of(new), new[-1][0], id(same)) == (1100, call + 0.5, id(old))
    assert kernel_replays(f) == 1


def test_long_chain_of_texts():
    @firstlight.compile
    def f(x, number):
        text = ""
        for _ in range(1100):
            text += f"{number}"
        return x * 2, text

    for number in (0.5, 1.5, 2.5):
        assert f(torch.randn(2), number)[1] == str(number) * 1100
    assert kernel_replays(f) == 1


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize("use", [lambda a, b: a == b, lambda a, b: b in {a: 1}])
def test_what_is_too_deep_to_follow_runs_eagerly(use):
    leaf = object()
    f = firstlight.compile(lambda x, a, b: x + use(a, b))
    for _ in range(3):
        assert f(torch.ones(1), chain(500, leaf), chain(500, leaf)).item() == 2
    assert reasons(f) == {"TOO_MANY_OPS": "a value nests too deeply"}


def test_reason_for_a_recapture_names_a_computed_number_briefly():
    def euler(x, step, steps):
        y = 1.0
        for _ in range(steps):
            y = y + step * y
        return x + 1 if y > 2 else x - 1

    def work(steps):
        firstlight.reset()
        f = firstlight.compile(euler)
        for step in (0.001, 0.002, 0.003):
            assert f(torch.ones(1), step, steps).item() == 0
        assert kernel_replays(f) == 1
        lines = count_work(lambda: f(torch.ones(1), 0.5, steps))
        cause = firstlight.explain(f).graphs[-1].cause
        assert cause == "gt(a number computed from step) is True, was False"
        return lines

    assert work(200) < 2.2 * work(100)


def test_size_with_shared_parts_is_written_and_computed_once():
    def shrink(size):
        for _ in range(60):
            size = size - size // 3 + size // 5
        return size

    size = shrink(Algebra().symbol(10**9, 2, "n"))
    assert len(repr(size)) < 500_000
    for n in (7, 10**12):
        assert value_of(size, [n]) == eval(source_of(size), {"sizes": [n]}) == shrink(n)


def test_sizes_that_ops_nest_stay_symbolic():
    def resample(x):
        for _ in range(12):
            x = torch.cat([x[::2], x[::3], x[::6]])
        return x * 2

    f = firstlight.compile(resample)
    for length in (30, 37, 44, 51):
        x = torch.randn(length)
        torch.testing.assert_close(f(x), resample(x))
    assert kernel_replays(f) == 2


def test_polynomial_of_a_size_stops_growing():
    def scramble(x):
        n = len(x)
        for _ in range(30):
            n = (n * n + 1) % 11
        return x * n

    f = firstlight.compile(scramble)
    for length in (30, 37, 37):
        x = torch.randn(length)
        torch.testing.assert_close(f(x), scramble(x))
    assert kernel_replays(f) == 1


def test_rest_of_the_call_compiles_after_a_graph_break_that_raises(tmp_path):
    def exists(path):
        try:
            return bool((lambda: os.stat(path))())
        except OSError:
            return False

    f = firstlight.compile(lambda x, path: (x + exists(path)).sin() * 2)
    for _ in range(3):
        x = torch.randn(4)
        torch.testing.assert_close(f(x, str(tmp_path / "absent")), x.sin() * 2)
    assert kernel_replays(f) == 2
    assert reasons(f) == {"OPAQUE_CALL": "posix.stat cannot be recorded"}
