"""Calls on CPU tensors have no graph break on any build of torch, with or without a driver."""

import contextlib
import warnings

import pytest
import torch
import transformers
from public import counting, python, write
from side_by_side import compare, leaf
from torch.utils.checkpoint import checkpoint

import firstlight

QUERIES = """
    torch.cuda.is_available()
    torch.cuda.device_count()
    torch.cuda.current_device()
    torch.cuda.is_bf16_supported()
    torch.cuda.is_current_stream_capturing()
    torch.cuda.get_arch_list()
    torch.cuda.get_device_name(device="cuda")
    torch.cuda.get_device_capability()
    torch.cuda.get_device_properties(0).total_memory
    torch.cuda.current_stream().device
    torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.accelerator.is_available()
    torch.accelerator.device_count()
    torch.accelerator.current_accelerator(check_available=True)
    torch.accelerator.current_device_index()
    torch.accelerator.current_stream().is_capturing()
    torch.backends.cudnn.is_available()
    torch.backends.cudnn.version()
    torch.backends.cudnn.benchmark
    torch.backends.cuda.matmul.allow_tf32
    torch.backends.mps.is_available()
    torch.backends.quantized.supported_engines
    torch.xpu.is_available()
    torch.xpu.device_count()
    torch.mtia.is_available()
    entered(torch.cuda.device(0))
    entered(torch.cuda.device_of(torch.ones(1)))
    entered(torch.cuda.stream(None))
    entered(torch.accelerator.device_index(0))
    entered(torch.autocast("cuda", torch.bfloat16))
"""


def entered(context):
    with context:
        return torch.is_autocast_enabled("cuda")


def assert_runs_kernels(setup, calls=4):
    with counting() as counts:
        compare(setup, calls=calls)
    assert counts.kernels_built + counts.kernels_loaded and not counts.eager_calls


@pytest.mark.filterwarnings("ignore:.*Disabling autocast")
@pytest.mark.parametrize("query", [line.strip() for line in QUERIES.strip().splitlines()])
def test_a_query_gives_eagers_answer_or_error(query):
    ask = eval(f"lambda: {query}")

    def function(x):
        try:
            answer = ask()
        except (RuntimeError, AssertionError) as error:
            answer = str(error)
        return x.sin() + 1, answer

    def setup(compile):
        compiled = compile(function)
        return lambda: compiled(torch.randn(8))

    assert_runs_kernels(setup)


def test_a_stream_is_known_by_its_numbers():
    def setup(compile):
        stream = torch.Stream(device="cpu")

        @compile
        def function(x):
            names = ("stream_id", "device_index", "device_type")
            twin = torch.Stream(**{name: getattr(stream, name) for name in names})
            return x.sin() + 1, twin == stream, twin.is_capturing(), twin.device

        return lambda: function(torch.randn(8))

    assert_runs_kernels(setup)


def test_an_answer_that_changes_is_seen(monkeypatch):
    compiled = firstlight.compile(lambda x: x * torch.cuda.device_count(), fullgraph=True)
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    for count in (2, 2, 3, 3):
        monkeypatch.setattr(torch.cuda, "_cached_device_count", count)
        assert compiled(torch.ones(2)).tolist() == [count, count]
    report = firstlight.explain(compiled)
    assert [graph.replays for graph in report.graphs] == [1, 1]
    assert "device_count()" in str(report)


def test_a_query_that_stops_raising_is_seen(monkeypatch):
    def function(x):
        with contextlib.suppress(RuntimeError, AssertionError):
            torch.cuda.init()
            return x + 1
        return x - 1

    compiled = firstlight.compile(function, fullgraph=True)
    for is_ready in (False, False, True, True):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda is_ready=is_ready: is_ready)
        monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
        assert compiled(torch.zeros(1)).item() == (1 if is_ready else -1)
    assert [graph.replays for graph in firstlight.explain(compiled).graphs] == [1, 1]


def test_no_guard_sets_a_flag(monkeypatch):
    def function(x, turns_off):
        if turns_off:
            torch.backends.cudnn.enabled = False
        return x + 1

    # Importing torch's own test utilities forbids setting flags.
    monkeypatch.setitem(
        torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True
    )
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)
    compiled = firstlight.compile(function)
    for turns_off, size in [(True, 2), (True, 2), (False, 2), (False, 2)]:
        torch.backends.cudnn.enabled = True
        compiled(torch.ones(size), turns_off)
        assert torch.backends.cudnn.enabled is not turns_off
    assert "_set_cudnn_enabled cannot be recorded" in str(firstlight.explain(compiled))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "Adadelta", "NAdam"])
def test_an_optimizer(name):
    def setup(compile):
        weight = leaf(8)
        update = compile(getattr(torch.optim, name)([weight]).step)

        def step():
            weight.grad = torch.randn(8)
            update()
            return weight

        return step

    assert_runs_kernels(setup, calls=5)


def test_a_step_under_a_default_device():
    """The default device is a function mode, which also sees changes to grad mode."""

    def setup(compile):
        weight = leaf(8)
        optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)

        @compile
        def train():
            optimizer.zero_grad()
            (weight * torch.randn(8)).square().sum().backward()
            optimizer.step()

        return lambda: (train(), weight, torch.is_grad_enabled())

    with torch.device("cpu"):
        assert_runs_kernels(setup)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_step_with_autocast_and_a_gradient_scaler(device):
    """Programs ask for CUDA even without a GPU. Torch then disables autocast and the scaler."""

    def setup(compile):
        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(device, enabled=device == "cpu", growth_interval=2)

        @compile
        def train(x):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        return lambda: (train(torch.randn(4, 8)), model.weight, scaler.get_scale())

    with warnings.catch_warnings(action="ignore"):
        assert_runs_kernels(setup, calls=5)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint(use_reentrant):
    def setup(compile):
        block = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Tanh())
        compiled = compile(lambda x: checkpoint(block, x, use_reentrant=use_reentrant).sin())

        def step():
            compiled(x := leaf(4, 8)).sum().backward()
            return x.grad

        return step

    assert_runs_kernels(setup)


def test_generation_has_no_graph_break():
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 50}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None, pad_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    compiled = firstlight.compile(model, fullgraph=True)
    for prompt in torch.randint(1, 50, (3, 2, 5)):
        with counting() as counts:
            tokens = compiled.generate(prompt, max_new_tokens=6)
        assert torch.equal(tokens, model.generate(prompt, max_new_tokens=6))
    assert (counts.replays, counts.captures, counts.eager_calls) == (6, 0, 0)
    assert firstlight.stats().kernels_built


def test_cuda_is_not_initialized_where_eager_leaves_it_alone(tmp_path):
    program = """
        import torch, firstlight

        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())

        @firstlight.compile(fullgraph=True)
        def function(x):
            with torch.autocast("cpu"), torch.cuda.device_of(x):
                return model(x).sum() * (1 + torch.cuda.is_available() + torch.cuda.device_count())

        for _ in range(3):
            function(torch.randn(2, 4)).backward()
        assert firstlight.stats().replays == 4 and not torch.cuda.is_initialized()
    """
    python(write(tmp_path / "program.py", program))
