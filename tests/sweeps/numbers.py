"""Varies each Python float in PyTorch's OpInfo samples, and compares every call with eager.

scripts/sweep numbers [--samples N] [--dtype NAME] [OP...]
"""

import argparse
import collections
import functools
import math
import warnings

import torch
from public import counting
from sweeps.comparing import assert_all_alike
from sweeps.samples import widened
from torch.utils._pytree import tree_leaves, tree_map_only

import firstlight

ORDINARY = (0.93, 0.81, 0.77, 0.62, 0.69)  # times the sample's value; the last three must replay
SPECIAL = (0.5, 2.0, -0.5, 0.3, 3.0, -1.0, -2.3, 1.0, 0.0, -0.0, 1e-30, 1e39, math.inf, math.nan)
# These make a tensor whose size or whose cost grows with the number, or leave memory unwritten.
UNBOUNDED = ("arange", "range", "interpolate", "upsample", "fractional", "empty")


def float_keys(sample):
    values = {**dict(enumerate((sample.input, *sample.args))), **sample.kwargs}
    return [key for key, value in values.items() if type(value) is float]


def cases(info, dtype, limit):
    """Yields samples with the key of a float, up to `limit` times for each key."""
    if dtype not in info.supported_dtypes("cpu"):
        return
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    seen = collections.Counter()
    for sample in info.sample_inputs("cpu", dtype, requires_grad=has_gradient):
        tensors = [x for x in tree_leaves((sample.input, sample.args)) if torch.is_tensor(x)]
        if all(x.layout is torch.strided and x.numel() > 0 for x in tensors):
            for key in float_keys(sample):
                seen[key] += 1
                if seen[key] <= limit:
                    yield sample, key


def _outcome(function, args, kwargs, convert=lambda x: x):
    def fresh(x):
        return convert(x.detach().clone()).requires_grad_(x.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, fresh, (args, kwargs))
    leaves = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.requires_grad]
    torch.manual_seed(1)
    try:
        results = tree_leaves(function(*args, **kwargs))
        roots = [x for x in results if torch.is_tensor(x) and x.requires_grad]
        tangents = [(torch.arange(x.numel()) % 7 - 2.5).view(x.shape).to(x.dtype) for x in roots]
        gradients = torch.autograd.grad(roots, leaves, tangents, allow_unused=True) if roots else ()
    except firstlight.CaptureError:
        raise
    except (RuntimeError, ValueError, OverflowError, ZeroDivisionError, AssertionError) as error:
        return f"{type(error).__name__}: {error}"
    return dict(enumerate([*results, *gradients, torch.rand(2)]))


def check(info, sample, key):
    """Asserts that all calls agree with eager. Returns whether the ordinary values replayed."""
    op = _unwrapped(info)
    firstlight.reset()  # Equal code would share the captures of another sample.
    compiled = firstlight.compile(lambda *args, **kwargs: op(*args, **kwargs))
    values = {**dict(enumerate((sample.input, *sample.args))), **sample.kwargs}
    start = values[key] if 0 < abs(values[key]) < math.inf else 0.9
    special = () if any(name in info.name for name in UNBOUNDED) else SPECIAL
    has_settled = True
    for index, number in enumerate([*(start * factor for factor in ORDINARY), *special]):
        given = values | {key: number}
        args = [x for name, x in given.items() if type(name) is int]
        kwargs = {name: x for name, x in given.items() if type(name) is str}
        expected = _outcome(op, args, kwargs)
        with counting() as counts:
            actual = _outcome(compiled, args, kwargs)
        if 2 <= index < len(ORDINARY) and type(expected) is not str:
            has_settled &= counts.replays > 0 and counts.captures == counts.eager_calls == 0
        where = f"{info.name} with {key} = {number}"
        if str in (type(actual), type(expected)):
            assert actual == expected, f"{where}: {actual} is not {expected}"
            continue
        try:
            exact = functools.partial(_outcome, op, args, kwargs, widened)
            assert_all_alike(actual, expected, exact)
        except AssertionError as error:
            raise AssertionError(f"{where}: {error}") from None
    return has_settled


def _unwrapped(info):
    """OpInfo seeds each random op itself, which is a graph break. Return the op without that."""
    op = info.op
    code = getattr(op, "__code__", None)
    if code is None or "wrapper_set_seed" not in code.co_names:
        return op
    spy = {"wrapper_set_seed": lambda function, *args, **kwargs: function(*args, **kwargs)}
    return type(op)(code, op.__globals__ | spy, closure=op.__closure__)


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    verdicts = collections.defaultdict(list)
    for info in (x for x in op_db if not options.ops or x.name in options.ops):
        for sample, key in cases(info, getattr(torch, options.dtype), options.samples):
            try:
                verdict = "settles" if check(info, sample, key) else "recaptures"
            except (AssertionError, firstlight.CaptureError) as error:
                verdict = "differs"
                print(" ".join(str(error).split())[:300], flush=True)
            verdicts[verdict].append(f"{info.name}({key})")
    for verdict, names in verdicts.items():
        print(verdict, len(names), *sorted(set(names)) if verdict != "settles" else ())
    return "differs" in verdicts


if __name__ == "__main__":
    raise SystemExit(main())
