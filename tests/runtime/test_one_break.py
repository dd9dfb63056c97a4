"""A graph break inside a loop or a context causes no others, and iterations share their regions."""

import collections
import contextlib
import contextvars
import itertools as it
import operator

import pytest
import torch
from graph_breaks import break_reasons, pause
from public import counting, running_kernels
from side_by_side import assert_same, observed
from torch import nn

import firstlight

COUNT = 10


def check(fn, layers=None, most_captures=8):
    """Trains beside eager. Once settled, only `pause` breaks and kernels run both ways."""
    compiled = firstlight.compile(fn)

    def step(run, x):
        x = x.clone().requires_grad_()
        out = run(x)
        out.sum().backward()
        gradients = [p.grad for p in layers.parameters()] if layers else []
        seen = observed([out, x.grad, gradients])
        if layers:
            layers.zero_grad()
        return seen

    with counting() as warming:
        for _ in range(3):
            x = torch.randn(2, 4)
            assert_same(step(compiled, x), step(fn, x))
    with counting() as settled, running_kernels(2):
        x = torch.randn(2, 4)
        assert_same(step(compiled, x), step(fn, x))
    assert break_reasons(compiled) == {"DISABLED"}
    assert (settled.captures, warming.captures <= most_captures) == (0, True), warming


def nested(layers):
    yield layers[0]
    yield from (layer for layer in layers[1:-1])
    yield from [layers[-1]]


def guarded(layers):
    try:
        yield from layers
    finally:
        layers.closed = True


def ordered(layers):
    return collections.OrderedDict(layers.named_children())


LOOPS = {
    "enumerate": lambda m: enumerate(m),
    "enumerate_from": lambda m: enumerate(list(m), 300),
    "zip": lambda m: zip(range(COUNT), m, strict=True),
    "enumerate_zip": lambda m: ((i, b) for i, (a, b) in enumerate(zip(m, m, strict=False))),
    "index": lambda m: ((i, m[i]) for i in range(len(m))),
    "reversed_modules": lambda m: enumerate(reversed(m)),
    "reversed_list": lambda m: zip(reversed(range(COUNT)), reversed(list(m)), strict=False),
    "dict_items": lambda m: dict(enumerate(m)).items(),
    "reversed_items": lambda m: reversed(dict(enumerate(m)).items()),
    "ordered_values": lambda m: enumerate(ordered(m).values()),
    "ordered_items": lambda m: map(lambda pair: (1, pair[1]), ordered(m).items()),  # noqa: C417
    "filter": lambda m: enumerate(filter(lambda layer: layer.training, m)),
    "generator": lambda m: enumerate(nested(m)),
    "generator_in_try": lambda m: enumerate(guarded(m)),
    "children": lambda m: enumerate(m.children()),
}


def make_layers():
    return nn.ModuleList(nn.Linear(4, 4) for _ in range(COUNT))


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_goes_on_after_a_break(name):
    layers, pairs = make_layers(), LOOPS[name]

    def fn(x):
        for index, layer in pairs(layers):
            x = layer(x).tanh()
            pause()
            x = x + index / 300
        return x

    check(fn, layers)


ITERTOOLS = """
it.chain(m[:3], m[3:])
it.chain(*[m[:3], m[3:]])
it.chain.from_iterable([m[:3], m[3:]])
it.islice(m, 1, None, 2)
it.islice(it.cycle(m[:3]), 8)
it.repeat(m[0], 8)
map(operator.itemgetter(1), zip(it.count(), m))
map(operator.itemgetter(1), it.pairwise(m))
map(operator.itemgetter(0), it.zip_longest(m, range(3), fillvalue=0))
map(operator.itemgetter(1), it.product(m[:3], repeat=2))
it.compress(m, it.cycle([1, 0]))
it.accumulate(m, lambda a, b: b)
it.starmap(lambda i, layer: layer, enumerate(m))
it.takewhile(lambda layer: layer.training, m)
it.dropwhile(lambda layer: not layer.training, m)
it.filterfalse(lambda layer: not layer.training, m)
"""


