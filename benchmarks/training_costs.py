"""Costs of training that are too small to see in a whole step, each beside its peer.

Name the measurements to run, or none for all. The results are in docs/performance.md and
docs/internals/backward.md.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import firstlight
from firstlight.capture.autograd.backward import saved_by
from firstlight.eager import shape_only
from firstlight.ir.graph import Node
from firstlight.ir.op import INPUT
from firstlight.ir.types import TensorType
from firstlight.program.subclasses import map_parts, structure
from firstlight.runtime.autograd.tangents import tangent_unpacker

MEASUREMENTS: dict[str, Callable[[], None]] = {}


def measurement(function: Callable[[], None]) -> Callable[[], None]:
    MEASUREMENTS[function.__name__] = function
    return function


def alternating(number: int, **functions: Callable[[], Any]) -> dict[str, float]:
    """The median seconds of each function. They alternate, so a busy machine slows all alike."""
    rounds = [[timeit.timeit(f, number=number) for f in functions.values()] for _ in range(9)]
    columns = zip(functions, zip(*rounds, strict=True), strict=True)
    return {name: statistics.median(times) / number for name, times in columns}


def gpt2(layers: int) -> tuple[Any, dict[str, Any]]:
    config = transformers.GPT2Config(
        vocab_size=4096, n_embd=256, n_head=4, n_layer=layers, bos_token_id=0, eos_token_id=0
    )
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0
    ids = torch.randint(4096, (4, 128))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    return transformers.GPT2LMHeadModel(config).train(), batch


class ShapeOnly(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.run = shape_only.DryRunner()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {})


@measurement
def per_op() -> None:
    """Microseconds for each of 100 chained addmm on 20x20."""

    def chain(mode: Any, device: str = "cpu") -> Callable[[], None]:
        with mode:
            operands = [torch.empty(20, 20, device=device).zero_() for _ in range(3)]

        def run() -> None:
            x, y, z = operands
            with mode:
                for _ in range(100):
                    x = torch.addmm(x, y, z)

        return run

    uncached = FakeTensorMode()
    uncached.cache_enabled = False
    times = alternating(
        2,
        real=chain(contextlib.nullcontext()),
        meta=chain(contextlib.nullcontext(), "meta"),
        fake_cached=chain(FakeTensorMode()),
        fake_uncached=chain(uncached),
        shape_only=chain(ShapeOnly()),
    )
    for name, seconds in times.items():
        print(f"{name}: {seconds * 1e4:.1f} us an op")
    print(f"cached fake / shape-only: {times['fake_cached'] / times['shape_only']:.1f}")


def phases_of(layers: int) -> tuple[dict[str, float], int]:
    model, batch = gpt2(layers)
    firstlight.reset()
    compiled = firstlight.compile(model, fullgraph=True)
    for _ in range(2):
        compiled(**batch).loss.backward()
    graph = firstlight.explain(compiled).graphs[0]
    return graph.seconds, graph.kernels


@measurement
def joint_graph() -> None:
    """The dry backward, functionalization and partition, against AOTAutograd and its min cut."""
    from functorch.compile import min_cut_rematerialization_partition, nop
    from torch._dynamo.backends.common import aot_autograd

    ours = {}
    for layers in (5, 48, 50):
        shape_only._memo.clear()
        seconds, _ = phases_of(layers)
        ours[layers] = seconds["dry backward"] + seconds["partition"]
        print(f"firstlight, {layers} layers: {ours[layers]:.3f} s")

    spent = []
    backend = aot_autograd(fw_compiler=nop, partition_fn=min_cut_rematerialization_partition)

    def timed_backend(graph: Any, inputs: Any) -> Any:
        start = time.perf_counter()
        compiled = backend(graph, inputs)
        spent.append(time.perf_counter() - start)
        return compiled

    model, batch = gpt2(48)
    torch.compile(model, backend=timed_backend)(**batch)
    print(f"AOTAutograd, 48 layers: {sum(spent):.1f} s, {sum(spent) / ours[48]:.0f} times as long")
    print(f"50 layers / 5 layers: {ours[50] / ours[5]:.1f}")


@measurement
def equal_layers() -> None:
    """Kernels, and the time after capture, for 12 and 48 layers. The kernel cache is off."""
    after = {}
    phases_of(1)  # pays for the imports
    for layers in (12, 48):
        with mock.patch("firstlight.backends.disk_cache.load", return_value=None):
            seconds, kernels = phases_of(layers)
        during = ("capture", "guards", "record", "dry backward")
        after[layers] = sum(s for name, s in seconds.items() if name not in during)
        built = firstlight.stats().kernels_built
        print(f"{layers} layers: {kernels} kernels, {built} built, {after[layers]:.2f} s")
    print(f"48 layers / 12 layers: {after[48] / after[12]:.2f}")


def saved_tensors(out: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors that `out`'s autograd graph holds. Saved-tensor hooks would change the set."""
    pending, seen = [out.grad_fn], {None, out.grad_fn}
    for node in pending:
        yield from node.saved.tensors if hasattr(node, "saved") else saved_by(node)
        following = {edge[0] for edge in node.next_functions} - seen
        seen |= following
        pending += following


