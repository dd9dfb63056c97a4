import collections
import math

import pytest

from firstlight.trees import leaves, map_leaves, same_value

Pair = collections.namedtuple("Pair", "left right")


class Row(list):
    pass


class Text(bytes):
    pass


def test_leaves_come_in_order_from_any_depth_of_sequences():
    tree = (b"a", 1, [None, (b"b", Pair(Text(b"c"), 2.0))], Row([b"d"]))
    assert leaves(tree, bytes) == [b"a", b"b", b"c", b"d"]
    assert leaves(b"a", bytes) == [b"a"]
    assert leaves(None, bytes) == []


def test_leaves_do_not_come_from_dicts_slices_or_other_leaves():
    assert leaves([{"key": b"a"}, slice(b"b")], bytes) == []
    assert leaves([Pair(b"a", 1), b"b"], (Pair, bytes)) == [Pair(b"a", 1), b"b"]


def test_mapping_copies_the_containers_and_converts_the_leaves():
    tree = (b"a", [1, {b"key": Text(b"b")}], slice(b"c", None))
    assert map_leaves(tree, bytes, bytes.upper) == (b"A", [1, {b"key": b"B"}], slice(b"C", None))
    assert tree == (b"a", [1, {b"key": b"b"}], slice(b"c", None))
    assert map_leaves([Pair(1, 2), b"abc"], (Pair, bytes), len) == [2, 3]


def test_mapping_keeps_a_subclass_only_if_it_is_an_unchanged_tuple():
    unchanged = Pair(1, 2)
    mapped = map_leaves([unchanged, Pair(b"a", 2), Row([1])], bytes, bytes.upper)
    assert mapped == [(1, 2), (b"A", 2), [1]]
    assert list(map(type, mapped)) == [Pair, tuple, list]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1, 1.0),
        (1, True),
        (0.0, -0.0),
        ((1,), [1]),
        ([1], [1, 2]),
        (slice(1), slice(1.0)),
        ({}, {}),
    ],
)
def test_values_that_a_program_can_tell_apart_differ(first, second):
    assert not same_value(first, second)
    assert not same_value([first], [second])


def test_equal_constants_are_the_same_even_with_nan():
    def make():
        return [math.inf - math.inf, (10**30, "text".upper()), range(3), frozenset([2.5])]

    assert same_value(make(), make())
