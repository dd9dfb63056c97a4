"""What a loop frees, changes or looks up around a graph break is as in eager."""

import copy
import gc
import itertools

import pytest
import torch
from graph_breaks import pause
from public import running_kernels
from side_by_side import assert_same, observed

import firstlight


def without_grad():
    with torch.no_grad():
        yield from range(9)


def zip_ends_first(x, stop):
    for _ in zip(range(stop), without_grad(), strict=False):
        pause()
    return x.sin()


def islice_ends_first(x, stop):
    for _ in itertools.islice(without_grad(), stop):
        pause()
    return x.sin()


def outer_generator_leaves(x, stop):
    def outer():
        for index in without_grad():
            if index == stop:
                break
            yield index
        yield x.cos()

    for last in outer():  # noqa: B007
        pause()
    return last.sin()


def callee_returns(x, stop):
    def find():
        for index in without_grad():
            pause()
            if index == stop:
                return

    find()
    return x.sin()


def variable_is_rebound(x, stop):
    source = without_grad()
    pause()
    x = x + next(source)
    source = stop
    return x.sin() * source


def variable_dies_with_its_frame(x, stop):
    def start():
        source = without_grad()
        next(source)
        pause()

    start()
    return x.sin()


class Batches:
    def __init__(self):
        self.source = without_grad()

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.source)


def holder_is_dropped(x, stop):
    for index in Batches():
        pause()
        if index == stop:
            break
    return x.sin()


def container_lets_go(x, stop):
    sources = [without_grad()]
    x = x.cos() + stop
    next(sources[0])
    pause()
    sources.clear()
    return x.sin()


def exception_leaves(x, stop):
    try:
        for index in without_grad():
            pause()
            if index == stop:
                raise KeyError
    except KeyError:
        x = x.cos()
    return x.sin()


def handler_drops_it(x, stop):
    source = without_grad()
    x = x.cos() + stop
    next(source)
    pause()
    try:
        raise KeyError
    except KeyError:
        source = None
        x = x.cos()
    return x.sin()


def handler_empties_its_list(x, stop):
    sources = [without_grad()]
    x = x.cos() + stop
    next(sources[0])
    pause()
    try:
        x = x * {}[0]
    except KeyError:
        sources.clear()
        x = x.cos()
    return x.sin()


class Stops:
    def __iter__(self):
        raise StopIteration


def chained_source_stops_at_once(x, stop):
    for factor in itertools.chain(range(stop + 1), Stops(), [7]):
        pause()
        x = x.sin() * factor
    for factor in itertools.chain.from_iterable([[2], Stops(), [7]]):
        x = x.sin() * factor
    return x


def list_shrinks_under_reversed(x, stop):
    factors = list(range(2, 8))
    for factor in reversed(factors):
        del factors[-stop:]
        pause()
        del factors[-1:]
        x = x.sin() * factor
    return x


def list_is_emptied_and_refilled(x, stop):
    factors, rounds = [2, 3, 4], 0
    for factor in factors:
        factors.clear()
        pause()
        x, rounds = x.sin() * factor, rounds + 1
        if rounds <= stop:
            factors += [5, 6, 7]
    return x


def second_source_cannot_be_followed(x, stop):
    factors = list(range(stop + 5))
    for index, factor in zip((i for i in range(9)), reversed(factors), strict=False):
        pause()
        factors[0] = index
        x = x.sin() * index + factor
    return x


def first_source_has_effects(x, stop):
    factors, seen = list(range(stop + 5)), []
    for _, factor in zip(map(lambda i: seen.append(i), "abc"), reversed(factors), strict=False):  # noqa: C417
        pause()
        factors[0] = 1
        x = x.sin() * len(seen) + factor
    return x


def keys_are_sometimes_equal(x, stop):
    values = {0: x, 1: x * 2, 2: x * 3, 3: x * 4}
    for written, read in [(0, 1), (1, 2), (1, 1), (stop, 2), (2, stop)]:
        pause()
        values[written] = values[read].sin()
        x = x + values[read]
    return x


def iterator_is_copied(x, stop):
    source = enumerate({2: 0, 3: 0, stop + 3: 0})
    next(source)
    pause()
    for index, key in [*copy.deepcopy(source), *source]:
        x = x.sin() * index + key
    return x


DROPS = [
    *(zip_ends_first, islice_ends_first, outer_generator_leaves, callee_returns),
    *(variable_is_rebound, variable_dies_with_its_frame, exception_leaves),
    *(holder_is_dropped, container_lets_go, handler_drops_it, handler_empties_its_list),
]
CHANGES = [
    *(list_shrinks_under_reversed, list_is_emptied_and_refilled),
    *(keys_are_sometimes_equal, iterator_is_copied, second_source_cannot_be_followed),
    *(first_source_has_effects, chained_source_stops_at_once),
]


@pytest.fixture(autouse=True)
def without_the_collector():
    """A generator must end with its last reference, and not when a cycle happens to be found."""
    gc.disable()
    yield
    gc.enable()


def step(run, stop, x):
    x = x.clone().requires_grad_()
    out = run(x, stop)
    if out.requires_grad:
        out.sum().backward()
    return observed([out, x.grad, torch.is_grad_enabled()])


def compare(compiled, fn, stops):
    for stop in stops:
        x = torch.randn(4)
        assert_same(step(compiled, stop, x), step(fn, stop, x))


@pytest.mark.parametrize("fn", DROPS + CHANGES)
def test_it_is_as_in_eager(fn):
    compiled = firstlight.compile(fn)
    compare(compiled, fn, [1, 1, 1, 2, 3, 2, 1, 3])
    with running_kernels(2):
        compare(compiled, fn, [2])


@pytest.mark.parametrize("fn", DROPS)
@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
def test_a_region_that_runs_eagerly_frees_a_generator_too(fn):
    compare(firstlight.compile(fn, recompile_limit=1), fn, [1, 1, 1, 2, 3, 2, 1, 3])
