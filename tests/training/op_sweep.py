"""PyTorch's OpInfo samples, with gradients: capture on one set of values and replay on another.

`python tests/training/op_sweep.py` runs every entry; the suite runs a seeded slice.
"""

import argparse
import itertools
import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import firstlight


def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    def is_comparable(op):
        is_uninitialized = "empty" in op.name
        has_gradient = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
        return has_gradient and not is_uninitialized

    return list(filter(is_comparable, op_db))


def label(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def outcome(fn, arguments, scale, dtype=None):
    """The results and gradients of one call on fresh leaves."""

    def fresh(tensor):
        if not tensor.requires_grad:
            return tensor.to(dtype or tensor.dtype) if tensor.is_floating_point() else tensor
        return (tensor.detach() * scale).to(dtype or tensor.dtype).requires_grad_()

    args, kwargs = tree_map_only(torch.Tensor, fresh, arguments)
    leaves = [t for t in tree_leaves((args, kwargs)) if getattr(t, "requires_grad", False)]
    torch.manual_seed(1)
    results = [t for t in tree_leaves(fn(*args, **kwargs)) if isinstance(t, torch.Tensor)]
    flowing = [t for t in results if t.requires_grad]
    tangents = [torch.rand(t.shape).to(t.dtype) for t in flowing]
    gradients = torch.autograd.grad(flowing, leaves, tangents, allow_unused=True) if flowing else ()
    return [*results, *gradients]


def agrees(actual, expected, exact):
    """The contract's rule: close to eager, or no further from float64 than twice eager is."""
    if actual is None or expected is None:
        return actual is expected
    if (actual.shape, actual.dtype, actual.requires_grad) != (
        expected.shape,
        expected.dtype,
        expected.requires_grad,
    ):
        return False
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except AssertionError:
        truth = exact()
        return bool((actual - truth).abs().max() <= 2 * (expected - truth).abs().max())
    return True


def check(op, samples, backend="native"):
    """'replayed', 'eager', 'no sample', or what is wrong."""
    verdicts = set()
    torch.manual_seed(0)
    inputs = op.sample_inputs("cpu", torch.float32, requires_grad=True)
    call = op.op
    for number, sample in enumerate(itertools.islice(inputs, 0, 3 * samples, 3)):
        arguments = (sample.input, *sample.args), sample.kwargs
        try:
            outcome(call, arguments, 1.0)
            expected = outcome(call, arguments, 0.875)
        except Exception:
            continue
        compiled = firstlight.compile(call, backend=backend)
        outcome(compiled, arguments, 1.0)
        before = firstlight.stats().replays
        actual = outcome(compiled, arguments, 0.875)
        verdicts.add("replayed" if firstlight.stats().replays > before else "eager")
        for index, pair in enumerate(zip(actual, expected, strict=True)):

            def exact(arguments=arguments, index=index):
                return outcome(call, arguments, 0.875, torch.float64)[index]

            if not agrees(*pair, exact):
                return f"WRONG: value {index} of sample {3 * number}"
    return next((v for v in ("replayed", "eager") if v in verdicts), "no sample")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--backend", default="native")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    tally = Counter()
    for op in entries():
        if not options.names or label(op) in options.names:
            try:
                verdict = check(op, options.samples, options.backend)
            except Exception as error:
                verdict = f"WRONG: raised {error!r:.300}"
            tally[verdict.partition(":")[0]] += 1
            if verdict != "replayed":
                print(label(op), verdict, flush=True)
    print(dict(tally))
    return 1 if tally["WRONG"] else 0


if __name__ == "__main__":
    raise SystemExit(main())
