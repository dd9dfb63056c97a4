"""PyTorch's own OpInfo and ModuleInfo samples: capture on one set of values, replay on another.

scripts/sweep samples [name ...] [--settings setting ...] [--log file]
"""

import argparse
import contextlib
import copy
import functools
import json
import random
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from public import compile_afresh, counting
from sweeps.comparing import assert_all_alike, facts_of
from torch.testing._internal import common_methods_invocations as op_infos
from torch.testing._internal import common_modules as module_infos
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_leaves, tree_map_only

import firstlight


class Setting(NamedTuple):
    dtype: torch.dtype | None  # None for the error inputs
    mode: type = contextlib.nullcontext
    autocast: bool = False
    conjugates: bool = False

    @contextlib.contextmanager
    def entered(self, is_exact):
        with self.mode(), torch.autocast("cpu", enabled=self.autocast and not is_exact):
            yield


PLAIN = {
    **{
        name: Setting(getattr(torch, name))
        for name in ("float32", "float64", "bfloat16", "int64", "bool")
    },
    "errors": Setting(None),
}
MODES = {
    "autocast": Setting(torch.float32, autocast=True),
    "autocast-bfloat16": Setting(torch.bfloat16, autocast=True),
    "no_grad": Setting(torch.float32, torch.no_grad),
    "no_grad-autocast": Setting(torch.float32, torch.no_grad, autocast=True),
    "inference_mode": Setting(torch.float32, torch.inference_mode),
    "inference_mode-autocast": Setting(torch.float32, torch.inference_mode, autocast=True),
    "complex": Setting(torch.complex64),
    "complex-inference_mode": Setting(torch.complex64, torch.inference_mode),
    "conjugate": Setting(torch.complex64, conjugates=True),
}
SETTINGS = PLAIN | MODES
VERDICTS = ("WRONG", "eager", "replayed", "raises alike")  # an entry gets its samples' first


def entries():
    """By name. What `empty` and its kin return is no function of their inputs."""
    ops = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_infos.op_db}
    ops = {name: op for name, op in ops.items() if "empty" not in name and "resize" not in name}
    return ops | {info.name: info for info in module_infos.module_db}


def _is_inexact(dtype):
    return dtype.is_floating_point or dtype.is_complex


def widened(tensor):
    wide = torch.promote_types(tensor.dtype, torch.float64)
    return tensor.to(wide) if _is_inexact(tensor.dtype) else tensor


def variant(arguments, is_other, has_gaps, is_exact=False):
    """Fresh leaves. Other floats are scaled, and other integers of the first argument rolled."""
    firsts = {id(x) for x in tree_leaves(arguments[0][:1])}

    @functools.cache
    def fresh(tensor):
        if tensor.layout is not torch.strided:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().clone())
        if _is_inexact(tensor.dtype):
            memory = memory.mul_(0.875 if is_other else 1)
            memory = widened(memory) if is_exact else memory
        elif is_other and id(tensor) in firsts:
            memory = memory.roll(1)
        twin = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        twin = noncontiguous_like(twin) if has_gaps else twin
        twin = twin.conj() if tensor.is_conj() else twin
        return twin.detach().requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, fresh, arguments)


def observe(function, arguments, modes=contextlib.nullcontext):
    """The results, what is left in the inputs, and the gradients."""
    inputs = [x for x in tree_leaves(arguments) if torch.is_tensor(x)]
    torch.manual_seed(1)
    with modes():
        has_history = torch.is_grad_enabled()
        results = tree_leaves(function(*arguments[0], **arguments[1]))
    if isinstance(function, torch.nn.Module):
        inputs += [*function.parameters(), *function.buffers()]
    tensors = list(filter(torch.is_tensor, results))
    seen = {"others": [x for x in results if not torch.is_tensor(x)]}
    seen |= facts_of(inputs, tensors)
    seen["lazy or inference"] = [(x.is_conj(), x.is_neg(), x.is_inference()) for x in tensors]
    roots = [x for x in tensors if x.requires_grad and x.layout is torch.strided]
    leaves = [x for x in inputs if x.requires_grad]
    if has_history and roots and leaves:
        tangents = [torch.rand(x.shape).bfloat16().to(x.dtype) for x in roots]
        gradients = torch.autograd.grad(roots, leaves, tangents, allow_unused=True)
        seen |= {f"gradient {i}": g if g is None else g.to_dense() for i, g in enumerate(gradients)}
    return seen


