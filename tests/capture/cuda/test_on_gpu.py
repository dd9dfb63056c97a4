"""Capture on a real GPU, where graphs replay on ATen."""

import functools

import pytest
import torch
from capture.cuda import models
from public import counting, python, write
from side_by_side import observed
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import firstlight

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:.*kernels are generated for the CPU only"),
]
F = nn.functional


def randn(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def compare(setup, calls=((),) * 5, captures=1, breaks=(), eager_calls=0, **options):
    """`setup(compile)` returns a step to run on each of `calls`. `breaks` lists eager causes."""
    made = []

    def compile(target):
        made.append(firstlight.compile(target, fullgraph=not breaks, **options))
        return made[-1]

    def run(compile):
        torch.manual_seed(0)
        step = setup(compile)
        return tree_leaves([[observed(step(*args)) for args in calls], randn(2), torch.rand(2)])

    expected = run(lambda target: target)
    with counting() as counts:
        actual = run(compile)
    for ours, eagers in zip(actual, expected, strict=True):
        if torch.is_tensor(eagers):
            torch.testing.assert_close(ours, eagers, equal_nan=True)
        else:
            assert ours == eagers or ours == pytest.approx(eagers, rel=1e-6)
    report = firstlight.explain(made[0])
    causes = [*report.fallbacks, *[graph.split for graph in report.graphs if graph.split]]
    assert all(any(name in cause.detail for name in breaks) for cause in causes), str(report)
    assert bool(causes) == bool(breaks), str(report)
    if not breaks:
        assert counts.captures <= captures and counts.eager_calls == eager_calls, str(report)
        assert sum(graph.replays for graph in report.graphs) >= len(calls) - captures, str(report)
    return counts


def with_gradients(function, *make_inputs):
    """Return the setup for a step that calls the function on new inputs, then runs backward."""

    def setup(compile):
        compiled = compile(function)

        def step(*args):
            inputs = [make().requires_grad_() for make in make_inputs]
            result = compiled(*inputs, *args)
            return result, torch.autograd.grad(result, inputs, torch.randn_like(result))

        return step

    return setup


@pytest.fixture(autouse=True)
def reproducible(monkeypatch):
    """Some of cuDNN's backwards otherwise sum in another order on each run."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


# Models


@pytest.mark.parametrize("precision", models.PRECISIONS)
@pytest.mark.parametrize("name", models.MODELS)
class TestTraining:
    def test_at_one_size(self, name, precision):
        calls = [(32, False), (32, True)] * 3
        counts = compare(functools.partial(models.training, name, precision), calls, captures=3)
        assert counts.replays >= 2 * (len(calls) - counts.captures)

    def test_at_changing_sizes(self, name, precision):
        """Attention with a mask takes a capture for each length that is a multiple of 8."""
        calls = [(size, True) for size in (33, 41, 47, 21, 35, 50, 29, 45)]
        compare(functools.partial(models.training, name, precision), calls, captures=4)


@pytest.mark.filterwarnings("ignore:.*capturable=True")
@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("name", models.OPTIMIZERS)
def test_an_optimizer(name, is_scaled):
    calls = [(is_scaled and number == 8,) for number in range(12)]
    compare(functools.partial(models.optimizing, name, is_scaled), calls, captures=5)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_generation(name):
    def setup(compile):
        model = compile(models.MODELS[name][0](0.0).cuda().eval())
        options = {"max_new_tokens": 8, "do_sample": True, "pad_token_id": 0}
        return lambda: model.generate(torch.randint(1, 99, (2, 5), device="cuda"), **options)

    compare(setup, calls=[()] * 6, captures=4)


# Ops that only CUDA has


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
def test_attention(kernel, dropout):
    def attend(query, key):
        with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
            return F.scaled_dot_product_attention(query, key, key, None, dropout, True).sin()

    make = functools.partial(randn, 2, 2, 32, 64, dtype=torch.bfloat16)
    assert compare(with_gradients(attend, make, make)).replays == 8


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("is_training", [False, True])
def test_batch_norm(is_training, layout):
    def setup(compile):
        norm = nn.BatchNorm2d(4).cuda().train(is_training)
        function = lambda x: norm(norm(x + 1).relu()) + norm.running_mean.sum()  # noqa: E731
        step = with_gradients(function, lambda: randn(2, 4, 8, 8).to(memory_format=layout))(compile)
        return lambda: (step(), list(norm.buffers()), norm.running_mean._version)

    compare(setup)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_cudnn_rnn_runs_eagerly(kind):
    def setup(compile):
        rnn = kind(8, 8, num_layers=2, dropout=0.5).cuda()
        return with_gradients(lambda x: rnn(x.sin())[0] * 2, lambda: randn(5, 2, 8))(compile)

    compare(setup, breaks=["may do more than compute tensors", "unknown origin"])


@pytest.mark.parametrize("options", [{}, {"memory_budget": 0.0}])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_with_dropout(use_reentrant, options):
    def block(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).tanh())

    def setup(compile):
        compiled = compile(lambda x: checkpoint(block, x, use_reentrant=use_reentrant).sin())

        def step():
            compiled(x := randn(1, 2, 16, 16, requires_grad=True)).sum().backward()
            return x.grad

        return step

    compare(setup, **options)


@pytest.mark.falls_back("EAGER_BACKWARD")
def test_a_second_derivative_uses_the_same_dropout_mask():
    def setup(compile):
        compiled = compile(lambda x: F.dropout(x.sin()).square().sum())

        def step():
            x = randn(64, requires_grad=True)
            (first,) = torch.autograd.grad(compiled(x), x, create_graph=True)
            return first, torch.autograd.grad(first.sum(), x)

        return step

    compare(setup, eager_calls=4)


# Numbers on the host


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "expression",
    [
        "x * rate + 1",
        "x / rate - rate",
        "rate - x + rate / x",
        "x * (x > rate) + x * (x != rate)",
        "x.add(x.sin(), alpha=rate)",
        "x.addcmul(x, x.cos(), value=rate)",
        "x.addcdiv(x, x.exp(), value=rate)",
        "x.clamp_min(rate) + x.clamp_max(rate)",
        "x.masked_fill(x > 0, rate)",
        "x * x.detach().clone().fill_(rate)",
        "x * torch.full_like(x, rate)",
        "x * torch.tensor(rate, device='cuda')",
        "x * x.detach().sum().item()",
    ],
)
def test_a_number_that_changes(expression, dtype):
    function = eval(f"lambda x, rate: {expression}")
    calls = [(1 / (number + 3),) for number in range(8)]
    compare(with_gradients(function, lambda: randn(64, dtype=dtype)), calls, captures=2)


def test_tensors_move_between_devices():
    def setup(compile):
        log = torch.zeros(4)

        @compile
        def function(x, scale):
            y = x.cuda().sin() * scale + torch.tensor([1.0, 2, 3, 4], device="cuda")
            log.copy_(y.detach())
            y[0] = 2.0
            return y[torch.tensor([2, 0])].cpu() + torch.arange(2, device="cuda").cpu()

        def step():
            result = function(x := torch.randn(4, requires_grad=True), torch.rand(()))
            return result, torch.autograd.grad(result.sum(), x), log

        return step

    compare(setup)


def test_tensors_on_different_devices_raise_eagers_error():
    compiled = firstlight.compile(lambda x, y: x + y)
    for _ in range(2):
        compiled(randn(4), randn(4))
    with pytest.raises(RuntimeError, match="same device"):
        compiled(randn(4), torch.randn(4))


def test_a_failed_check_rewinds_the_generator():
    def setup(compile):
        compiled = compile(lambda x: F.dropout(x) * (2 if x.sum() > 0 else 3))
        return lambda sign: compiled(randn(64).abs() * sign)

    compare(setup, [(1,), (1,), (-1,), (1,), (-1,), (1,)], captures=2)


# Threads, streams and flags


def test_a_hook_on_autograds_device_thread_runs_each_time():
    def setup(compile):
        weight, calls = randn(4, requires_grad=True), []
        node = torch.autograd.graph.get_gradient_edge(weight).node
        node.register_hook(lambda *_: calls.append(1))
        train = compile(lambda x: (x * weight).sum().backward())
        return lambda: (train(randn(4)), weight.grad, len(calls), node.name())

    compare(setup, breaks=["would run hooks"])


def test_a_call_on_a_side_stream_stays_in_order():
    def setup(compile):
        stream = torch.cuda.Stream()
        step = with_gradients(lambda x: (x @ x).tanh(), lambda: randn(256, 256))(compile)

        def on_the_side():
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10_000_000)
                results = step()
            torch.cuda.current_stream().wait_stream(stream)
            return results

        return on_the_side

    compare(setup)


def test_a_call_that_changes_streams_breaks_the_graph_there():
    stream = torch.cuda.Stream()

    def function(x):
        y = x.sin()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)
            z = y.cos() + 1
        torch.cuda.current_stream().wait_stream(stream)
        return z * y

    compare(with_gradients(function, lambda: randn(64)), breaks=["cannot be recorded"])


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize("earlier_calls", [0, 1, 3])
def test_a_call_inside_the_programs_own_cuda_graph(earlier_calls):
    def setup(compile):
        compiled, x = compile(lambda x: F.dropout(x.sin()) + 1), randn(64)
        for _ in range(earlier_calls):
            compiled(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = compiled(x)
        return lambda: (x.copy_(randn(64)), graph.replay(), result)

    compare(setup, breaks=["a CUDA graph is being captured"])


def test_turning_cudnn_off_is_seen(monkeypatch):
    norm = nn.BatchNorm2d(4).cuda()
    compiled = firstlight.compile(norm, fullgraph=True)
    for enabled in (True, True, False, False):
        monkeypatch.setattr(torch.backends.cudnn, "enabled", enabled)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(randn(2, 4, 8, 8))
        assert any("cudnn" in event.name for event in profile.events()) == enabled


def test_the_first_use_of_cuda_may_be_inside_the_call(tmp_path):
    program = """
        import torch, firstlight

        torch.manual_seed(0)
        function = lambda x: x.to("cuda") + torch.randn(4, device="cuda")
        compiled = firstlight.compile(function, fullgraph=True)
        ours = [compiled(torch.ones(4)) for _ in range(3)]
        torch.manual_seed(0)
        torch.testing.assert_close(ours, [function(torch.ones(4)) for _ in range(3)])
        assert firstlight.stats().replays == 2
    """
    python(write(tmp_path / "program.py", program))
