"""An op that calls other ops sees the modes that it sees in eager, in a capture and in a replay."""

import contextlib
import copy
import functools
import itertools
import warnings

import pytest
import torch
from outcomes import assert_same, snapshot
from public import counting
from sweeps.comparing import assert_rounds_alike
from torch import Tensor, nn
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

import firstlight

_names = (f"modes::op{i}" for i in itertools.count())
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


def custom_op(kernel):
    return torch.library.custom_op(next(_names), kernel, mutates_args=())


def plain_op(kernel):
    """This op has no autograd kernel."""
    name = next(_names)
    torch.library.define(name, "(Tensor x) -> Tensor")
    torch.library.impl(name, "cpu", kernel)
    return getattr(torch.ops.modes, name.partition("::")[2])


@contextlib.contextmanager
def autocast_in(mode, dtype=torch.bfloat16):
    with mode(), torch.autocast("cpu", dtype):
        yield


def check(function, inputs, modes=contextlib.nullcontext, fullgraph=True, **options):
    """Every call agrees with eager, and the last is a replay. Returns the compiled function."""
    compiled = firstlight.compile(function, fullgraph=fullgraph, **options)
    for x in inputs:
        with modes():
            expected = snapshot(function(x))
        with modes(), counting() as counts:
            assert_same(snapshot(compiled(x)), expected)
    assert (counts.captures, counts.replays > 0) == (0, True)
    return compiled


def randoms(*shape, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype) for _ in range(3)]


def gram(x: Tensor) -> Tensor:
    return x @ x.t()


def programs():
    weight, linear = torch.randn(8, 8), nn.Linear(8, 8)
    gru, bilinear, op = nn.GRU(8, 8), nn.Bilinear(8, 8, 4), custom_op(gram)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    return {
        # Autocast reaches into these kernels.
        "encoder layer": lambda x: layer(x[None]),
        "affine_grid": lambda x: functional.affine_grid(x[None, :2, :3], (1, 1, 9, 9), False),
        "pinv": lambda x: torch.linalg.pinv(x),
        "bilinear": lambda x: bilinear(x, x),
        "custom op": lambda x: op(x) + 1,
        # The outer op's autocast rule turns autocast off inside these.
        "pinverse": lambda x: x.pinverse(),
        "cdist": lambda x: torch.cdist(x, weight, compute_mode="use_mm_for_euclid_dist"),
        # These reach a dispatch mode whole under inference mode.
        "einsum": lambda x: torch.einsum("bi,ij->bj", linear(x), weight),
        "tensordot": lambda x: torch.tensordot(x, weight, 1),
        "multi_dot": lambda x: torch.linalg.multi_dot([x, weight, weight]),
        "GRU": lambda x: gru(linear(x))[0],
    }


@pytest.mark.parametrize("backend", [None, "aten"])
@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("name", programs())
def test_autocast_around_the_call(name, mode, backend):
    options = {"backend": backend} if backend else {}
    check(programs()[name], randoms(6, 8), functools.partial(autocast_in, mode), **options)


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("name", ["pinv", "pinverse", "custom op", "einsum"])
def test_autocast_inside_the_call_with_symbolic_sizes(name, mode):
    program = programs()[name]

    def twice(x):
        with torch.autocast("cpu", torch.float16):
            half = program(x)
        return half, program(x)

    check(twice, [torch.randn(rows, 8) for rows in (3, 4, 5, 6)], mode)


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
def test_a_backward_that_autocast_has_broken_fails_as_in_eager():
    def program(x):
        return torch.linalg.pinv(x * 2)

    for function in (program, *[firstlight.compile(program)] * 3):
        with torch.autocast("cpu"):
            out = function(torch.randn(4, 4, requires_grad=True))
        with pytest.raises(RuntimeError, match="same dtype"):
            out.sum().backward()


def test_an_op_that_autocast_has_a_rule_for_sees_none():
    def kernel(x: Tensor) -> Tensor:
        return x @ x.t()

    op = custom_op(kernel)
    op.register_autocast("cpu", torch.float32)
    check(lambda x: op(x.bfloat16()), randoms(4, 4), functools.partial(autocast_in, torch.no_grad))


def test_a_subclass_keeps_autocast_from_its_inner_ops():
    def program(x):
        return torch.linalg.pinv(x)

    compiled = firstlight.compile(program, fullgraph=True)
    for x in randoms(4, 4):
        pair = TwoTensor(x, x + 1)
        with autocast_in(torch.no_grad):
            torch.testing.assert_close(compiled(pair).b, program(pair).b)


