"""Wrapper subclasses as inputs, parameters, outputs and tangents."""

import cProfile
from collections import Counter

import pytest
import torch
from public import counting
from side_by_side import as_in_eager, leaf
from torch import nn
from torch.autograd import grad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves, tree_map_only

import firstlight

flattenings = Counter()


class Labelled(torch.Tensor):
    def __new__(cls, inner, label):
        return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

    def __init__(self, inner, label):
        self.inner, self.label = inner, label

    def __tensor_flatten__(self):
        flattenings[id(self)] += 1
        return ["inner"], self.label

    @classmethod
    def __tensor_unflatten__(cls, parts, label, shape, strides):
        return cls(parts["inner"], label)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        label = next(x.label for x in tree_leaves(args) if isinstance(x, cls))
        result = func(*tree_map_only(cls, lambda x: x.inner, args), **kwargs or {})
        return tree_map_only(torch.Tensor, lambda x: cls(x, label), result)


class Coercible(Labelled):
    def __coerce_same_metadata_as_tangent__(self, label, kind=None):
        return Coercible(self.inner, label)


def pair(*shape):
    return TwoTensor(torch.randn(shape), torch.randn(shape))


@as_in_eager
def test_nested_wrappers(compile):
    f = compile(lambda x: (x.sin() * x).tanh())

    def step():
        x = TwoTensor(pair(3, 4), pair(3, 4)).requires_grad_()
        out = f(x)
        return out, grad(out, x, TwoTensor(pair(3, 4), pair(3, 4)))

    return step


@as_in_eager
def test_a_wrapped_parameter_and_a_plain_one(compile):
    net = nn.Linear(4, 3)
    net.weight = nn.Parameter(pair(3, 4))
    f = compile(net)

    def step():
        out = f(torch.randn(2, 5, 4))
        return out, grad(out.square().sum(), (net.weight, net.bias))

    return step


@pytest.mark.falls_back("EAGER_BACKWARD")
@as_in_eager
def test_tangents_of_unexpected_kinds(compile):
    f = compile(lambda x: x.cos() * x)

    def step():
        wrapped, plain = Labelled(torch.randn(5), "red").requires_grad_(), leaf()
        return (
            grad(f(wrapped), wrapped, torch.randn(5)),
            grad(f(wrapped), wrapped, Labelled(torch.randn(5), "blue")),
            grad(f(plain), plain, pair(5)),
        )

    return step


@as_in_eager
def test_a_wrapper_changed_in_place(compile):
    f = compile(lambda x: x.mul_(2).sum())

    def step():
        x = pair(4)
        return f(x), x, x._version

    return step


def backward_replays(out, x, tangent):
    before = firstlight.stats().replays
    (gradient,) = grad(out, x, tangent)
    assert firstlight.stats().replays == before + 1
    return gradient


def test_each_wrapper_of_a_tangent_is_flattened_once():
    def nested(tensor):
        return Labelled(Labelled(tensor, "in"), "out")

    f = firstlight.compile(lambda x: x.exp(), fullgraph=True)
    f(nested(torch.randn(2, 3)).requires_grad_())
    values, direction = torch.randn(2, 3), torch.randn(3, 2).t()
    x, tangent = nested(values).requires_grad_(), nested(direction)
    out = f(x)
    flattenings.clear()
    gradient = backward_replays(out, x, tangent)
    assert flattenings == {id(tangent): 1, id(tangent.inner): 1}
    torch.testing.assert_close(gradient.inner.inner, values.exp() * direction)


def test_a_tangent_with_other_metadata_is_coerced():
    f = firstlight.compile(lambda x: x.exp(), fullgraph=True)
    f(Coercible(torch.randn(3), "red").requires_grad_())
    x = Coercible(torch.randn(3), "red").requires_grad_()
    gradient = backward_replays(f(x), x, Coercible(torch.ones(3), "blue"))
    assert gradient.label == "red"
    torch.testing.assert_close(gradient.inner, x.inner.exp())


@pytest.mark.falls_back("EAGER_BACKWARD")
def test_a_tangent_that_eager_rejects_is_named():
    class Stubborn(Labelled):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise ValueError("no arithmetic")

    f = firstlight.compile(lambda x: (x.cos(), x.exp()), fullgraph=True)
    for _ in range(2):
        x = pair(3).requires_grad_()
        outputs = f(x)
    with pytest.raises(ValueError, match=r"Output 1 .* a TwoTensor gradient, and got a Stubborn"):
        grad(outputs[1], x, Stubborn(torch.ones(3), "red"))


def test_a_saved_output_that_changes_is_noticed_and_costs_no_dispatch():
    compiled = firstlight.compile(lambda x: x.tanh(), fullgraph=True)
    x, tangent = (TwoTensor(torch.randn(3), torch.randn(3)) for _ in range(2))
    compiled(x.requires_grad_())
    with counting() as counts, cProfile.Profile() as profile:
        torch.autograd.grad(compiled(x), x, tangent)
    called = {entry.code for entry in profile.getstats()}
    assert counts.replays == 2 and TwoTensor.__tensor_flatten__.__code__ in called
    assert TwoTensor.__torch_dispatch__.__code__ not in called
    changed = compiled(x).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(changed, x, tangent)
