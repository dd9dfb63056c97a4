"""No kernel touches a byte outside its tensors: here the next page would end the process."""

import ctypes
import mmap
import os

import pytest
import torch
from backends.cpu.agreement import build, eager, twin
from backends.cpu.random_programs import random_program, random_values
from backends.cpu.test_channels_last import channels_last_convolution
from backends.cpu.test_gemm import OURS, random_convolution, random_matmul
from backends.cpu.test_skinny_gemm import skinny_matmul

from firstlight.ir.types import TensorType

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs mprotect")


def fenced(tensor, at_end):
    """A copy that begins just after a forbidden page, or ends just before one."""
    size, page = TensorType.of(tensor).nbytes, mmap.PAGESIZE
    length = -(-size // page) * page
    pages = mmap.mmap(-1, length + 2 * page)
    start = page + (length - size if at_end else 0)
    flat = torch.frombuffer(pages, dtype=tensor.dtype, count=size // tensor.itemsize, offset=start)
    for fence in (0, page + length):
        address = ctypes.c_void_p(flat.data_ptr() - start + fence)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    flat.copy_(tensor.as_strided(flat.shape, (1,)))
    return flat.as_strided(tensor.shape, tensor.stride())


def program_with_values(seed):
    fn, layouts = random_program(seed)
    return fn, [twin(x, random_values(x, None)) for x in layouts]


@pytest.mark.parametrize(
    "make",
    [
        program_with_values,
        random_matmul,
        random_convolution,
        channels_last_convolution,
        skinny_matmul,
    ],
)
def test_inputs_beside_forbidden_pages(make):
    for seed in range(5000, 5030):
        fn, tensors = make(seed)
        _, program = build(fn, *tensors, target=OURS)
        assert program.launches > 0
        want = eager(fn, [twin(x) for x in tensors])
        for at_end in (False, True):
            with torch.no_grad():
                got = program(*[fenced(twin(x), at_end) for x in tensors])
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
