"""Sets that outlive a call, and constants that are too long to print or too shared to walk."""

import random

import pytest
from interpreter.comparison import EverythingVaries
from interpreter.harness import Compiled


def changed_afterwards(items):
    first = set(items)
    result = first - {items[0]}
    first.clear()
    return result


def changed_in_place(items):
    result = set(items[:7])
    result.discard(items[0])
    result -= {items[1], items[2]}
    result.add(items[7])
    result |= {items[8], items[1]}
    return result


@pytest.mark.parametrize(
    "make",
    [
        lambda items: {*items} - {items[0]},
        lambda items: set(items[:4]) | set(items[2:]),
        lambda items: (set(items) & set(items[3:])) ^ set(items[:2]),
        lambda items: set(items[:5]).union(items[3:]).copy(),
        lambda items: set(frozenset(items)),
        lambda items: set(dict.fromkeys(items)),
        lambda items: frozenset(dict.fromkeys(items)),
        lambda items: dict.fromkeys(items).keys() - {items[0]},
        changed_afterwards,
        changed_in_place,
    ],
)
def test_rebuilt_set_has_eagers_order(make):
    for seed in range(20):
        items, compiled = random.Random(seed).sample(range(1000), 9), Compiled(make)
        assert [list(compiled(items)) for _ in range(2)] == [list(make(items))] * 2
        assert compiled.replays == 1


def test_set_that_changes_after_it_is_made_is_rebuilt_as_it_ends():
    def program(old):
        result = old | {3}
        result.discard(1)
        old.add(4)
        return result, old | {5}

    compiled = Compiled(program)
    assert [compiled({1, 2}) for _ in range(2)] == [({2, 3}, {1, 2, 4, 5})] * 2
    assert compiled.replays == 1


def test_integers_that_are_too_long_to_print():
    huge = 10**5000
    compiled = Compiled(lambda n, span: (n + span.start) % 7, EverythingVaries())
    for n in range(3):
        assert compiled(n, range(10**5000, 0)) == (n + huge) % 7
    assert (compiled.refusals, compiled.replays) == ([], 2)


def test_slices_that_share_their_parts():
    value = 1
    for _ in range(60):
        value = slice(value, value)
    compiled = Compiled(lambda value: value.start)
    assert all(compiled(value) is value.start for _ in range(2))
    assert compiled.replays == 1
