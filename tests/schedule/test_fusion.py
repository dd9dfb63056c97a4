"""What becomes one kernel, and what is built once."""

import pytest
import torch
from backends.cpu.agreement import build, check
from helpers import trace
from torch.nn import functional

from firstlight.backends.cpu.capabilities import CAPABILITIES
from firstlight.diagnostics import counters
from firstlight.ops.table import is_fusible


def rms_norm(x, w):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w


ONE_KERNEL = {
    "pointwise": lambda x, w: (x * w + 1).tanh().relu(),
    "layer norm": lambda x, w: functional.layer_norm(x + w, (96,), w, w),
    "rms norm": rms_norm,
    "softmax": lambda x, w: (x * 0.5 + w).softmax(-1),
    "softmax over rows": lambda x, w: x.log_softmax(1) + w,
    "views": lambda x, w: (x + w).view(4, 50, 8, 12).transpose(1, 2).contiguous().sin(),
    "stack": lambda x, w: torch.stack([x + w, x - w, x * w], -1),
    "two results": lambda x, w: ((x + w).exp(), x * w),
    "in place": lambda x, w: x.mul_(0.9).add_(w, alpha=0.1),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_and_no_temporary(name):
    def fn(x, w):
        results = ONE_KERNEL[name](x, w)
        return None if results is x else results

    program = check(fn, torch.randn(4, 50, 96), torch.randn(96))
    assert (program.launches, program.arena_bytes) == (1, 0)


def test_a_gather_fuses_with_what_reads_it():
    def fn(table, ids):
        return functional.layer_norm(functional.embedding(ids, table), (64,))

    program = check(fn, torch.randn(100, 64), torch.randint(100, (8, 32)))
    assert program.launches == 2  # one of the two checks the indices
    assert program.arena_bytes < 8 * 32 * 64


def test_equal_layers_share_kernels_and_memory():
    def layers(count):
        def fn(x, *weights):
            for w in weights:
                x = functional.gelu(rms_norm(x, w[0]) @ w)
            return x

        return check(fn, torch.randn(32, 48), *[torch.randn(48, 48) / 7 for _ in range(count)])

    few, many = layers(3), layers(12)
    assert many.launches > 3 * few.launches
    assert (many.kernels, many.arena_bytes) == (few.kernels, few.arena_bytes)


def test_a_kernel_is_built_once_for_all_programs_and_lengths():
    def fn(x):
        return (x * 1.2345).cos()

    before = counters.kernels_built
    programs = [check(fn, torch.randn(length)) for length in (1000, 1000, 4099)]
    assert counters.kernels_built - before == programs[0].kernels == 1


def test_rows_that_grow_need_few_kernels():
    programs = [check(lambda x: (x * 0.321).softmax(-1), torch.randn(9, n)) for n in range(33, 64)]
    assert len({spec for program in programs for spec in program.specs.values()}) <= 4


def test_an_output_that_is_a_view_is_not_copied():
    program = check(lambda x, w: (x @ w).view(4, 8, 16), torch.randn(32, 8), torch.randn(8, 16))
    assert (program.launches, program.arena_bytes) == (1, 0)


def test_an_op_with_no_lowering_is_a_library_call_between_kernels():
    program = check(
        lambda x: (x.sin().cumsum(0) * 2).sort()[0] + 1, torch.randn(50), library_calls=2
    )
    assert program.launches == 3


def test_types_without_kernels_stay_with_aten():
    z = torch.randn(5, dtype=torch.complex64)
    check(lambda z: (z * z).abs() + 1, z, library_calls=2)
    _, program = build(lambda x: x + 1, torch.empty(0, 3))
    assert program(torch.empty(0, 3))[0].shape == (0, 3)


def test_is_fusible_tells_loops_from_matmuls_and_library_calls():
    graph = trace(lambda x: (x @ x).softmax(-1).cumsum(0) + torch.rand(4), torch.randn(4, 4))
    verdicts = {node.op.base_name: is_fusible(node, CAPABILITIES) for node in graph.nodes}
    assert verdicts == {"mm": False, "_softmax": True, "cumsum": False, "rand": False, "add": True}
