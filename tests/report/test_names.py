"""Messages name the user's own variable and line."""

import functools
import re

import pytest
import torch
from outcomes import kernel_replays
from torch import nn

import firstlight

pytestmark = pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
pause = firstlight.disable(lambda: None)
MODE = "a"


def decorated(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def plain(x, mode):
    return x.sin() * len(mode.upper())


def starred(x, *modes):
    return x.sin() * len(modes[0].upper())


def after_a_break(x, mode):
    how, y = mode.lower(), x.sin()
    pause()
    return y.sum() if how == "a" else y.mean()


def in_a_cell(x, mode):
    how, y = mode.lower(), x.sin()
    pause()
    return (lambda: y * len(how.upper()))()


class Model(nn.Module):
    def forward(self, x, mode):
        return plain(x, mode)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (plain, "mode"),
        (decorated(plain), "mode"),
        (starred, "modes[0]"),
        (Model(), "mode"),
        (Model().forward, "mode"),
        (functools.partial(Model.forward, None), "mode"),
        (after_a_break, "how"),
        (in_a_cell, "how"),
    ],
)
def test_a_parameter_or_a_local_goes_by_its_name(target, name):
    compiled = firstlight.compile(target)
    for mode in ("A", "A", "A", "BB"):
        compiled(torch.ones(4), mode)
    assert kernel_replays(compiled)
    assert firstlight.explain(compiled).graphs[-1].cause == f"{name} is another str"


def test_keywords_globals_closures_and_submodules_go_by_their_names(monkeypatch):
    model = nn.Sequential(nn.Sequential(nn.GELU()))

    def program(x, *, mode):
        return model(x) * len(mode.upper() + MODE.upper() + suffix.upper())

    def cause(mode):
        for _ in range(2):
            compiled(torch.ones(4), mode=mode)
        return firstlight.explain(compiled).graphs[-1].cause

    compiled, suffix = firstlight.compile(program), "a"
    assert cause("a") is None
    assert cause("b") == "mode is another str"
    monkeypatch.setitem(globals(), "MODE", "b")
    assert cause("b") == "MODE is another str"
    suffix = "b"
    assert cause("b") == "suffix is another str"
    model[0][0].approximate = "tanh"
    assert cause("b") == "model[0][0].approximate is another str"
    assert kernel_replays(compiled) == 5


def test_a_break_at_a_changing_value_names_it():
    compiled = firstlight.compile(lambda x, step: x.sin() * step.bit_length())
    for step in range(12):
        compiled(torch.ones(4), step)
    assert kernel_replays(compiled)
    split = next(graph.split for graph in firstlight.explain(compiled).graphs if graph.split)
    assert re.search(r"keeps changing: step is \d", split.detail)
    assert "this number" in split.advice


def test_the_warning_for_unsettled_traffic_has_the_value_and_its_line():
    compiled = firstlight.compile(plain, recompile_limit=2)
    with pytest.warns(firstlight.FallbackWarning, match="mode is another str") as caught:
        for length in range(40):
            compiled(torch.ones(4), "a" * length)
    assert [(w.filename, w.lineno) for w in caught] == [
        (__file__, plain.__code__.co_firstlineno + 1)
    ]


def loops(x, items):
    for item in items:
        x = x + item
    return x


@pytest.mark.parametrize(
    ("program", "value", "words"),
    [(plain, "a", "mode is another str"), (loops, [torch.ones(4)], "items")],
)
def test_the_warning_names_the_variable_that_an_unnamed_value_follows_from(program, value, words):
    compiled = firstlight.compile(program, backend="aten")
    with pytest.warns(firstlight.FallbackWarning, match=words) as caught:
        for length in range(1, 200 if program is plain else 30):
            compiled(torch.ones(4), value * length)
    assert [w.lineno for w in caught] == [program.__code__.co_firstlineno + 1]


def test_keys_and_slots_go_by_their_names():
    class Request:
        __slots__ = ("mode",)

    compiled = firstlight.compile(lambda x, request, table: x * len([*request.mode, *table]))
    for mode, key in ("aa", "aa", "ba", "bb"):
        (request := Request()).mode = mode
        compiled(torch.ones(4), request, {key: 0})
    assert kernel_replays(compiled) == 1
    causes = [graph.cause for graph in firstlight.explain(compiled).graphs[1:]]
    assert causes == ["request.mode is another str", "table has other keys"]
