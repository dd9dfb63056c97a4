"""Whatever the recorder cannot see must be checked on each replay, or run eagerly."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from side_by_side import as_in_eager, compare
from torch._subclasses import FakeTensor
from torch.nn.utils.rnn import pack_padded_sequence

import firstlight
from firstlight.eager import shape_only

ARRAY = np.zeros(3, dtype=np.float32)


def lengths():
    return torch.randint(1, 4, (2,), dtype=torch.int32)


def ctc(n):
    scores = torch.arange(48.0).sin().view(6, 2, 4).log_softmax(2)
    return F.ctc_loss(scores, torch.tensor([[1, 2, 3]] * 2), n + 3, n)


CHECKED = {
    "tolist": lambda n: torch.ones(n.tolist()),
    "tensor of tensors": lambda n: torch.tensor([n[0], n[1]]),
    "tensor_split": lambda n: torch.arange(6).tensor_split(n.long()),
    "slice bounds": lambda n: torch.arange(6)[n[0] : n[0] + n[1]],
    "size": lambda n: torch.zeros(n[0], n[1]),
    "range": lambda n: torch.tensor([float(i) for i in range(n[0])]),
    "repeats": lambda n: n.repeat_interleave(n),
    "lengths of a loss": ctc,
    "packed lengths": lambda n: pack_padded_sequence(torch.eye(2, 4), n, True, False).data,
    "one_hot": lambda n: F.one_hot(n.long()),
}
UNSEEN = {
    "numpy": (lambda n: torch.tensor(n.numpy().sum()), "OPAQUE_CALL"),
    "from_numpy": (lambda n: torch.from_numpy(ARRAY) + n[0], "OPAQUE_CALL"),
    "data_ptr": (lambda n: n + n.data_ptr() % 2, "HIDDEN_DATA_READ"),
    "apply_": (lambda n: n.clone().apply_(abs), "HIDDEN_DATA_READ"),
    "reads what it writes": (lambda n: (x := n.repeat(2)).add_(x[:1].expand(4)), "ALIASED_WRITE"),
    "version": (lambda n: n + n._version, "UNSUPPORTED_OP"),
    "sparse": (lambda n: n.to_sparse().to_dense(), "UNSUPPORTED_TENSOR"),
    "seeding": (lambda n: torch.manual_seed(int(n[0])) and torch.rand(2), "OPAQUE_CALL"),
}


def varying(program):
    def setup(compile):
        compiled = compile(program)

        def step():
            ARRAY[:] = torch.randn(3).numpy()
            return compiled(lengths())

        return step

    return setup


@pytest.mark.parametrize("name", CHECKED)
def test_a_read_of_values_is_checked(name):
    compare(varying(CHECKED[name]), calls=25, kernels=0)


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize("name", UNSEEN)
def test_an_unseen_read_is_never_recorded(name):
    program, reason = UNSEEN[name]
    compare(varying(program), calls=6, refusal=reason)


@as_in_eager(calls=8)
def test_a_storage_offset_that_is_relied_on_is_guarded(compile):
    f = compile(lambda x: (x.as_strided((2,), (1,), 2) + 0, x.storage_offset()))
    return lambda: f(torch.randn(9)[int(torch.randint(2, ())) :][:6])


@as_in_eager
def test_layouts_changed_in_place_and_out_arguments(compile):
    def program(x):
        out = torch.empty(0)
        torch.add(x, 1, out=out)
        y = (x * 2).t_().unsqueeze_(0).relu_()
        return out, y, x.view(torch.int32)[0]

    f = compile(program)

    def step():
        results = f(torch.randn(2, 3))
        return [(t, t.stride(), t._version, t._base is None) for t in results]

    return step


@as_in_eager
def test_inference_mode_inside(compile):
    f = compile(torch.inference_mode()(lambda x, w: (F.linear(x, w).relu()[0], x[1])))
    return lambda: [(t, t.is_inference()) for t in f(torch.randn(2, 3), torch.randn(4, 3))]


@as_in_eager(calls=10)
def test_a_failed_check_rewinds_the_generators(compile):
    own = torch.Generator().manual_seed(3)

    def program(x):
        noise = torch.rand(3) + torch.rand(3, generator=own)
        return noise if x > 0 else -noise

    f = compile(program)
    return lambda: f(torch.randn(()))


def test_another_device_replays_through_aten_and_says_so():
    firstlight.reset()
    f = firstlight.compile(lambda x: (x @ x).relu(), fullgraph=True)
    f(torch.empty(3, 3, device="meta"))
    with pytest.warns(firstlight.FallbackWarning, match="meta"):
        assert f(torch.empty(3, 3, device="meta")).device.type == "meta"
    assert firstlight.stats().replays == 1


def test_no_fake_tensor_is_made(monkeypatch):
    monkeypatch.setattr(FakeTensor, "__new__", None)
    f = firstlight.compile(lambda x: F.gelu(x @ x).softmax(0).sum(), fullgraph=True)
    for _ in range(2):
        f(torch.randn(3, 3, requires_grad=True)).backward()
    assert firstlight.explain(f).graphs[0].replays == 1


def test_a_layout_is_learnt_once_for_each_signature():
    calls = []

    class Counted:
        def __call__(self, *args):
            calls.append(args)
            return torch.ops.aten.mul.Scalar(*args)

    counted, run, mask = Counted(), shape_only.DryRunner(), torch.ones(3, 2, dtype=torch.bool).t()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shape_only, "_strategy", lambda func: None)
        results = [run(counted, (mask, k), {}) for k in (1, 1.0, True, 1, 1.0, True)]
    assert len(calls) == 3
    assert [t.dtype for t in results] == [torch.int64, torch.float32, torch.bool] * 2
    assert all(t.stride() == (1, 2) for t in results)


def test_a_module_made_inside_once_dynamo_watches_them_all():
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    layers = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU())

    def setup(compile):
        f = compile(lambda x: layers[:1](x))
        return lambda: f(torch.randn(3))

    compare(setup)


def test_an_error_of_an_op_that_the_program_catches_is_no_fault_of_ours():
    def sample(weights):
        try:
            return torch.multinomial(weights, 1) + 1
        except RuntimeError:
            return weights.sum()

    def setup(compile):
        f, signs = compile(sample), iter([1, 1, -1, -1, -1, 1])
        return lambda: f(next(signs) * torch.rand(3))

    before = firstlight.stats().replays
    runs = []
    for compile in (lambda fn: fn, firstlight.compile):
        torch.manual_seed(0)
        step = setup(compile)
        runs.append([step() for _ in range(6)])
    torch.testing.assert_close(*runs)
    assert firstlight.stats().replays == before + 2  # the second call, and the last
