"""Code for other CPUs than the host's."""

import platform

import llvmlite.binding as llvm
import pytest
import torch
from backends.cpu.agreement import build, check
from backends.cpu.test_random_programs import check_seed
from torch.nn import functional

from firstlight.backends.cpu import jit
from firstlight.backends.cpu.llvm.builder import Module
from firstlight.backends.cpu.target import Target

HOST = jit.host_target()
NARROWER = {
    "avx2": Target(HOST.triple, "haswell", "", 32, favours_blas=False),
    "16-byte vectors": Target(HOST.triple, "ivybridge", "", 16, favours_blas=False),
}
FOREIGN = {
    "aarch64": Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, favours_blas=False),
    "avx512": Target("x86_64-unknown-linux-gnu", "znver4", "", 64, favours_blas=False),
}


def a_little_of_everything(image, filters, ids):
    x = functional.max_pool2d(functional.conv2d(image, filters, padding=1).relu(), 2)
    x = functional.conv2d(x, filters, stride=2).flatten(2)
    x = functional.layer_norm(functional.gelu(x @ x.mT @ x), (x.shape[-1],))[:, ids]
    return torch.stack([x.softmax(-1), x.sin(), x.tanh()], -1), x.floor().clamp(
        -1, 1
    ).half().bfloat16()


def inputs():
    return torch.randn(2, 6, 22, 22), torch.randn(6, 6, 3, 3) / 16, torch.tensor([5, 0, -1])


@pytest.mark.parametrize("name", NARROWER)
def test_a_narrower_target_gives_the_same_results(name):
    target = NARROWER[name]
    if platform.machine() not in ("x86_64", "AMD64") or HOST.vector_bytes < target.vector_bytes:
        pytest.skip(f"this CPU does not run {name}")
    check(a_little_of_everything, *inputs(), target=target)
    for seed in range(10):
        check_seed(seed, 20, target)


@pytest.mark.parametrize("name", FOREIGN)
def test_the_text_compiles_for_another_cpu(name, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()

    class CompiledError(Exception):
        pass

    def compile_only(specs, target, phases, is_private):
        module = Module(target)
        for number, spec in enumerate(specs):
            spec.write(module, f"kernel{number}", spec.options)
        raise CompiledError(jit.compile_module(module))

    monkeypatch.setattr(jit, "prepare", compile_only)
    with pytest.raises(CompiledError) as raised:
        build(a_little_of_everything, *inputs(), target=FOREIGN[name])
    (elf,) = raised.value.args
    assert int.from_bytes(elf[18:20], "little") == {"aarch64": 183, "avx512": 62}[name]
