"""PyTorch's own OpInfo and ModuleInfo samples: capture on one set of values, replay on another.

scripts/sweep samples [name ...]
"""

import argparse
import copy
import functools
import random
import warnings
from collections import Counter, defaultdict
from unittest import mock

import torch
from public import counting
from sweeps.comparing import assert_all_alike, facts_of
from torch.testing._internal import common_methods_invocations as op_infos
from torch.testing._internal import common_modules as module_infos
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_leaves, tree_map_only

import firstlight

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool)
VERDICTS = ("WRONG", "eager", "replayed", "raises alike")  # an entry gets its samples' first


def entries():
    """By name. What `empty` and its kin return is no function of their inputs."""
    ops = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_infos.op_db}
    ops = {name: op for name, op in ops.items() if "empty" not in name and "resize" not in name}
    return ops | {info.name: info for info in module_infos.module_db}


def variant(arguments, is_other, has_gaps, dtype=None):
    """Fresh leaves. Other floats are scaled, and other integers of the first argument rolled."""
    firsts = {id(x) for x in tree_leaves(arguments[0][:1])}

    @functools.cache
    def fresh(tensor):
        if tensor.layout is not torch.strided:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().clone())
        if tensor.is_floating_point():
            memory = memory.mul_(0.875 if is_other else 1).to(dtype or tensor.dtype)
        elif is_other and id(tensor) in firsts:
            memory = memory.roll(1)
        twin = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        twin = noncontiguous_like(twin) if has_gaps else twin
        return twin.detach().requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, fresh, arguments)


def observe(function, arguments):
    """The results, what is left in the inputs, and the gradients."""
    inputs = [x for x in tree_leaves(arguments) if torch.is_tensor(x)]
    torch.manual_seed(1)
    results = tree_leaves(function(*arguments[0], **arguments[1]))
    if isinstance(function, torch.nn.Module):
        inputs += [*function.parameters(), *function.buffers()]
    tensors = list(filter(torch.is_tensor, results))
    seen = {"others": [x for x in results if not torch.is_tensor(x)]}
    seen |= facts_of(inputs, tensors)
    roots = [x for x in tensors if x.requires_grad and x.layout is torch.strided]
    leaves = [x for x in inputs if x.requires_grad]
    if roots and leaves:
        tangents = [torch.rand(x.shape).bfloat16().to(x.dtype) for x in roots]
        gradients = torch.autograd.grad(roots, leaves, tangents, allow_unused=True)
        seen |= {f"gradient {i}": g if g is None else g.to_dense() for i, g in enumerate(gradients)}
    return seen


def check_sample(function, arguments, has_gaps):
    """None if eager rejects the sample."""

    def second_call(function, dtype=None):
        observe(function, variant(arguments, False, has_gaps, dtype))
        with counting() as counts:
            return observe(function, variant(arguments, True, has_gaps, dtype)), counts

    def exact():
        wide = copy.deepcopy(function)
        wide = wide.double() if isinstance(wide, torch.nn.Module) else wide
        return second_call(wide, torch.float64)[0]

    try:
        expected, _ = second_call(copy.deepcopy(function))
    except Exception:
        return None
    compiled = firstlight.compile(copy.deepcopy(function))
    actual, counts = second_call(compiled)
    assert_all_alike(actual, expected, exact)
    report = firstlight.explain(compiled)
    causes = [*report.fallbacks, *[graph.split for graph in report.graphs if graph.split]]
    if counts.replays and not causes:
        return "replayed"
    return f"eager: {causes[0].detail if causes else 'the other values need another capture'}"


def check_error(function, arguments):
    """If only its values are at fault, the bad input comes to a graph captured on harmless ones."""

    def failure(function, convert):
        args, kwargs = tree_map_only(torch.Tensor, convert, copy.deepcopy(arguments))
        torch.manual_seed(1)
        try:
            function(*args, **kwargs)
        except Exception as error:
            return type(error), str(error).partition("\n")[0][:60]
        return None

    def harmless(tensor):
        if tensor.layout is torch.strided and 0 not in tensor.stride():
            tensor.detach().fill_(0.5 if tensor.is_floating_point() else 0)
        return tensor

    compiled = firstlight.compile(copy.deepcopy(function))
    for convert in (harmless, harmless, lambda tensor: tensor):
        actual, expected = failure(compiled, convert), failure(function, convert)
        assert actual == expected, f"{actual} is not {expected}"
    return expected and "raises alike"


