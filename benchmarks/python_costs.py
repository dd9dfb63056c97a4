"""What graph breaks, TorchScript and guards cost. Each is measured beside its peer.

Name the measurements to run, or none for all. docs/performance.md has the results.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import firstlight

MEASUREMENTS: dict[str, Callable[[], None]] = {}


def measurement(function: Callable[[], None]) -> Callable[[], None]:
    MEASUREMENTS[function.__name__] = function
    return function


def side_by_side(ours: Callable[[], Any], peer: Callable[[], Any], seconds: float = 4) -> Any:
    """The seconds of each call, and their ratio: medians over short rounds in ABBA order."""
    number = max(1, int(0.0005 / (timeit.timeit(peer, number=5) / 5)))
    rounds, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        first, second, third, fourth = (
            timeit.timeit(f, number=number) for f in (ours, peer, peer, ours)
        )
        rounds.append(((first + fourth) / number / 2, (second + third) / number / 2))
    ratio = statistics.median(a / b for a, b in rounds)
    return *map(statistics.median, zip(*rounds, strict=True)), ratio


def report(what: str, ours: float, peer: float, ratio: float) -> None:
    scale, unit = (1e6, "µs") if peer < 1e-3 else (1e3, "ms")
    print(f"| {what} | {ours * scale:.1f} {unit} | {peer * scale:.1f} {unit} | {ratio:.2f} |")


def settled(target: Any, *args: Any) -> Any:
    compiled = firstlight.compile(target)
    for _ in range(12):
        compiled(*args)
    before = firstlight.stats()
    compiled(*args)
    now = firstlight.stats()
    if (now.captures, now.eager_calls) != (before.captures, before.eager_calls):
        raise SystemExit(f"this has not settled:\n{firstlight.explain(compiled)}")
    return compiled


def _diamonds(a: Tensor) -> Tensor:
    for _ in range(100):
        a = a.cos() + a.sin()
    return a


def _time_to_compile(target: Any, args: Any, results: Any) -> None:
    with tempfile.TemporaryDirectory() as os.environ["FIRSTLIGHT_CACHE_DIR"]:
        start = time.perf_counter()
        compiled = firstlight.compile(target)
        compiled(*args), compiled(*args)
        results.send(time.perf_counter() - start if firstlight.stats().replays else None)


def _in_new_process(target: Any, args: Any) -> float:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_time_to_compile, args=(target, args, theirs))
    child.start()
    theirs.close()
    seconds = ours.recv()
    child.join()
    return seconds


@measurement
def torchscript() -> None:
    """This must run first, so that the processes that it forks have compiled nothing yet."""
    from e3nn.o3._spherical_harmonics import _spherical_harmonics as harmonics

    few, points = torch.randn(13), torch.randn(3, 4096).unbind()
    pairs = {
        "Scripted spherical harmonics": (torch.jit.script(harmonics), harmonics, (8, *points)),
        "Traced diamonds": (torch.jit.trace(_diamonds, few, check_trace=False), _diamonds, (few,)),
    }
    for name, (script, plain, args) in pairs.items():
        rounds = [[_in_new_process(f, args) for f in (script, plain)] for _ in range(5)]
        ours, peer = map(statistics.median, zip(*rounds, strict=True))
        report(f"{name}, first two calls; the plain function", ours, peer, ours / peer)
    for name, (script, plain, args) in pairs.items():
        f, g = settled(script, *args), settled(plain, *args)
        times = side_by_side(lambda: f(*args), lambda: g(*args), 2)  # noqa: B023
        report(f"{name}, a later call; the plain function", *times)


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.prints = False

    def forward(self, x: Tensor) -> Tensor:
        heads = self.mix(self.norm1(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        if self.prints:
            print("attended", x.shape)
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


@measurement
def prints() -> None:
    for width, layers in ((768, 12), (256, 4)):
        quiet, chatty = (nn.Sequential(*[_Layer(width) for _ in range(layers)]) for _ in range(2))
        chatty.load_state_dict(quiet.state_dict(), assign=True)
        for layer in chatty:
            layer.prints = True
        x = torch.randn(1, 128, width)
        with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
            f, g = settled(chatty, x), settled(quiet, x)
            times = side_by_side(lambda: f(x), lambda: g(x), width / 40)  # noqa: B023
        kernels = [sum(graph.kernels for graph in firstlight.explain(h).graphs) for h in (f, g)]
        what = f"{layers} transformer layers of width {width}, a `print` in each"
        report(f"{what} ({kernels[0]} kernels); without ({kernels[1]})", *times)


@measurement
def fixed_cost() -> None:
    def small(x: Tensor) -> Tensor:
        return x * 2 + 1

    x = torch.randn(8)
    ours, theirs = settled(small, x), torch.compile(small)
    theirs(x)
    report(
        "`x * 2 + 1` on 8 elements; `torch.compile`",
        *side_by_side(lambda: ours(x), lambda: theirs(x)),
    )


@measurement
def never_settles() -> None:
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.LayerNorm(64))
    x, kinds = torch.randn(8, 64), [type("Kind", (), {})() for _ in range(999)]

    def program(x: Tensor, kind: Any) -> Tensor:
        return net(x)

    compiled = firstlight.compile(program)
    with torch.no_grad():
        for kind in kinds[:99]:
            compiled(x, kind)
        supply = itertools.cycle(kinds[99:])
        times = side_by_side(lambda: compiled(x, next(supply)), lambda: program(x, next(supply)))
    report("A small MLP past the capture limit; eager", *times)


@measurement
def changing_values() -> None:
    steps = itertools.count()

    def program(x: Tensor) -> Tensor:
        start, loss = time.time(), x.square().mean()
        line = f"step {next(steps)}: loss {loss.item():.4f}"
        print(line)
        x = x - loss
        print(line, f"took {time.time() - start:.6f} s")
        return x.tanh()

    compiled, captures = firstlight.compile(program), []
    with contextlib.redirect_stdout(io.StringIO()):
        for _ in range(200):
            compiled(torch.randn(64))
            captures.append(firstlight.stats().captures)
    last = captures.index(captures[-1]) + 1
    print(
        f"\nWith a loss, a step and a time in its lines, call {last} of 200 is the last to capture."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(MEASUREMENTS))
    names = parser.parse_args().names or list(MEASUREMENTS)
    if unknown := set(names) - set(MEASUREMENTS):
        parser.error(f"no such measurement: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    print("| What; its peer | Time | Peer's | Ratio |\n|---|---|---|---|")
    for name, run in MEASUREMENTS.items():
        if name in names:
            run()


if __name__ == "__main__":
    main()
