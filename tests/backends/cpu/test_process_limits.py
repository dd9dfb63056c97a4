"""Kernels are built and run in any process in which eager runs."""

import sys

import pytest
from public import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these set limits as on Linux")

START = """
import mmap, os, resource, signal, threading, torch, firstlight
torch.set_num_threads(2)

def check(compiled, fn, *tensors):
    before = firstlight.stats()
    torch.testing.assert_close(compiled(*tensors), fn(*tensors), rtol=1e-4, atol=1e-4)
    return firstlight.stats().replays - before.replays

def warm_up():
    compiled = firstlight.compile(lambda x: x + 1)
    compiled(torch.ones(3)), compiled(torch.ones(3))
"""

SMALL_STACKS = """
def fn(x, w):
    rows = x.repeat(1, 50).tanh().softmax(-1)
    return rows, torch.stack([x[0] * i for i in range(100)], -1), w.t() @ w

def work():
    tensors = torch.randn(8, 600), torch.randn(300, 200) / 10
    before = firstlight.stats()
    results.append(compiled(*tensors))
    print(firstlight.stats().kernels_built > before.kernels_built)
    expected.append(tensors)

warm_up()
compiled, results, expected = firstlight.compile(fn), [], []
torch.set_num_threads(1)
compiled(torch.randn(8, 600), torch.randn(300, 200))
torch.set_num_threads(2)
from firstlight.backends.cpu.gemm import select
select._SMALL = 1 << 62  # BLAS needs a larger stack, in eager too
threading.stack_size(48 * 1024)
for _ in range(2):
    (thread := threading.Thread(target=work)).start()
    thread.join()
torch.set_num_threads(1)
torch.testing.assert_close(results, [fn(*x) for x in expected], rtol=1e-4, atol=1e-4)
print(threading.stack_size())
"""


def test_threads_and_workers_with_small_stacks():
    done = python("-c", START + SMALL_STACKS, OMP_STACKSIZE="48K")
    assert done.stdout.split() == ["True", "False", str(48 * 1024)]


FORK = """
def fn(x):
    return ((x * 2 + 1) * x - 3) / (x + 9)

compiled, x = firstlight.compile(fn), torch.rand(30_000)
compiled(x)
for _ in range(2):
    assert check(compiled, fn, x)
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not (check(compiled, fn, x) and torch.ones(1 << 20).sum() == 1 << 20))
    assert os.waitpid(child, 0)[1] == 0
"""


def test_the_child_of_a_fork_can_use_threads():
    python("-c", START + FORK)


FORK_BEFORE_BUILDING = """
import os, signal, sys, torch
if sys.argv[1] == "parent":
    import firstlight
torch.set_num_threads(2)
torch.ones(1 << 20).sum()
if child := os.fork():
    sys.exit(os.waitpid(child, 0)[1] != 0)
signal.alarm(120)
import firstlight
compiled, x = firstlight.compile(lambda x: ((x * 2 + 1) * x - 3) / (x + 9)), torch.ones(30_000)
assert not compiled(x).any() and not compiled(x).any() and firstlight.stats().kernels_built
print(len(os.listdir("/proc/self/task")) > 1, flush=True)
if os.fork():
    os.wait()
os._exit(0)
"""


@pytest.mark.parametrize("importer", ["parent", "child"])
def test_a_child_builds_kernels_after_its_parent_ran_eager_on_threads(importer):
    has_workers = python("-c", FORK_BEFORE_BUILDING, importer).stdout
    assert has_workers == f"{importer == 'parent'}\n"


FAR_APART = """
def fn(x):
    return (x * 1.5).exp().sin() + 7

warm_up()
compiled, x = firstlight.compile(fn), torch.randn(64)
compiled(x)
# One free page is left above 3 GB of address space, and all the others lie below it.
def address(memory):
    return torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
pages = [mmap.mmap(-1, mmap.PAGESIZE)]
barrier = mmap.mmap(-1, 3 << 30, prot=mmap.PROT_READ, flags=mmap.MAP_PRIVATE)
while address(pages[-1]) > address(barrier):
    pages.append(mmap.mmap(-1, mmap.PAGESIZE))
pages[0].close()
assert check(compiled, fn, x) and firstlight.stats().kernels_built == 2
"""


def test_code_stays_within_reach_of_its_constants():
    python("-c", START + FAR_APART)


NO_MEMORY = """
def fn(x):
    return (x * 3).tanh().softmax(-1)

torch.set_num_threads(1)
warm_up()
compiled, x = firstlight.compile(fn), torch.randn(4, 50)
compiled(x)
used = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
usual = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (used + (4 << 20), usual[1]))
result = compiled(x)
resource.setrlimit(resource.RLIMIT_AS, usual)
torch.testing.assert_close(result, fn(x))
"""


def test_llvm_is_not_entered_without_memory():
    done = python("-c", START + NO_MEMORY, _FIRSTLIGHT_ALLOW="PLATFORM")
    assert "too little memory is left for LLVM" in done.stderr
