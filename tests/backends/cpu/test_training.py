"""The ops of a backward pass have kernels, and give eager's gradients."""

import pytest
import torch
from backends.cpu.agreement import check
from torch.nn import functional as f

TARGETS = [3, 0, 5, -100, 2, 2]


def batch_norm(training):
    def fn(x, w, b):
        mean, variance = b.detach() * 0.1, w.detach().abs() + 0.5
        return f.batch_norm(x, mean, variance, w, b, training) + (mean * variance)[:, None]

    return fn


LAYERS = {
    "layer norm": lambda x, w, b: f.layer_norm(x.mT, (12,), w, b),
    "group norm": lambda x, w, b: f.group_norm(x, 3, w, b),
    "batch norm": batch_norm(True),
    "frozen batch norm": batch_norm(False),
    "softmax": lambda x, w, b: (x.mT * w).softmax(-1) + (x.mT + b).log_softmax(1),
    "activations": lambda x, w, b: f.silu(f.gelu(x.mT * w).tanh() + b).sigmoid().relu(),
    "tanh gelu": lambda x, w, b: f.gelu(x.mT * w + b, approximate="tanh"),
    "mse": lambda x, w, b: f.mse_loss(x.mT * w, b.expand(6, 33, 12)),
    "cross entropy": lambda x, w, b: f.cross_entropy(x[..., 0] * w + b, torch.tensor(TARGETS)),
    "weighted nll": lambda x, w, b: f.nll_loss(
        x[..., 0] + w + b, torch.tensor(TARGETS), w.detach().abs()
    ),
    "slices": lambda x, w, b: x[1:4, :, 5] * w + x[::2, :, -1] * b,
    "linear": lambda x, w, b: f.linear(x.mT, w[:, None] * b, b),
}


@pytest.mark.parametrize("name", LAYERS)
def test_forward_and_backward_need_no_library_call(name):
    def fn(*tensors):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in tensors]
            result = LAYERS[name](*leaves)
            return result.detach(), *torch.autograd.grad(result, leaves, result.detach().cos())

    check(fn, torch.randn(6, 12, 33), torch.randn(12), torch.randn(12))
