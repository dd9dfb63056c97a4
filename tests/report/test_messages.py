"""Users' text, and numbers read from their tensors, reach no message."""

import re
import types
import warnings

import pytest
import torch
from outcomes import kernel_replays

import firstlight
from firstlight.interpreter.protocols import attributes

STATE = types.SimpleNamespace(last=0.0)


def all_that_is_said(program, calls, monkeypatch, capsys, **options):
    monkeypatch.setenv("FIRSTLIGHT_LOG", "all")
    compiled, said = firstlight.compile(program, **options), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for args in calls:
            try:
                compiled(*args)
            except firstlight.CaptureError as error:
                said.append(repr(error))
    explanation = firstlight.explain(compiled)
    said += [str(explanation), explanation._repr_html_(), capsys.readouterr().err]
    return "\n".join([*said, *[str(warning.message) for warning in caught]])


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    ("program", "wrap"),
    [
        (lambda x, r: x * r["prompt"].endswith("?"), lambda text: {"prompt": text}),
        (lambda x, r: x * len(r), str.encode),
        (lambda x, r: x * len(r), lambda text: tuple(text.split())),
        (lambda x, r: x * sum(r.values()), lambda text: {text: len(text)}),
        (lambda x, r: x * r[1][r[0]], lambda text: (text, {text: 2})),
        (lambda x, r: x * bool(r.match("a")), re.compile),
        (lambda x, r: x * hasattr(x, r), lambda text: text.replace(" ", "_")),
    ],
)
def test_text_is_named_by_its_place_and_type(program, wrap, fullgraph, monkeypatch, capsys):
    calls = [(torch.ones(2), wrap(f"private {n}")) for n in range(18) for _ in range(2)]
    said = all_that_is_said(
        program, calls, monkeypatch, capsys, fullgraph=fullgraph, backend="aten"
    )
    assert "captured because" in said and re.search(r"because .*\br\b", said)
    assert "private" not in said


@pytest.mark.parametrize("key", ["__private__", "917"])
def test_a_key_that_looks_like_an_attribute_is_still_the_users_text(key):
    f = firstlight.compile(lambda x, table, key: x * len(table[key]))
    for value in ("ab", "ab", "abc"):
        f(torch.randn(2), {key: value}, key)
    assert kernel_replays(f) == 1
    assert firstlight.explain(f).graphs[-1].cause == "table[a str] is another str"


def test_key_that_the_code_spells_out_is_named():
    f = firstlight.compile(lambda x, request: x * len(request["prompt"]))
    for prompt in ("ab", "ab", "abc"):
        f(torch.randn(2), {"prompt": prompt})
    assert kernel_replays(f) == 1
    assert firstlight.explain(f).graphs[-1].cause == "request['prompt'] is another str"


def test_number_of_python_code_is_shown():
    f = firstlight.compile(lambda x, n: x * len(str(n)))
    for n in (10, 10, 200):
        f(torch.randn(2), n)
    assert kernel_replays(f) == 1
    assert firstlight.explain(f).graphs[-1].cause == "n is 200, was 10"


def across_a_graph_break(x):
    value = x.numpy()[0].item()
    return x * len(str(value)) + value


def from_call_to_call(x):
    scale = len(str(STATE.last))
    STATE.last = x[0].item()
    return x * scale


def specialized(x):
    return x * (int(x[0]) + 1) + x.long().tolist()[1]


@pytest.mark.parametrize("program", [across_a_graph_break, from_call_to_call, specialized])
def test_numbers_from_tensors_are_not_shown(program, monkeypatch, capsys):
    calls = [(torch.full((2,), 7654300.0 + n),) for n in range(6) for _ in range(2)]
    said = all_that_is_said(program, calls, monkeypatch, capsys)
    assert "captured because" in said
    assert "76543" not in said


def test_number_from_a_tensor_is_not_shown_where_it_is_a_bound(monkeypatch, capsys):
    table = torch.ones(9000)
    calls = [(torch.tensor([n]),) for n in (7651, 7652, 7653, 76543)]
    said = all_that_is_said(lambda n: table[: n.numpy().item()] * 2, calls, monkeypatch, capsys)
    assert "the capture assumed" in said
    assert "76543" not in said


def test_fault_is_named_without_its_message(monkeypatch, capsys):
    get = attributes.get
    fault = "int(obj) if name == 'isdigit' and vm.is_recording"
    source = f"lambda vm, obj, name, **kwargs: {fault} else get(vm, obj, name, **kwargs)"
    faulty = eval(compile(source, attributes.__file__, "eval"), {"get": get})
    monkeypatch.setattr(attributes, "get", faulty)
    calls = [(torch.ones(2), "private")]
    said = all_that_is_said(lambda x, text: x * text.isdigit(), calls, monkeypatch, capsys)
    assert "the interpreter raised ValueError at" in said
    assert "private" not in said