def check_sample(function, arguments, has_gaps, setting):
    """None if eager rejects the sample."""

    def two_calls(function, is_exact=False):
        seen = {}
        for call in ("capture", "replay"):
            values = variant(arguments, call == "replay", has_gaps, is_exact)
            with counting() as counts:
                facts = observe(function, values, functools.partial(setting.entered, is_exact))
            seen |= {f"{name} in the {call}": fact for name, fact in facts.items()}
        return seen, counts

    def exact():
        wide = copy.deepcopy(function)
        wide = wide._apply(widened) if isinstance(wide, torch.nn.Module) else wide
        return two_calls(wide, is_exact=True)[0]

    try:
        expected, _ = two_calls(copy.deepcopy(function))
    except Exception:
        return None
    compiled = compile_afresh(copy.deepcopy(function))
    actual, counts = two_calls(compiled)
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

    compiled = compile_afresh(copy.deepcopy(function))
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
    samples = op.sample_inputs_func(op, "cpu", dtype, has_gradient and _is_inexact(dtype))
    for number, sample in enumerate(samples):
        function = in_place if change and number % 4 == 3 else lambda *a, **k: call(*a, **k)
        yield function, ((sample.input, *sample.args), sample.kwargs)


def _built(info, sample, dtype):
    given, forward = sample.constructor_input, sample.forward_input
    module = info.module_cls(*given.args, **given.kwargs).to(dtype)
    return module, (forward.args, forward.kwargs)


def module_cases(info, dtype):
    is_supported = dtype in info.dtypes if dtype.is_complex else dtype.is_floating_point
    for is_training in (False, True) if is_supported else ():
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


def conjugated(function, arguments, is_inside):
    """The sample with lazy conjugates for its tensors, made before the call or in it."""
    conjugate = functools.partial(tree_map_only, torch.Tensor, lambda tensor: tensor.conj())
    if not is_inside or isinstance(function, torch.nn.Module):
        return function, conjugate(arguments)
    return lambda first, *args, **kwargs: function(conjugate(first), *args, **kwargs), arguments


def verdicts(name, info, setting, samples):
    """Of some samples, every other one with gaps between its elements."""
    torch.manual_seed(0)
    dtype, is_module = setting.dtype, isinstance(info, module_infos.ModuleInfo)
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
            is_odd = number % 2 == 1
            case = conjugated(*case, is_odd) if setting.conjugates else case
            try:
                verdict = check_sample(*case, is_odd, setting) if dtype else check_error(*case)
            except Exception as error:
                verdict = f"WRONG: sample {number}: {error!r:.400}"
            if verdict is not None:
                yield verdict


def worst(found):
    return min(found, key=lambda verdict: VERDICTS.index(verdict.partition(":")[0]), default=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--samples", type=int, default=4, help="for each entry and setting")
    parser.add_argument("--log", type=Path, help="keeps the verdicts, so that a run can resume")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    known, tallies = entries(), defaultdict(Counter)
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else ()
    done = {(name, setting): found for name, setting, found in map(json.loads, lines)}
    for name in options.names or known:
        for setting in options.settings:
            found = done.get((name, setting))
            if found is None:
                found = list(verdicts(name, known[name], SETTINGS[setting], options.samples))
                if options.log:
                    with options.log.open("a") as log:
                        print(json.dumps([name, setting, found]), file=log)
            if verdict := worst(found):
                tally = tallies[type(known[name]) is module_infos.ModuleInfo, setting]
                tally.update({"samples": len(found), verdict.partition(":")[0]: 1})
                if ":" in verdict:
                    print(name, setting, verdict, flush=True)
    for (is_module, setting), tally in sorted(tallies.items()):
        print("ModuleInfo" if is_module else "OpInfo", setting, dict(tally))
    return 1 if any(tally["WRONG"] for tally in tallies.values()) else 0


if __name__ == "__main__":
    raise SystemExit(main())
