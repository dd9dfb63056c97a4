"""A wrapper whose dispatch reads settings, which may change before the backward."""

import weakref

import pytest
import torch
from side_by_side import as_in_eager, leaf


def wrapper_class(unwrap):
    """Each op on it, a detach too, runs on what `unwrap` makes of its inner tensor."""

    class Weight(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @staticmethod
        def __new__(cls, inner):
            self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
            self.inner = inner
            return self

        def __tensor_flatten__(self):
            return ["inner"], None

        @staticmethod
        def __tensor_unflatten__(parts, metadata, shape, strides):
            return Weight(parts["inner"])

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            args = [unwrap(x.inner) if isinstance(x, Weight) else x for x in args]
            return func(*args, **(kwargs or {}))

    return Weight


@pytest.mark.falls_back("EAGER_BACKWARD")
@as_in_eager
def test_a_second_gradient_where_a_detach_gives_a_plain_tensor(compile):
    weight = wrapper_class(lambda inner: inner * 2)(torch.randn(5))
    fn = compile(lambda x: (x * weight).sin())

    def step():
        x = leaf()
        (slope,) = torch.autograd.grad(fn(x).sum(), x, create_graph=True)
        slope.sum().backward()
        return slope, x.grad

    return step


@as_in_eager(calls=4)
def test_a_setting_behind_a_weak_reference(compile):
    class Owner:
        pass

    owner, scales = Owner(), iter([2.0, 2.0, 3.0, 3.0])
    reference = weakref.ref(owner)
    weight = wrapper_class(lambda inner: inner * reference().scale)(torch.randn(5))
    fn = compile(lambda x: (x * weight).sin())

    def step():
        owner.scale = next(scales)
        return fn(torch.randn(5))

    return step
