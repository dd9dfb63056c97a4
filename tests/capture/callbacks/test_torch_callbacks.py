"""Python that torch's C++ calls: a subclass's dispatch, and the kernel of a custom op."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import itertools
import os
import random
import threading
import types
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from outcomes import assert_same, snapshot
from public import counting
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

import firstlight

pytestmark = pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
aten = torch.ops.aten
_names = (f"callbacks::op{i}" for i in itertools.count())
SCALE = 1.0


def wrapper_class(scale):
    """Return a wrapper subclass whose ops see the inner tensor times `scale(wrapper, op)`."""

    class Scaled(Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def __new__(cls, inner, context=None):
            return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

        def __init__(self, inner, context=None):
            self.inner, self.context = inner, context

        def __tensor_flatten__(self):
            return ["inner"], self.context

        @classmethod
        def __tensor_unflatten__(cls, parts, context, shape, strides):
            return cls(parts["inner"], context)

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            if op in (aten.t.default, aten.detach.default):
                result = cls(op(args[0].inner), args[0].context)
                return return_and_correct_aliasing(op, args, kwargs, result)
            return op(*tree_map_only(cls, lambda x: x.inner * scale(x, op), args), **kwargs or {})

    return Scaled


def causes(compiled):
    report = firstlight.explain(compiled)
    found = [*report.fallbacks, *[graph.split for graph in report.graphs if graph.split]]
    return " ".join(cause.detail for cause in found)


def compare(scenario, cause=None):
    """Compare what `scenario(compile)` yields with eager. With no cause, no graph may break."""
    made = []

    def compile(function):
        made.append(firstlight.compile(function, fullgraph=cause is None))
        return made[-1]

    seen = []
    for wrap in (lambda function: function, compile):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        with counting() as counts:
            seen.append([snapshot(value) for value in scenario(wrap)])
    assert_same(seen[1], seen[0])
    assert counts.replays > 0 if cause is None else cause in causes(made[0])


@dataclasses.dataclass
class Config:
    scale: float = 1.0


class Slotted:
    __slots__ = ("scale",)


class Precision(enum.Enum):
    LOW, HIGH = 1.0, 2.0


def setter(owner):
    return lambda value: setattr(owner, "scale", value)


def in_a_global():
    return lambda *_: SCALE, lambda value: globals().update(SCALE=value)


def in_a_cell():
    scale = None

    def put(value):
        nonlocal scale
        scale = value

    return lambda *_: scale, put


def in_a_dict():
    settings = {"nested": [{}]}
    return lambda *_: settings["nested"][0]["scale"], lambda x: settings["nested"][0].update(
        scale=x
    )


def in_an_object(make):
    def place():
        owner = make()
        find = lambda: owner  # noqa: E731
        return lambda *_: find().scale, setter(owner)

    return place


def by_a_computed_name():
    owner, prefix = types.ModuleType("settings"), "sca"
    return lambda *_: getattr(owner, prefix + "le"), setter(owner)


def in_a_default():
    def scale(wrapper, op, held=[None]):  # noqa: B006
        return held[0]

    return scale, lambda value: scale.__defaults__[0].__setitem__(0, value)


def in_a_table_of_functions():
    table, functions = {}, {1.0: lambda: 1.0, 2.0: lambda: 2.0}
    return lambda _, op: table[op](), lambda x: table.update({aten.mm.default: functions[x]})


def in_an_enum():
    held = types.SimpleNamespace()
    return lambda *_: 1.0 + (held.scale is Precision.HIGH), lambda x: setter(held)(Precision(x))


def on_a_function():
    def scale(*_):
        return scale.scale

    return scale, setter(scale)


def in_a_tensor():
    scale = torch.zeros(())
    return lambda *_: scale, scale.fill_


PLACES = {
    **{place.__name__: place for place in (in_a_global, in_a_cell, in_a_dict, in_a_default)},
    **{place.__name__: place for place in (by_a_computed_name, in_a_table_of_functions)},
    **{place.__name__: place for place in (in_an_enum, on_a_function, in_a_tensor)},
    "dataclass": in_an_object(Config),
    "slot": in_an_object(Slotted),
    "class": in_an_object(lambda: type("Settings", (), {})),
    "module": in_an_object(lambda: types.ModuleType("settings")),
}
VALUES = (1.0, 1.0, 1.0, 2.0, 2.0, 1.0)


def evaluating(read, put):
    def scenario(compile):
        weight = wrapper_class(read)(torch.randn(4, 4))
        f = compile(lambda x: torch.mm(x.sin(), weight).cos())
        for value in VALUES:
            put(value)
            yield f(torch.randn(2, 4))

    return scenario


@pytest.mark.parametrize("place", PLACES)
def test_what_a_dispatch_reads_is_guarded(place):
    compare(evaluating(*PLACES[place]()))


def test_state_that_no_guard_can_see(monkeypatch):
    variable, local = contextvars.ContextVar("scale"), threading.local()
    compare(evaluating(lambda *_: variable.get(), variable.set), "uses variable")
    compare(evaluating(lambda *_: local.scale, setter(local)), "uses local")
    put = lambda value: monkeypatch.setenv("SCALE", str(value))  # noqa: E731
    compare(evaluating(lambda *_: float(os.environ["SCALE"]), put), "uses os")
    compare(evaluating(lambda *_: random.random(), float), "uses random")
    cached = functools.cache(lambda: SCALE)
    forget = lambda value: (in_a_global()[1](value), cached.cache_clear(), cached())  # noqa: E731
    compare(evaluating(lambda *_: cached(), forget), "uses the cache of cached")
    compare(evaluating(lambda *_: np.random.rand(), float), "uses rand")


def test_a_dispatch_that_reads_memory_directly():
    def scenario(compile):
        kind = wrapper_class(lambda wrapper, _: wrapper.inner.tolist()[0][0])
        f = compile(lambda x: torch.mm(x, x).cos())
        yield [f(kind(torch.randn(2, 2))) for _ in range(4)]

    compare(scenario, "uses tolist")


@pytest.mark.parametrize("where", ["attribute", "context", "class"])
def test_what_a_wrapper_holds_besides_its_tensors(where):
    def scenario(compile):
        kind = wrapper_class(lambda x, _: x.context.scale if where == "context" else x.scale)
        weight = kind(torch.randn(4, 4), Config())
        f = compile(lambda x: torch.mm(x, weight).cos())
        for value in VALUES:
            {"attribute": weight, "context": weight.context, "class": kind}[where].scale = value
            yield f(torch.randn(2, 4))

    compare(scenario)


def test_a_setting_that_the_call_makes():
    def scenario(compile):
        config = Config()
        weight = wrapper_class(lambda *_: config.scale)(torch.randn(4, 4))

        @contextlib.contextmanager
        def scaled(scale):
            before, config.scale = config.scale, scale
            yield
            config.scale = before

        @compile
        def f(x, scale):
            with scaled(scale):
                y = torch.mm(x, weight)
            return torch.mm(y, weight)

        for outer, inner in ((1.0, 2.0), (1.0, 2.0), (1.0, 3.0), (1.0, 4.0), (5.0, 4.0)):
            config.scale = outer
            yield f(torch.randn(2, 4), inner)

    compare(scenario)


@pytest.mark.parametrize("effect", ["list", "counter", "class", "instance", "print", "warning"])
def test_a_dispatch_with_an_effect_runs_each_time(effect, capsys):
    def scenario(compile):
        log, counter = [], Counter()

        def scale(wrapper, op):
            if effect == "list":
                log.append(str(op))
            elif effect == "counter":
                counter[str(op)] += 1
            elif effect == "class":
                type(wrapper).uses += 1
            elif effect == "instance":
                wrapper.uses += 1
            elif effect == "print":
                print(op)
            else:
                warnings.warn("slow", stacklevel=1)
            return 2.0

        kind = wrapper_class(scale)
        kind.uses, weight = 0, kind(torch.randn(4, 4))
        f = compile(lambda x: torch.mm(x.sin(), weight).cos())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield [f(torch.randn(2, 4)) for _ in range(4)]
        yield log, dict(counter), weight.uses, capsys.readouterr().out
        yield sum(str(x.message) == "slow" for x in caught)

    compare(scenario, "the dispatch of Scaled")


def training(scale, before_backward=lambda step: None, before_forward=lambda: None):
    def scenario(compile):
        weight = wrapper_class(scale)(torch.randn(4, 4))
        f = compile(lambda x: torch.mm(x.sin(), weight).cos())
        for step in range(5):
            before_forward()
            out = f(x := torch.randn(2, 4, requires_grad=True))
            before_backward(step)
            yield out.detach(), torch.autograd.grad(out.sum(), x)

    return scenario


@pytest.mark.parametrize("place", ["in_a_global", "in_a_dict", "dataclass", "class"])
def test_a_setting_that_holds_trains_compiled(place):
    read, put = PLACES[place]()
    put(2.0)
    with counting() as counts:
        compare(training(read))
    assert (counts.replays, counts.eager_calls) == (2 * 4, 0)


@pytest.mark.falls_back("EAGER_BACKWARD")
@pytest.mark.parametrize("place", [name for name in PLACES if name != "in_a_tensor"])
def test_a_setting_that_changes_before_the_backward(place):
    read, put = PLACES[place]()
    with counting() as counts:
        compare(training(read, lambda step: put(VALUES[step]), lambda: put(1.0)))
    assert counts.eager_calls == 2


@pytest.mark.falls_back("EAGER_BACKWARD")
def test_a_setting_that_only_the_backward_reads():
    config = Config()

    def scale(wrapper, op):
        if wrapper.stride(0) == 1:  # Only the backward transposes the weight.
            return config.scale
        return 1.0

    compare(training(scale, setter(config), lambda: setter(config)(0)))


def test_a_tensor_or_an_unlisted_attribute_that_changes_before_the_backward():
    read, put = in_a_tensor()
    compare(training(read, put, lambda: put(1)), "may change before the backward")

    def scenario(compile):
        weight = wrapper_class(lambda x, _: getattr(x, "scale", 1))(torch.randn(4, 4))
        f = compile(lambda x: torch.mm(weight, x).cos())
        for step in range(4):
            weight.scale = 3
            out = f(x := torch.randn(4, 2, requires_grad=True))
            weight.scale = step
            yield out.detach(), torch.autograd.grad(out.sum(), x)

    compare(scenario, "reads scale, which may change before the backward")


@pytest.mark.falls_back("EAGER_BACKWARD")
@pytest.mark.parametrize("name", ["inner", "context"])
@pytest.mark.parametrize("matmul", [torch.mm, torch.nn.functional.linear])
def test_a_wrapper_that_changes_before_the_backward(matmul, name):
    """Eager saves the wrapper for `mm`, but a transposed one for `linear`."""

    def scenario(compile):
        kind = wrapper_class(lambda x, _: x.context)
        f = compile(lambda x, weight: matmul(x, weight).cos())
        for step in range(5):
            weight = kind(torch.randn(4, 4), 1.0)
            out = f(x := torch.randn(2, 4, requires_grad=True), weight)
            if step > 1:
                setattr(weight, name, torch.randn(4, 4) if name == "inner" else 3.0)
            yield out.detach(), torch.autograd.grad(out.sum(), x)

    compare(scenario)


@pytest.mark.parametrize("effect", ["list", "cell"])
def test_an_effect_that_only_the_backward_has(effect):
    log, count = [], 0

    def scale(wrapper, op):
        nonlocal count
        if wrapper.stride(0) == 1 and effect == "list":
            log.append(op)
        elif wrapper.stride(0) == 1:
            count += 1
        return 1.0

    compare(training(scale), "in the backward")
    assert len(log) + count == 2 * 5


def library(source):
    module = types.ModuleType("library")
    exec(source, vars(module))
    return module


def calling(module):
    def kernel(x: Tensor) -> Tensor:
        return module.apply(x)

    return torch.library.custom_op(next(_names), kernel, mutates_args=())


IMPURE = {
    "a random number": "import random\ndef apply(x): return x + random.random()",
    "an import inside": "def apply(x):\n import random\n return x + random.random()",
    "a global": "n = 0\ndef apply(x):\n global n\n n += 1\n return x + n",
    "a default": "def apply(x, seen=[]):\n seen.append(1)\n return x + len(seen)",
    "an object": "class C:\n n = 0\n def step(self):\n  self.n += 1\n  return self.n\n"
    "c = C()\ndef apply(x): return x + c.step()",
    "an iterator": "steps = iter(range(99))\ndef apply(x): return x + next(steps)",
    "a tensor": "import torch\nn = torch.zeros(())\ndef apply(x): return x + n.add_(1)",
    "a generator": "import torch\ng = torch.Generator().manual_seed(0)\n"
    "def apply(x): return x + torch.rand((), generator=g)",
    "a rare branch": "seen = []\ndef apply(x):\n if x < 0: seen.append(1)\n return x - len(seen)",
}


@pytest.mark.parametrize("name", IMPURE)
def test_an_effect_in_another_package_happens_once(name):
    def scenario(compile):
        op = calling(library(IMPURE[name]))

        @compile
        def f(x):
            y = op(x)
            return y * 2 if y > 0 else y

        yield [f(torch.tensor(x)) for x in (99.0, 99.0, 99.0, -99.0, 99.0, -99.0)]

    compare(scenario, "may have effects")


@pytest.mark.parametrize("is_in_the_call", [False, True])
def test_a_setting_of_another_package(is_in_the_call):
    def scenario(compile):
        module = library("config = {'scale': 1.0}\ndef apply(x): return x * config['scale']")
        op = calling(module)

        @compile
        def f(x):
            if is_in_the_call:
                module.config["scale"] = 3.0
            return op(x) + 1

        for module.config["scale"] in VALUES:
            yield f(torch.randn(4))

    compare(scenario, "may read what the call has changed" if is_in_the_call else None)


def test_an_effect_in_a_function_that_the_capture_does_not_call():
    def scenario(compile):
        log = []

        def complain():
            log.append("negative")

        def kernel(x: Tensor) -> Tensor:
            if x < 0:
                complain()
            return x.clone()

        op = torch.library.custom_op(next(_names), kernel, mutates_args=())
        f = compile(lambda x: x * 2 if op(x) > 0 else x)
        yield [f(torch.tensor(x)) for x in (1.0, 1.0, 1.0, -1.0, 1.0)], log

    compare(scenario, "uses log")


def test_state_that_is_bound_to_a_kernel():
    def scenario(compile):
        def kernel(config, x):
            return x * config.scale

        name, config = next(_names), Config()
        torch.library.define(name, "(Tensor x) -> Tensor")
        torch.library.impl(name, "cpu", functools.partial(kernel, config))
        op = getattr(torch.ops.callbacks, name.partition("::")[2])

        @compile
        def f(x):
            config.scale = 2.0
            y = op(x + 1)
            config.scale = 1.0
            return y

        yield [f(torch.randn(4)) for _ in range(4)]

    compare(scenario, "uses config")


def test_a_kernel_of_array_functions_stays_in_the_graph():
    def scenario(compile):
        def kernel(x: Tensor) -> Tensor:
            array = np.clip(x.numpy(), -1, 1)
            array = np.stack([np.sort(array), np.cumsum(array, 0)]) / np.linalg.norm(array)
            return torch.from_numpy(array - np.sum(array) + np.mean(array))

        op = torch.library.custom_op(next(_names), kernel, mutates_args=())
        f = compile(lambda x: op(x * 2) + 1)
        yield [f(torch.randn(4)) for _ in range(3)]

    compare(scenario)


@pytest.mark.parametrize("backend", [{}, {"backend": "aten"}], ids=["native", "aten"])
def test_a_result_whose_layout_depends_on_values(backend):
    name = next(_names)
    torch.library.define(name, "(Tensor x) -> Tensor")
    choices = lambda x: (x.clone(), x.t().clone(), x)  # noqa: E731
    torch.library.impl(name, "cpu", lambda x: choices(x)[int(x[0, 0])])
    op = getattr(torch.ops.callbacks, name.partition("::")[2])

    def program(x):
        return op(x).add_(1) * 2

    compiled = firstlight.compile(program, **backend)
    with counting() as counts:
        for choice in (0, 0, 0, 1, 1, 0, 2, 0):
            x = torch.rand(4, 4) + choice
            twin = x.clone()
            assert_same(snapshot([compiled(x), x]), snapshot([program(twin), twin]))
    assert counts.replays >= 4
