"""Sizes stay symbolic through caches that are keyed by them, and the caches behave as in eager."""

import functools
import math

import pytest
import torch
from capture.symbolic.resizing import with_gradients
from public import counting, running_kernels
from side_by_side import assert_same

import firstlight

LENGTHS = (3, 5, 7, 4, 9, 5, 12, 3, 7, 13, 14, 15, 9, 16, 17, 4, 18, 19, 20, 21, 22, 12)


def side_by_side(make, lengths=LENGTHS):
    """`make()` gives a function and one that reports on its state. Each side has its own."""
    (function, state), (eager, eager_state) = make(), make()
    compiled = firstlight.compile(function)
    with counting() as counts:
        for length in lengths:
            seen = []
            for candidate, report in ((compiled, state), (eager, eager_state)):
                torch.manual_seed(length)
                x = torch.randn(2, length, 6, requires_grad=True)
                seen.append([with_gradients(candidate, (x,)), repr(report()), torch.rand(1)])
            assert_same(*seen, f"at {length}")
    return counts


def plan_of(shape, heads):
    """Plans a split into heads, as the libraries for rearranging axes do."""
    batch, length, width = shape
    if width % heads:
        raise ValueError(f"{width} is no multiple of {heads}")
    return [batch, length, heads, width // heads], {"flat": (batch * length, -1)}, shape[:2], None


def split_heads(plan, x):
    split, others, *_ = plan(x.shape, heads=3)
    return x.reshape(split).transpose(1, 2).softmax(2).reshape(others["flat"])


@pytest.mark.parametrize("options", [{}, {"maxsize": None}, {"maxsize": 2}, {"typed": True}])
def test_a_pure_function_is_followed_past_its_cache(options):
    def make():
        plan = functools.lru_cache(**options)(plan_of)
        return lambda x: split_heads(plan, x) + split_heads(plan, x.cos()), plan.cache_info

    with running_kernels(len(LENGTHS)):
        counts = side_by_side(make)
    assert (counts.captures, counts.eager_calls) == (2, 0)


def test_two_keys_that_are_equal_by_chance():
    def make():
        plan = functools.cache(lambda n: [n + 1, 2])

        def function(x):
            first, second = plan(x.shape[1]), plan(5)
            return x.new_ones(first).sum() + x.new_ones(second).sum() + (first is second) + x

        return function, plan.cache_info

    side_by_side(make, (3, 5, 7, 5, 3, 7))


def test_effects_happen_once_for_each_miss():
    def make():
        seen = []

        @functools.cache
        def double(n):
            seen.append(n)
            return 2 * n

        return lambda x: x * double(x.shape[1]), lambda: seen

    side_by_side(make)


def test_random_numbers_are_drawn_once_for_each_miss():
    def make():
        extra = functools.cache(lambda n: n + int(torch.randint(9, ())))
        return lambda x: x * extra(x.shape[1]), extra.cache_info

    side_by_side(make)


@pytest.mark.parametrize("where", ["inside", "returned", "stored"])
def test_a_result_that_is_changed_stays_changed(where):
    def make():
        plan, kept = functools.cache(lambda n: [n, 1]), []

        def function(x):
            sizes = plan(x.shape[1])
            result = x * sizes[0] * sizes[1]
            if where == "inside":
                sizes[1] += 1
            elif where == "stored":
                kept.append(sizes)
            return (result, sizes) if where == "returned" else result

        def report():
            for sizes in kept:
                sizes[1] += 1
            return plan.cache_info(), kept

        return function, report

    side_by_side(make)


def test_a_result_that_others_have_changed_is_used_as_it_is():
    def make():
        plan = functools.cache(lambda n: [n, 1])
        plan(9)[1] = 100
        return lambda x: x * math.prod(plan(x.shape[1])), plan.cache_info

    side_by_side(make)


@pytest.mark.parametrize("kind", [tuple, list])
def test_a_result_that_is_compared_by_identity(kind):
    def make():
        plan = functools.cache(lambda n: kind([n, 2]))
        usual, state = plan(7), {"last": None, "changes": 0}

        def function(x):
            is_usual = plan(x.shape[1]) is usual
            if (found := plan(x.shape[1])) is not state["last"]:
                state.update(last=found, changes=state["changes"] + 1)
            return x * is_usual

        return function, lambda: state

    side_by_side(make, (3, 5, 5, 7, 7, 4, 9, 7))


def test_a_tuple_that_outlives_the_call_is_the_caches_own():
    plan = functools.cache(lambda n: (n, 2))
    compiled = firstlight.compile(lambda x: (x.sin(), plan(len(x))))
    for length in (3, 5, 7):
        compiled(torch.ones(length))
    with running_kernels(3):
        assert all(compiled(torch.ones(n))[1] is plan(n) for n in (4, 5, 9))


@pytest.mark.parametrize("lengths", [(3, 5, 7, 9, 4, 9), (3, 9, 5, 7, 9)])
@pytest.mark.parametrize("is_written", [False, True])
def test_a_result_that_is_also_kept_elsewhere(lengths, is_written):
    def make():
        plan = functools.cache(lambda n: [n, 1])
        kept = plan(9)

        def function(x):
            if is_written:
                kept[1] = 5
            result = x * math.prod(plan(x.shape[1])) + kept[0]
            if is_written:
                kept[1] = 1
            return result

        return function, plan.cache_info

    assert side_by_side(make, lengths).eager_calls == 0


def test_results_that_evict_each_other_within_a_call():
    def make():
        plan = functools.lru_cache(1)(lambda n: [n, 2])
        return lambda x: x * sum(plan(x.shape[1] + n)[0] for n in (0, 1, 0)), plan.cache_info

    side_by_side(make, LENGTHS[:6])


def test_a_miss_that_evicts_an_outdated_result():
    def make():
        settings = {"scale": 1}
        scaled = functools.lru_cache(2)(lambda n: n * settings["scale"])

        def outdate():
            info = scaled.cache_info()
            scaled.cache_clear()
            settings["scale"] = 2
            scaled(100), scaled(101)
            settings["scale"] = 1
            return info

        return lambda x: x * scaled(x.shape[1]) + scaled(100), outdate

    side_by_side(make, LENGTHS[:6])


def test_a_result_keeps_the_setting_that_it_was_computed_with():
    def make():
        settings = {"scale": 1}
        scaled = functools.cache(lambda n: n * settings["scale"])

        def report():
            settings["scale"] = 1 + scaled.cache_info().misses // 4
            return scaled.cache_info()

        return lambda x: x * scaled(x.shape[1]), report

    side_by_side(make)


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize("first", [2, 3])
def test_a_setting_that_the_call_itself_changes(first):
    def make():
        settings = {"step": first}
        rest = functools.cache(lambda n: n % settings["step"])

        def function(x):
            settings["step"] = 4
            result = x + rest(x.shape[1])
            settings["step"] = 3
            return result

        return function, lambda: None

    side_by_side(make, (4, 12, 13, 5, 6, 7, 5, 6, 7, 13, 12))


def test_an_error_for_some_sizes():
    plan = functools.cache(lambda n: [n // 2, 2] if n % 2 == 0 else 1 // 0)
    compiled = firstlight.compile(lambda x: x.view(plan(len(x))).sum(0))
    for length in (4, 6, 8):
        assert compiled(torch.ones(length)).tolist() == [length / 2] * 2
    with pytest.raises(ZeroDivisionError):
        compiled(torch.ones(7))


def cached_masks():
    mask = functools.lru_cache(64)(lambda n, dtype: torch.ones(n, n, dtype=dtype).tril())

    def function(x):
        table = mask(x.shape[1], x.dtype)
        return table.mul_(2) @ x  # Later calls see this write.

    return function, mask.cache_info


def masks_in_a_dict(key_of):
    masks = {}

    def function(x):
        if (key := key_of(x)) not in masks:
            masks[key] = torch.ones(x.shape[1], x.shape[1]).tril()
        return masks[key].mul_(2) @ x

    return function, lambda: masks


TENSOR_CACHES = {
    "lru_cache": cached_masks,
    "length": lambda: masks_in_a_dict(lambda x: x.shape[1]),
    "shape": lambda: masks_in_a_dict(lambda x: x.shape),
    "tuple": lambda: masks_in_a_dict(lambda x: (x.shape[1] * 2, x.dtype, "mask")),
}


@pytest.mark.parametrize("name", TENSOR_CACHES)
def test_a_cached_tensor_is_an_input(name):
    with running_kernels(len(LENGTHS)):
        counts = side_by_side(TENSOR_CACHES[name])
    assert counts.captures <= 8 and counts.eager_calls == 0


@pytest.mark.parametrize("other", [lambda n: 5, lambda n: 14 - n, lambda n: n + 1])
def test_keys_of_one_dict_that_meet_in_some_calls(other):
    def make():
        table = {}

        def function(x):
            table[x.shape[1]] = x.detach().sum()
            table[other(x.shape[1])] = x.detach().mean()
            return x * table[x.shape[1]]

        return function, lambda: list(table)

    side_by_side(make, (3, 4, 6, 5, 7, 8, 5, 7, 3))
    side_by_side(make, (3, 5, 7, 4, 6))


def test_a_dict_that_is_also_read_whole():
    def make():
        table = {n: torch.tensor(float(n)) for n in (3, 4, 5, 6)}
        return lambda x: x * table[x.shape[1]] + sum(table.values()), lambda: None

    side_by_side(make, (3, 4, 5, 6, 4))
