"""A wrapper whose dispatch reads settings, which may change before the backward."""

import weakref

import pytest
import torch
from side_by_side import as_in_eager, compare, failure_of, leaf


def wrapper_class(unwrap):
    """Each op on the wrapper, even a detach, runs on `unwrap` of its inner tensor."""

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


@pytest.mark.falls_back("EAGER_BACKWARD")
@pytest.mark.parametrize("in_forward", [True, False])
def test_a_setting_that_chooses_other_ops_for_the_backward(in_forward):
    def setup(compile):
        settings = {"rounds": False}

        def unwrap(inner):
            return (inner * 4).round() * 0.25 if settings["rounds"] else inner

        weight = wrapper_class(unwrap)(torch.randn(5, 5))
        fn = compile(lambda x: torch.nn.functional.linear((x * weight).sin(), weight).cos())

        def step():
            settings["rounds"] = in_forward
            out = fn(x := leaf())
            settings["rounds"] = not in_forward
            out.sum().backward()
            return out, x.grad

        return step

    compare(setup)


@pytest.mark.parametrize("is_also_saved_bare", [False, True])
def test_a_part_of_a_saved_wrapper_changes_in_place(is_also_saved_bare):
    def setup(compile):
        weight = wrapper_class(lambda inner: inner * 2)(torch.randn(5))
        fn = compile(lambda x: (x * weight).sin() * (weight.inner if is_also_saved_bare else 3))

        def step():
            out = fn(x := leaf())
            weight.inner.mul_(0.5)
            failure = failure_of(out.sum().backward)
            assert (failure is not None) == is_also_saved_bare
            return failure, x.grad

        return step

    compare(setup)