def function_of(source, **names):
    names |= {"it": it, "operator": operator, "pause": pause}
    exec(source, names)
    return names["fn"]


@pytest.mark.parametrize("source", ITERTOOLS.strip().splitlines())
def test_a_loop_over_itertools_goes_on_after_a_break(source):
    layers = make_layers()
    body = f"def fn(x):\n for layer in {source}:\n  x = layer(x).tanh()\n  pause()\n return x"
    check(function_of(body, m=layers), layers, most_captures=10)


def test_an_iterator_that_the_program_can_see_keeps_its_type():
    def fn():
        seen = []
        for part in zip([it.count()], it.repeat(it.chain()), strict=False):
            pause()
            seen += map(type, part)
        for _ in (named := it.chain("ab")):
            pause()
        return [*seen, type(named)]

    compiled = firstlight.compile(fn)
    assert [compiled() for _ in range(3)] == [fn()] * 3


def test_next_of_a_variable_and_a_long_loop_after_a_break():
    layers = make_layers()

    def fn(x):
        source = iter(layers)
        x = next(source)(x)
        pause()
        x = next(source)(x)
        for index in range(40):
            if index == 1:
                pause()
            x = x.sin()
        return sum(layer(x) for layer in source)

    check(fn, layers)


def test_a_stack_of_skip_connections_grows_and_shrinks_across_breaks():
    layers = make_layers()

    def fn(x):
        skips = []
        for layer in layers:
            skips.append(x := layer(x).tanh())
            pause()
        for layer in layers:
            x = layer(x + skips.pop()).tanh()
            pause()
        return x * (len(skips) + 1)

    check(fn, layers)


STATE = contextvars.ContextVar("state", default=1.0)


@contextlib.contextmanager
def scaled(factor):
    token = STATE.set(factor)
    try:
        yield factor
    finally:
        STATE.reset(token)


@contextlib.contextmanager
def stacked():
    with contextlib.ExitStack() as stack:
        stack.enter_context(scaled(2.0))
        stack.enter_context(scaled(3.0))
        stack.callback(len, ())
        yield


CONTEXTS = {
    "no_grad": torch.no_grad,
    "enable_grad": torch.enable_grad,
    "autocast": lambda: torch.autocast("cpu"),
    "record_function": lambda: torch.profiler.record_function("block"),
    "nullcontext": contextlib.nullcontext,
    "suppress": lambda: contextlib.suppress(KeyError),
    "contextmanager": lambda: scaled(0.5),
    "exit_stack": stacked,
}


@pytest.mark.parametrize("name", CONTEXTS)
def test_a_context_is_left_after_a_break(name):
    context = CONTEXTS[name]

    def fn(x):
        for _ in range(3):
            y = x.cos()
            with context():
                z = y.sin() * STATE.get()
                pause()
                z = z.tanh() * STATE.get()
            x = x * STATE.get() + z
        return x

    check(fn)
    assert STATE.get() == 1.0


def test_a_token_that_cannot_reset_raises_as_in_eager():
    compiled = firstlight.compile(lambda token: STATE.reset(token))
    for _ in range(3):
        compiled(used := STATE.set(5.0))
        assert STATE.get() == 1.0
    with pytest.raises(RuntimeError, match="already been used"):
        compiled(used)
    with pytest.raises(ValueError, match="different Context"):
        compiled(contextvars.Context().run(STATE.set, 5.0))


def test_a_loop_that_ends_early_closes_its_generator_at_once():
    def without_grad(values):
        with torch.no_grad():
            yield from values

    def fn(x):
        for index in without_grad(range(5)):
            pause()
            if index == 2:
                break
        return x.sin()

    compiled = firstlight.compile(fn)
    assert all(compiled(torch.ones(2, requires_grad=True)).requires_grad for _ in range(4))
