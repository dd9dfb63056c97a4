"""Time and memory of a compile as a loop grows tenfold, and of one far past the limit.

scripts/sweep scaling
"""

import concurrent.futures
import multiprocessing
import resource
import time
import warnings

import torch
from public import compile_afresh

import firstlight

MAX_GROWTH = 13
SIZES = (10_000, 100_000)  # a smaller graph hides in memory that the process has to spare


def loop(x, ops):
    for turn in range(ops // 2):
        x = x * (1 - turn * 1e-9) + 0.001
    return x


def usage():
    return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(ops, calls, has_gradient):
    """The CPU seconds and peak MiB that the calls add, seconds to a warning, and replays."""
    torch.set_num_threads(1)
    warned, x = [], torch.ones(64, requires_grad=has_gradient)
    warnings.showwarning = lambda *_: warned.append(usage()[0])

    def run(ops, calls):
        compiled = compile_afresh(loop)
        for _ in range(calls):
            result = compiled(x, ops)
            if has_gradient:
                result.sum().backward()

    run(10, 2)
    seconds, megabytes, replays = *usage(), firstlight.stats().replays
    run(ops, calls)
    until_warned = warned[0] - seconds if warned else None
    replays = firstlight.stats().replays - replays
    return usage()[0] - seconds, usage()[1] - megabytes, until_warned, replays


def in_a_new_process(*args):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure, *args).result()


def main():
    is_linear = True
    for has_gradient in (False, True):
        previous = None
        for ops in SIZES:
            seconds, megabytes, _, replays = in_a_new_process(ops, 2, has_gradient)
            kind = "training" if has_gradient else "inference"
            print(f"{ops:,} ops, {kind}: {seconds:.2f} s, {megabytes:.0f} MiB", flush=True)
            is_linear &= replays > 0
            if previous is not None:
                is_linear &= seconds <= MAX_GROWTH * previous[0]
                is_linear &= megabytes <= MAX_GROWTH * previous[1]
            previous = seconds, megabytes
    seconds, megabytes, until_warned, _ = in_a_new_process(10_000_000, 1, False)
    print(f"10,000,000 ops: {seconds:.0f} s, {megabytes:.0f} MiB; seconds to warn: {until_warned}")
    return 0 if is_linear and until_warned is not None else 1


if __name__ == "__main__":
    raise SystemExit(main())
