"""PyTorch's OpInfo samples, captured at two sizes and replayed at others, with their gradients.

PYTHONPATH=tests python -m capture.symbolic.resized_samples [--backend aten] [name ...]
"""

import argparse
import contextlib
import operator
import random
import warnings
from collections import Counter
from unittest import mock

import torch
from public import compile_afresh, counting
from sweeps import samples
from sweeps.comparing import assert_all_alike
from torch.utils._pytree import tree_leaves, tree_map

import firstlight


def resized(arguments, growth, stray=None, dtype=None):
    """Grow each size that is a key of `growth`, in shapes and lists. `stray` grows alone."""
    tensors = {}

    def convert(value):
        if not torch.is_tensor(value):
            return value
        if id(value) not in tensors:
            copy = value.detach()
            for dim, size in enumerate(value.shape):
                new = size + growth.get(size, 0) + (stray == (len(tensors), dim))
                copy = copy.index_select(dim, torch.arange(new) % size) if new != size else copy
            if copy.is_floating_point():  # Repeated rows would make a matrix singular.
                copy = (copy * (1 - torch.rand(copy.shape) / 2).to(copy.dtype)).to(dtype)
            tensors[id(value)] = copy.clone().requires_grad_(value.requires_grad)
        return tensors[id(value)]

    def is_shape(value):
        return isinstance(value, (tuple, list)) and value and all(type(n) is int for n in value)

    def either(value):
        return (
            type(value)(n + growth.get(n, 0) for n in value) if is_shape(value) else convert(value)
        )

    torch.manual_seed(2)
    return tree_map(either, arguments, is_leaf=is_shape)


def outcome(function, arguments):
    try:
        return samples.observe(function, arguments)
    except firstlight.CaptureError:
        raise
    except Exception as error:
        return {"error": type(error)}


def check_sample(function, arguments, rng, backend):
    """Whether a size that no capture saw has replayed. None if eager takes no other sizes."""
    tensors = list({id(x): x for x in tree_leaves(arguments) if torch.is_tensor(x)}.values())
    dims = [(i, dim) for i, x in enumerate(tensors) for dim, n in enumerate(x.shape) if n > 1]
    if not dims or any(x.layout is not torch.strided for x in tensors):
        return None
    sizes = sorted({tensors[i].shape[dim] for i, dim in dims})
    for chosen in (sizes, *([size] for size in sizes)):
        if "error" not in outcome(function, resized(arguments, dict.fromkeys(chosen, 1))):
            break
    else:
        return None
    growths = [dict.fromkeys(chosen, 0), dict.fromkeys(chosen, 1)]
    growths += [{size: rng.choice(more) for size in chosen} for more in ((2, 3), (6, 17), (-1, 4))]
    calls = [(growth, None) for growth in growths] + [(growths[2], rng.choice(dims))]
    compiled, replayed = compile_afresh(function, backend=backend), False
    for number, call in enumerate(calls):
        with counting() as counts:
            actual = outcome(compiled, resized(arguments, *call))
        assert_all_alike(
            actual,
            outcome(function, resized(arguments, *call)),
            lambda call=call: outcome(function, resized(arguments, *call, torch.float64)),
        )
        replayed |= number in (2, 3) and counts.replays > 0 == counts.captures
    return replayed


@contextlib.contextmanager
def one_thread():
    """Resizing repeats indices, and eager's threads would race to write at them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def verdict(name, op, count, backend="native"):
    torch.manual_seed(0)
    rng, found = random.Random(name), []
    dtypes = [d for d in (torch.float32, torch.int64) if d in op.supported_dtypes("cpu")]
    cases = [case for dtype in dtypes[:1] for case in samples.op_cases(op, dtype)]
    unseeded = mock.patch.object(samples.op_infos, "wrapper_set_seed", operator.call)
    with unseeded, one_thread():
        for case in rng.sample(cases, len(cases)):
            found.append(check_sample(*case, rng, backend))
            if len(found) - found.count(None) == count:
                break
    return "symbolic" if any(found) else "specialized" if False in found else None


def ops():
    return {name: op for name, op in samples.entries().items() if hasattr(op, "inplace_variant")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--backend", default="native")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    known, tally = ops(), Counter()
    for name in options.names or known:
        try:
            found = verdict(name, known[name], options.samples, options.backend)
        except Exception as error:
            found = f"WRONG: {error!r:.300} from {error.__cause__!r:.200}"
        tally[str(found).partition(":")[0]] += 1
        if found not in (None, "symbolic"):
            print(name, found, flush=True)
    print(dict(tally))
    return 1 if tally["WRONG"] else 0


if __name__ == "__main__":
    raise SystemExit(main())