def test_a_kernel_leaves_no_cast_without_history_in_the_cache():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    compiled = firstlight.compile(layer, fullgraph=True)
    for x in randoms(2, 3, 8):
        with torch.autocast("cpu"):
            with torch.no_grad():
                compiled(x)
            assert layer.linear1(x).grad_fn.next_functions[0][0] is not None
            torch.autograd.grad(layer.linear1(x).sum(), layer.linear1.weight)


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize("name", ["pinv", "pinverse", "cdist", "custom op", "einsum"])
def test_the_rest_of_a_refused_call(name):
    program = programs()[name]

    def in_inference_mode(x):
        with autocast_in(torch.inference_mode):
            print(end="")
            return program(x)

    compiled = firstlight.compile(in_inference_mode)
    for x in randoms(6, 8):
        torch.testing.assert_close(compiled(x), in_inference_mode(x))


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_transformer_under_autocast_keeps_its_kernels(mode):
    layer = nn.TransformerDecoderLayer(16, 2, 32, batch_first=True).eval()
    wide, compiled = copy.deepcopy(layer).double(), firstlight.compile(layer, fullgraph=True)
    with counting() as counts:
        for x in randoms(2, 4, 16):
            with autocast_in(mode):
                actual, expected = compiled(x, x), layer(x, x)
            assert_rounds_alike(actual, expected, functools.partial(wide, x.double(), x.double()))
    assert counts.replays == 2 and counts.kernels_built > 0


@pytest.mark.parametrize("mode", MODES)
def test_conjugates_and_negations_inside_a_kernel(mode):
    def autocorrelation(x: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(x)
        return torch.fft.irfft(spectrum * spectrum.conj()) + spectrum.conj().imag[1]

    op = custom_op(autocorrelation)
    check(lambda x: op(x) + 1, randoms(16), mode)
    check(lambda x: torch.linalg.pinv(x), randoms(4, 4, dtype=torch.complex128), mode)


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize("mode", MODES)
def test_conjugates_inside_an_op_that_is_made_of_others(mode):
    def program(x):
        return (torch.linalg.vecdot(x, x + 1) + torch.cov(x)[0] + torch.fft.hfft(x)[:, 0]) * 2

    check(program, randoms(3, 5, dtype=torch.complex64), mode, fullgraph=False)


def slope(x: Tensor) -> Tensor:
    with torch.enable_grad():
        point = x.detach().requires_grad_()
        return torch.autograd.grad(point.sin().sum(), point)[0]


@pytest.mark.parametrize("mode", MODES[:2])
def test_autograd_and_transforms_inside_a_kernel(mode):
    def force(x: Tensor) -> Tensor:
        return torch.func.vmap(torch.func.grad(lambda t: t.sin().sum()))(x)

    first, second = custom_op(force), plain_op(slope)
    check(lambda x: first(x * 2) + second(x), randoms(3, 4), mode)


@pytest.mark.parametrize("outer", MODES)
@pytest.mark.parametrize("inner", MODES[:2])
def test_a_kernel_sees_the_grad_mode_of_its_call(outer, inner):
    op = plain_op(lambda x: x + torch.is_grad_enabled() + 2 * torch.is_inference_mode_enabled())

    def program(x):
        with inner():
            y = op(x)
        return op(y * 2)

    check(program, randoms(4), outer)


def test_a_kernel_outside_the_inference_mode_of_the_call():
    op = plain_op(slope)

    def program(x):
        y = op(x * 2)
        with torch.inference_mode():
            return y + 1

    check(program, randoms(4))


def test_a_function_mode_inside_a_kernel():
    def kernel(x: Tensor) -> Tensor:
        with torch.device("meta"):
            return x + torch.ones(1).is_meta

    op = custom_op(kernel)
    check(lambda x: op(x) * 2, randoms(4))


@pytest.mark.filterwarnings("ignore:.*autograd kernel", "ignore::firstlight.FallbackWarning")
def test_an_op_whose_derivative_comes_from_its_inner_ops():
    op = plain_op(lambda x: x.sin())
    compiled = firstlight.compile(lambda x: op(x * 2) * 3)
    for x in randoms(4):
        (gradient,) = torch.autograd.grad(compiled(x.requires_grad_()).sum(), x)
        torch.testing.assert_close(gradient, 6 * (2 * x).cos())
    causes = [graph.split.detail for graph in firstlight.explain(compiled).graphs if graph.split]
    assert "leaves its derivative to the ops in its kernel" in causes[0]


def warnings_of(function, inputs):
    counts = []
    for x in inputs:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", firstlight.FallbackWarning)
            result = function(x)
        counts.append((result, len(caught)))
    return counts


def root(x: Tensor) -> Tensor:
    import numpy as np

    return torch.from_numpy(np.sqrt(x.numpy()[-3:]))


@pytest.mark.parametrize("positives", [(5, 5, 4, 6, 2, 1, 5, 2), (2, 2, 2, 1, 5, 6, 5, 2)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0].var(correction=2),
        lambda x: torch.cov(x.expand(2, 8), fweights=(x > 0).long(), correction=2),
        lambda x: torch.nonzero(x > 0, out=torch.empty(5, 1, dtype=torch.long)) + 1,
        custom_op(root),
    ],
    ids=["var", "cov", "out", "custom op"],
)
def test_a_warning_that_depends_on_values(function, positives):
    inputs = [torch.arange(8.0) - 7.5 + count for count in positives]
    expected = warnings_of(function, inputs)
    assert {count for _, count in expected} == {0, 1}
    assert_same(warnings_of(firstlight.compile(function), inputs), expected)
