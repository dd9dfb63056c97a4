"""Random numbers, when other threads exist, and when they use the same generator."""

import contextlib
import sys
import threading
import time

import pytest
import torch
from public import compile_afresh, counting
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import firstlight


@contextlib.contextmanager
def other_thread(uses_rng):
    """Yield the list of the random numbers that the thread generates."""
    generated, stop, interval = [], threading.Event(), sys.getswitchinterval()

    def work():
        while uses_rng and not stop.is_set():
            generated.append(torch.rand((), dtype=torch.float64).item())
        stop.wait()

    thread = threading.Thread(target=work)
    sys.setswitchinterval(1e-4)
    thread.start()
    try:
        yield generated
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


@torch.library.custom_op("shared_generators::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


OWN = torch.Generator()
SAMPLERS = {
    "uniform": lambda x: torch.rand(5),
    "normal, which caches every other number": lambda x: torch.randn(1),
    "dropout": lambda x: functional.dropout(x.expand(700, 5), 0.5).sum(0),
    "poisson, which takes more for a higher rate": lambda x: torch.poisson(x.abs() * 4),
    "several": lambda x: torch.randperm(5) + x.abs().multinomial(1) + torch.randn_like(x),
    "with a second result": lambda x: functional.rrelu(x, training=True),
    "custom op": jitter,
    "own generator": lambda x: torch.rand(5, generator=OWN) + torch.rand(5),
}


@pytest.mark.parametrize("backend", ["native", "aten"])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_an_idle_thread_leaves_eagers_stream(sampler, backend):
    def program(x):
        noise = SAMPLERS[sampler](x)
        return noise + torch.rand(5) if (x + torch.rand(5)).sum() > 2.5 else noise * 2

    def run(f):
        torch.manual_seed(0), OWN.manual_seed(0)
        return [f(torch.randn(5)) for _ in range(30)], torch.rand(2), torch.rand(2, generator=OWN)

    expected = run(program)
    with other_thread(uses_rng=False), counting() as counts:
        actual = run(firstlight.compile(program, fullgraph=True, backend=backend))
    torch.testing.assert_close(actual, expected)
    assert (counts.captures, counts.replays) == (2, 28)


@pytest.mark.parametrize("is_waiting", [False, True])
def test_nothing_is_rewound_while_a_thread_that_uses_the_generator_may_be_in_an_op(is_waiting):
    def program(x):
        noisy = x + torch.rand(())
        return noisy if noisy > 0 else -noisy

    compiled, has_used_rng, stop = firstlight.compile(program), threading.Event(), threading.Event()

    stopped = False

    def work():
        compiled(torch.tensor(5.0))
        has_used_rng.set()
        if is_waiting:
            stop.wait()
        while not stopped:
            pass

    thread = threading.Thread(target=work)
    thread.start()
    has_used_rng.wait()
    while sys._current_frames()[thread.ident].f_code.co_name != ("wait" if is_waiting else "work"):
        time.sleep(0.001)
    torch.manual_seed(0)
    first, second = torch.rand(()), torch.rand(())
    torch.manual_seed(0)
    result = compiled(torch.tensor(-5.0))  # a failed check, and then a capture
    stopped = True
    stop.set()
    thread.join()
    assert result == 5 - (first if is_waiting else second)


def test_failed_checks_repeat_no_number_and_favour_no_branch():
    def program(x):
        number = torch.rand((), dtype=torch.float64)
        return number, x + 1 if number < 0.25 else x - 1

    f = firstlight.compile(program, fullgraph=True)
    for _ in range(20):
        f(torch.zeros(()))
    with other_thread(uses_rng=True) as generated, counting() as counts:
        results = [[x.item() for x in f(torch.zeros(()))] for _ in range(600)]
    numbers = generated + [number for number, _ in results]
    assert len(set(numbers)) == len(numbers) > 600
    assert all((number < 0.25) == (way > 0) for number, way in results)
    assert 90 < sum(way > 0 for _, way in results) < 210  # 5.6 standard deviations
    assert counts.replays == 600


@pytest.mark.parametrize("has_effects", [False, True], ids=["undone", "computed again"])
@pytest.mark.parametrize("uses_rng", [False, True])
def test_a_first_call_under_a_memory_budget(uses_rng, has_effects):
    def program(x):
        if has_effects:
            log.append(1)
        return (functional.dropout(x, 0.5) * torch.rand_like(x)).square()

    x, log = torch.ones(2000, requires_grad=True), []
    with other_thread(uses_rng) as generated:
        for seed in range(10):
            if not uses_rng:
                torch.manual_seed(seed)
            y = compile_afresh(program, fullgraph=True, memory_budget=0.5)(x)
            torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)
            if not uses_rng:
                after = torch.rand(2)
                torch.manual_seed(seed)
                torch.testing.assert_close((y, after), (program(x), torch.rand(2)))
    assert len(set(generated)) == len(generated)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_before_a_failed_check_generates_its_mask_again(is_reentrant):
    def program(x):
        y = checkpoint(lambda t: functional.dropout(t, 0.5) * t, x, use_reentrant=is_reentrant)
        return y * 2 if x.sum() > 0 else y * 3

    def run(f):
        torch.manual_seed(0)
        inputs = [torch.randn(40, requires_grad=True) for _ in range(20)]
        for x in inputs:
            f(x).sum().backward()
        return [x.grad for x in inputs], torch.rand(2)

    with other_thread(uses_rng=False), counting() as counts:
        actual = run(firstlight.compile(program, fullgraph=True))
    torch.testing.assert_close(actual, run(program))
    assert (counts.captures, counts.eager_calls) == (2, 0)
