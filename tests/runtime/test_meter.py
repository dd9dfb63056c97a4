"""Weighing an eager run changes nothing that the program sees or does."""

import cProfile
import os
import sys
import threading
import weakref

import pytest
import torch
from outcomes import kernel_replays
from torch.profiler import profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

import firstlight
from firstlight.backends.cpu import observer
from firstlight.backends.cpu.backend import CpuBackend
from firstlight.ir import work
from firstlight.runtime import meter

pytestmark = pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")


def open_log():
    return meter.log_opener(CpuBackend(), may_load=True, may_wait=True)()


def weigh(program):
    found = []
    with meter.Meter(open_log, found.append, is_one_op=False):
        program()
    return found[0]


def names(profiler):
    return [event.name for event in profiler.events() if event.name.startswith("aten::")]


def hooks_of_python_and_torch(x):
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    return sys.getprofile(), sys.gettrace(), torch.autograd._profiler_enabled(), modes


def profiler_in_a_range(x):
    with record_function("outer"), profile() as profiler:
        x.cos()
    return names(profiler)


def profiler_after_cprofile(x):
    with cProfile.Profile():
        x.sin()
    return profiler_in_a_range(x)


def profiler_in_a_backward(x):
    seen, y = [], x.detach().requires_grad_() * 2
    y.register_hook(lambda gradient: seen.append(profiler_in_a_range(gradient)))
    y.sum().backward()
    return seen


def profiler_that_outlives_an_op(x):
    profiler = profile()

    class Starts(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            profiler.start()
            return x

    Starts.apply(x).cos()
    profiler.stop()
    return names(profiler)


def profiler_on_another_thread(x):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(profiler_in_a_range(x)))
    thread.start()
    thread.join()
    return seen


def odd_tensors(x):
    nested = torch.nested.nested_tensor([x, x[:1]]).relu().to_padded_tensor(0.0)
    others = x.to_sparse() * 2, x.to_mkldnn().relu(), x.view(1, 1, 1, 1, 1, 1, -1).cos()
    return nested.tolist(), x.to("meta").cos().shape, [y.to_dense().tolist() for y in others]


def transforms(x):
    gradient = torch.func.grad(lambda y: y.sin().sum())
    return torch.func.vmap(torch.func.functionalize(gradient))(x).tolist()


def dispatch_mode(x):
    seen = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs):
            seen.append(op)
            return op(*args, **kwargs)

    with Mode():
        torch.nn.functional.linear(x, x).cos()
    return seen


def torchscript(x):
    source = "def f(x):\n    return x.sin() + torch.jit.wait(torch.jit.fork(torch.cos, x))\n"
    traced = torch.jit.trace(lambda y: y.cos() * 2, x)
    return torch.jit.CompilationUnit(source).f(x).tolist(), traced.code


def fork(x):
    if not (child := os.fork()):
        os._exit(int((x > -2).sum()))
    return os.waitpid(child, 0)[1]


def lifetime(x):
    y = x.cos()
    reference, _ = weakref.ref(y), y + 1
    del y
    return reference() is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "program",
    [
        *(hooks_of_python_and_torch, profiler_in_a_range, profiler_after_cprofile),
        *(profiler_in_a_backward, profiler_that_outlives_an_op, profiler_on_another_thread),
        *(odd_tensors, transforms, dispatch_mode, torchscript, fork, lifetime),
    ],
)
def test_a_weighed_run_is_as_in_eager(program, capfd):
    x = torch.arange(4.0)
    disabled = firstlight.disable(lambda y: (program(x), bool(meter.running)))
    compiled = firstlight.compile(lambda y: disabled(y.sin()))
    expected = program(x)
    assert [compiled(x) for _ in range(2)] == [(expected, False), (expected, True)]
    assert kernel_replays(compiled) == 1
    assert "RecordFunction" not in capfd.readouterr().err


def test_a_profiler_around_a_weighed_run_sees_its_ops():
    disabled = firstlight.disable(torch.cos)
    compiled = firstlight.compile(lambda x: disabled(x.sin()))
    compiled(x := torch.ones(4))
    compiled(x)
    with profile() as profiler:
        compiled(x)
    assert kernel_replays(compiled) == 2
    assert names(profiler).count("aten::cos") == 1
    assert str(firstlight.explain(compiled)).splitlines()[1].startswith("50% ")


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_no_log_open(error):
    @firstlight.disable
    def fail(x):
        if meter.running:
            raise error

    compiled = firstlight.compile(lambda x: fail(x.sin()))
    compiled(torch.ones(4))
    with pytest.raises(error):
        compiled(torch.ones(4))
    assert kernel_replays(compiled) == 1
    assert not (meter.running or observer._thread.logs or observer._thread.handle)


def test_a_long_loop_of_bare_operators_is_counted_in_a_log_of_a_fixed_size():
    def loop(x=torch.ones(8)):  # noqa: B008
        for _ in range(30_000):
            x = -x

    log = open_log()
    loop()
    ops, count = log.close()
    assert len(list(ops)) < 10_000 and count == 30_000
    assert weigh(loop).forward == pytest.approx(30_000 * (work.PER_OP + 8))


def test_logs_nest_and_keep_to_their_thread():
    x, outer = torch.ones(2, 3), open_log()
    x.neg()
    inner = open_log()
    x.exp()
    thread = threading.Thread(target=x.sin)
    thread.start()
    thread.join()
    assert list(inner.close()[0]) == [(0, "aten::exp", [[2, 3]])]
    x.cos()
    assert [op.name for op in outer.close()[0]] == ["aten::neg", "aten::cos"]


def test_a_compiled_backward_is_not_the_eager_work_of_its_caller():
    compiled = firstlight.compile(lambda x: torch.fft.rfft(x.sin()).abs().sum())
    x, seed = torch.ones(4096, requires_grad=True), torch.ones(())
    compiled(x)
    assert weigh(lambda: torch.autograd.grad(compiled(x), x, seed)).backward == 0
    assert kernel_replays(compiled) == 1
    assert weigh(lambda: torch.autograd.grad(x.sin().sum(), x, seed)).backward > 4096


def test_a_failure_to_load_fails_no_call(monkeypatch):
    def load():
        raise MemoryError

    monkeypatch.setattr(CpuBackend, "load_observer", staticmethod(load))
    disabled = firstlight.disable(torch.cos)
    compiled = firstlight.compile(lambda x: disabled(x.sin()))
    for _ in range(3):
        torch.testing.assert_close(compiled(torch.zeros(4)), torch.ones(4))
    assert kernel_replays(compiled) == 2