@measurement
def saved_bytes() -> None:
    """The distinct storages that a forward saves, weights aside."""

    def megabytes(fn: Any) -> float:
        fn(**batch).loss.backward()
        loss = fn(**batch).loss
        storages = [tensor.untyped_storage() for tensor in saved_tensors(loss)]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
        return sum(size for address, size in sizes.items() if address not in weights) / 1e6

    gpt, batch = gpt2(12)
    shape = {"vocab_size": 4096, "hidden_size": 256, "num_attention_heads": 4}
    shape |= {"num_hidden_layers": 12, "intermediate_size": 1024}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**shape))
    for model in (gpt, llama.train(), bert.train()):
        eager = megabytes(model)
        default, half = (
            megabytes(firstlight.compile(model, fullgraph=True, memory_budget=budget))
            for budget in (1, 0.5)
        )
        print(
            f"{type(model).__name__}: eager {eager:.1f} MB, default {default:.1f} MB "
            f"({default / eager:.2f} of eager), budget 0.5 {half:.1f} MB ({half / default:.2f})"
        )


@measurement
def tangent() -> None:
    """Unpacking one tangent that is a pair of pairs."""
    import torch._dynamo  # the next import is circular unless this one comes first
    from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchAutograd
    from torch.testing._internal.two_tensor import TwoTensor

    def nested() -> torch.Tensor:
        return TwoTensor(*[TwoTensor(torch.randn(8, 8), torch.randn(8, 8)) for _ in range(2)])

    theirs, value = AOTDispatchAutograd.process_runtime_tangent, nested()
    with mock.patch.object(AOTDispatchAutograd, "process_runtime_tangent", wraps=theirs) as spy:
        torch.compile(torch.sin, backend="aot_eager")(nested().requires_grad_()).backward(value)
    description = spy.call_args_list[0].args[1]
    tree = map_parts(structure(value, TensorType.of), lambda type: Node(INPUT, (), type))
    ours = tangent_unpacker([tree])
    assert len(ours(None, value)) == len(theirs(value, description)[1]) == 4
    times = alternating(
        2000, torch=lambda: theirs(value, description), ours=lambda: ours(None, value)
    )
    print(f"torch {times['torch'] * 1e6:.1f} us, firstlight {times['ours'] * 1e6:.2f} us")
    print(f"ratio: {times['torch'] / times['ours']:.1f}")


@measurement
def large_adam() -> None:
    """One step of Adam on 100 million floats."""

    def optimizer(**options: Any) -> torch.optim.Adam:
        params = [torch.nn.Parameter(torch.randn(10_000_000)) for _ in range(10)]
        for p in params:
            p.grad = torch.randn_like(p)
        return torch.optim.Adam(params, **options)

    fused, compiled = optimizer(fused=True).step, firstlight.compile(optimizer().step)
    for _ in range(3):
        fused(), compiled()
    times = alternating(2, fused=fused, ours=compiled)
    print(f"fused=True {times['fused'] * 1e3:.1f} ms, firstlight {times['ours'] * 1e3:.1f} ms")


@measurement
def fine_tuning() -> None:
    """Pretrained distilgpt2, 50 steps of AdamW with dropout on."""

    def losses(compile: Callable[[Any], Any]) -> torch.Tensor:
        name = "distilbert/distilgpt2"
        model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
        with open(argparse.__file__) as source:
            text = source.read(40_000)
        ids = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
        forward, step, seen = compile(model), compile(optimizer.step), []
        torch.manual_seed(0)
        for batch in torch.tensor(ids[: 50 * 2 * 48]).view(50, 2, 48):
            loss = forward(input_ids=batch, labels=batch).loss
            loss.backward()
            step()
            optimizer.zero_grad()
            seen.append(loss.detach())
        return torch.stack(seen)

    firstlight.reset()
    eager, ours = losses(lambda f: f), losses(lambda f: firstlight.compile(f, fullgraph=True))
    print(
        f"mean loss of the first ten steps {eager[:10].mean():.3f}, last {eager[-10:].mean():.3f}"
    )
    print(f"largest difference from eager {(eager - ours).abs().max():.1e}; {firstlight.stats()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(MEASUREMENTS))
    names = parser.parse_args().names or list(MEASUREMENTS)
    if unknown := set(names) - set(MEASUREMENTS):
        parser.error(f"no such measurement: {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    for name in names:
        print(f"\n{name}: {MEASUREMENTS[name].__doc__}")
        torch.manual_seed(0)
        MEASUREMENTS[name]()


if __name__ == "__main__":
    main()
