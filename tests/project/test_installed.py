"""The project works when it is installed away from its checkout."""

import json
import shutil
import subprocess

import pytest
from public import ROOT, python, write

PROGRAM = """
    import json, sys
    import torch
    import firstlight

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))
    compiled = firstlight.compile(model, fullgraph=True)
    for _ in range(3):
        x = torch.randn(4, 8, requires_grad=True)
        ours, eager = [(y := f(x), *torch.autograd.grad(y[0, 0], x)) for f in (compiled, model)]
        assert all(torch.allclose(a, b, atol=1e-5) for a, b in zip(ours, eager))
    heavy = {"torch._dynamo", "torch._inductor", "sympy", "networkx"} & set(sys.modules)
    print(json.dumps([firstlight.__file__, vars(firstlight.stats()), sorted(heavy)]))
"""


@pytest.fixture
def sources(tmp_path):
    folder = tmp_path / "sources"
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(sources):
    python("-m", "build", "--wheel", "--no-isolation", cwd=sources)
    return next(sources.glob("dist/*.whl"))


def git_url(sources):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Add the sources"]):
        subprocess.run(["git", *command], cwd=sources, check=True, capture_output=True)
    return f"git+{sources.as_uri()}"


@pytest.mark.parametrize("packaged", [wheel, git_url])
def test_it_runs_native_kernels_with_an_empty_path(packaged, sources, tmp_path):
    site = tmp_path / "site"
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    python("-m", "pip", "install", *flags, packaged(sources))
    assert (site / "firstlight" / "py.typed").exists() and (site / "bin" / "firstlight").exists()

    program = write(tmp_path / "program.py", PROGRAM)
    variables = {"PATH": "", "PYTHONPATH": site, "FIRSTLIGHT_CACHE_DIR": tmp_path / "cache"}
    file, stats, heavy = json.loads(python(program, cwd=tmp_path, **variables).stdout)
    assert file.startswith(str(site))
    assert stats["kernels_built"] > 0 and (stats["replays"], stats["eager_calls"]) == (4, 0)
    assert heavy == []


def test_importing_the_package_imports_no_compiler():
    modules = python("-c", "import sys, firstlight; print(*sys.modules)").stdout.split()
    ours = {name for name in modules if name.startswith(("firstlight", "torch"))}
    light = ("", ".diagnostics", ".backends", ".backends.cpu", ".backends.cpu.forks")
    light += (".diagnostics.advice",)
    assert ours == {f"firstlight{name}" for name in light}
