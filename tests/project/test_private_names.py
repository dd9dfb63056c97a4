"""What firstlight assumes of torch's private parts, each held against the installed torch."""

import ast
import re
import types
from pathlib import Path

import pytest
import torch
from public import ROOT, python

from firstlight import _torch
from firstlight.capture.models import table

SOURCE = ROOT / "src" / "firstlight"


def qualified_names(code):
    yield code.co_qualname
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from qualified_names(constant)


def test_each_python_function_that_is_overridden_exists():
    folder, missing = Path(torch.__file__).parent, []
    overridden = [*table.OVERRIDES, *_torch.DISABLING_WRAPPERS]
    for path in {path for path, _ in overridden}:
        names = set(qualified_names(compile((folder / path).read_text(), path, "exec")))
        missing += [key for key in overridden if key[0] == path and key[1] not in names]
    is_in_c = isinstance(torch.autograd.Function.apply, types.BuiltinMethodType)  # from 2.14 on
    assert table.OVERRIDES and missing == [("autograd/function.py", "Function.apply")] * is_in_c


def test_no_other_file_reaches_into_torchs_private_modules():
    found = []
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "_torch.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Attribute, ast.Import, ast.ImportFrom)):
                text = re.sub(r"^(from|import) ", "", ast.unparse(node)).replace(" import ", ".")
                if re.match(r"torch(\.(?!ops\b)\w+)*\._[^_]", text):
                    found.append(f"{path.name}:{node.lineno}: {text}")
    assert not found


WITHOUT = """
import warnings, torch, firstlight
del torch.{}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(3):
        assert firstlight.compile(lambda x: x * 2)(torch.ones(1)).item() == 2
print(firstlight.stats().captures, *[warning.message for warning in caught], sep="|")
"""


@pytest.mark.parametrize("name", ["_C._dynamo.guards.TensorGuards", "_C._current_graph_task_id"])
def test_without_a_name_there_is_one_warning_and_calls_run_eagerly(name):
    captures, warning = python("-c", WITHOUT.format(name)).stdout.split("|")
    assert captures == "0" and name.rpartition(".")[2] in warning and "runs eagerly" in warning


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.double(),
        lambda x: x.t(),
        lambda x: x[:2],
        lambda x: x.to("meta"),
        lambda x: x.requires_grad_(),
        lambda x: x._neg_view(),
        lambda x: x.to_sparse(),
        lambda x: torch.nn.Parameter(x, requires_grad=False),
        lambda x: torch.inference_mode()(x.clone)(),
    ],
)
def test_the_tensor_guard_sees(change):
    options = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    guard = _torch.TensorGuards(torch.ones(3, 3), **options)
    assert guard.check(torch.zeros(3, 3)) and not guard.check(change(torch.zeros(3, 3)))


def test_the_tensor_guard_rejects_a_tensor_that_comes_twice():
    x, y = torch.ones(2), torch.ones(2)
    guard = _torch.TensorGuards(x, y, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    assert guard.check(y, x) and not guard.check(x, x)


def test_a_reinterpreted_tensor_counts_from_its_base_and_is_no_view():
    base = torch.arange(6.0)[1:]
    tensor = _torch.reinterpret_tensor(base, (2,), (2,), 1)
    assert tensor.tolist() == [2, 4] and tensor._base is None
    tensor.zero_()
    assert base.tolist() == [1, 0, 3, 0, 5] and base._version == 0


def test_allocation_ignores_the_default_device_and_follows_inference_mode():
    with torch.device("meta"), torch.inference_mode():
        tensor = _torch.empty_strided_cpu((2, 3), (1, 4), torch.int16)
    assert tensor.is_cpu and tensor.is_inference() and tensor.untyped_storage().nbytes() == 20


def test_versions_rise_once_for_each_mention_and_views_share_them():
    base = torch.ones(3)
    _torch.increment_version([base[1:], base])
    assert _torch.version_of(base) == 2
    _torch.set_versions((base,), (7,))
    assert _torch.versions_of([base[1:], torch.inference_mode()(base.clone)()]) == [7, 0]
