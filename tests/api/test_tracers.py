"""Torch's tracers and compilers take a compiled callable as they take the original."""

import copy
import functools
import io

import pytest
import torch
from public import assert_replays, counting
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import firstlight

pytestmark = [
    pytest.mark.filterwarnings("error::firstlight.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated"),
]
OFFSET = torch.nn.functional.softplus


def wave(x):
    return torch.sin(OFFSET(x)) * 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return wave(self.linear(x)) * self.gain


class Caller(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x) + 1


def compiled_in_place(module):
    firstlight.install()
    module.compile(fullgraph=True)
    firstlight.uninstall()
    return module


whole = functools.partial(firstlight.compile, fullgraph=True)
MODELS = {
    "module": lambda compile: compile(Block()),
    "children": lambda compile: nn.Sequential(compile(Block()), compile(nn.Linear(4, 4))),
    "function": lambda compile: Caller(compile(wave)),
    "in place": lambda compile: compiled_in_place(Block()) if compile is whole else Block(),
}
TRACERS = {
    "script": lambda model, x: torch.jit.script(model),
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "fx": lambda model, x: fx.symbolic_trace(model),
    "make_fx": lambda model, x: make_fx(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_tracer_gives_what_it_gives_for_the_original(kind, tracer):
    results = []
    for compile in (lambda target: target, whole):
        torch.manual_seed(0)
        model = MODELS[kind](compile)
        for _ in range(2):
            model(torch.randn(3, 4))
        with counting() as counts:
            traced = TRACERS[tracer](model, torch.randn(3, 4))
        assert not counts.captures
        with torch.no_grad():
            for parameter in traced.parameters():
                parameter.add_(1)
        results.append([traced(torch.randn(3, 4)), traced.state_dict()])
    torch.testing.assert_close(*results)


def test_a_scripted_module_is_saved_without_firstlight_and_the_compiled_one_goes_on():
    compiled, file = whole(Block()), io.BytesIO()
    torch.jit.save(torch.jit.script(compiled), file)
    assert b"firstlight/" not in file.getvalue()
    assert_replays(compiled, torch.jit.load(io.BytesIO(file.getvalue())))


def test_a_function_is_scripted():
    for wrapper in (whole(wave), firstlight.disable(wave)):
        assert torch.jit.script(wrapper).code == torch.jit.script(wave).code


def test_a_modules_own_preparation_for_scripting_is_kept():
    class Replaced(nn.Identity):
        def __prepare_scriptable__(self):
            return nn.ReLU()

    assert torch.jit.script(whole(Replaced()))(-torch.ones(1)).item() == 0


@pytest.mark.parametrize("tracer", ["script", "fx", "export"])
def test_what_a_tracer_has_made_can_be_compiled_and_copied(tracer):
    traced = TRACERS[tracer](Block(), torch.randn(3, 4))
    traced(torch.randn(3, 4))  # an exported module sets itself up in its first call
    compiled = firstlight.compile(traced)
    assert_replays(compiled, traced)
    assert_replays(copy.deepcopy(compiled), traced)


class Named(nn.Linear):
    __doc__ = __qualname__ = "a layer"

    def __name__(self):
        return "named"


class Settings(dict):
    """This has every attribute, as many configuration classes do."""

    __getattr__ = dict.__getitem__

    def __call__(self, x):
        return x * self.gain


class Endless:
    func = __name__ = __annotations__ = 3

    def __getattr__(self, name):
        return Endless()

    def __call__(self, x):
        return x + 1


@pytest.mark.parametrize("make", [lambda: Named(4, 4), lambda: Settings(gain=2), Endless])
def test_a_callable_may_use_the_names_of_a_functions_attributes(make):
    target = make()
    compiled = whole(target)
    assert_replays(compiled, target)
    assert str(firstlight.explain(compiled)).startswith(f"{type(target).__name__}: 1 graph")
    assert torch.equal(firstlight.disable(target)(x := torch.ones(4)), target(x))