def op_cases(op, dtype):
    if dtype not in op.supported_dtypes("cpu"):
        return
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    call, change = op.op, op.inplace_variant

    def in_place(first, *args, **kwargs):
        return change(first.clone(), *args, **kwargs)

    # `sample_inputs` would inspect the whole stack for each sample.
    samples = op.sample_inputs_func(op, "cpu", dtype, has_gradient and dtype.is_floating_point)
    for number, sample in enumerate(samples):
        function = in_place if change and number % 4 == 3 else lambda *a, **k: call(*a, **k)
        yield function, ((sample.input, *sample.args), sample.kwargs)


def _built(info, sample, dtype):
    given, forward = sample.constructor_input, sample.forward_input
    module = info.module_cls(*given.args, **given.kwargs).to(dtype)
    return module, (forward.args, forward.kwargs)


def module_cases(info, dtype):
    for is_training in (False, True) if dtype.is_floating_point else ():
        for sample in info.module_inputs_func(info, "cpu", dtype, is_training, is_training):
            if sample.forward_input is not None:
                module, arguments = _built(info, sample, dtype)
                if info.is_lazy:  # it cannot be copied until it has run
                    module(*arguments[0], **arguments[1])
                yield module.train(is_training), arguments


def error_cases(info):
    if isinstance(info, module_infos.ModuleInfo):
        make = info.module_error_inputs_func
        for case in make(info, "cpu", torch.float32, False, True) if make else ():
            if case.error_on is module_infos.ModuleErrorEnum.FORWARD_ERROR:
                yield _built(info, case.module_error_input, torch.float32)
    elif info.error_inputs_func and info.supported_dtypes("cpu"):
        for case in info.error_inputs_func(info, "cpu"):
            sample, call = case.sample_input, info.op
            arguments = (sample.input, *sample.args), sample.kwargs
            yield (lambda *args, call=call, **kwargs: call(*args, **kwargs)), arguments


def verdicts(name, info, dtype, samples):
    """Of some samples, every other one with gaps between its elements. No dtype: error inputs."""
    torch.manual_seed(0)
    is_module = isinstance(info, module_infos.ModuleInfo)
    cases = (
        error_cases(info)
        if dtype is None
        else (module_cases if is_module else op_cases)(info, dtype)
    )
    cases = list(cases)
    chosen = random.Random(f"{name} {dtype}").sample(cases, min(samples, len(cases)))
    # Random ops' entries would seed the generator inside the call. `observe` does so before it.
    with mock.patch.object(op_infos, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)):
        for number, case in enumerate(chosen):
            try:
                verdict = check_sample(*case, number % 2 == 1) if dtype else check_error(*case)
            except Exception as error:
                verdict = f"WRONG: sample {number}: {error!r:.400}"
            if verdict is not None:
                yield verdict


def worst(found):
    return min(found, key=lambda verdict: VERDICTS.index(verdict.partition(":")[0]), default=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=4, help="for each entry and dtype")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    known, tallies = entries(), defaultdict(Counter)
    for name in options.names or known:
        for dtype in (*DTYPES, None):
            found = list(verdicts(name, known[name], dtype, options.samples))
            if verdict := worst(found):
                tally = tallies[type(known[name]) is module_infos.ModuleInfo, str(dtype)]
                tally.update({"samples": len(found), verdict.partition(":")[0]: 1})
                if ":" in verdict:
                    print(name, dtype or "error inputs", verdict, flush=True)
    for (is_module, dtype), tally in sorted(tallies.items()):
        print("ModuleInfo" if is_module else "OpInfo", dtype.replace("None", "errors"), dict(tally))
    return 1 if any(tally["WRONG"] for tally in tallies.values()) else 0


if __name__ == "__main__":
    raise SystemExit(main())
