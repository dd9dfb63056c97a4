"""Random programs of views, writes, aliased inputs, promotion and reductions, with gradients.

scripts/sweep fuzz --minutes 60
"""

import argparse
import itertools
import random
import time
import warnings
from collections import Counter

import torch
from public import counting
from sweeps.comparing import assert_all_alike, facts_of
from sweeps.programs import Program

import firstlight


def observe(program, function, seed, sizes, sharing, is_wide=False):
    """All that a caller can see of one call, and of a backward from some of its results."""
    arguments, leaves = program.arguments(seed, sizes, sharing, is_wide)
    torch.manual_seed(seed)
    seen, results = {}, []
    try:
        results = function(*arguments)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        if isinstance(error, firstlight.CaptureError):
            raise
        seen["error"] = type(error)
    tensors = [*arguments, *results]
    seen |= facts_of(arguments, results)

    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    roots = [x for x in tensors[::-1] if x.requires_grad and rng.random() < 0.75]
    tangents = [
        program.values(x.shape[::-1], x.dtype, generator).permute(*range(x.dim())[::-1])
        if x.dim() and rng.random() < 0.2
        else program.values(x.shape, x.dtype, generator)
        for x in roots
    ]
    try:
        torch.autograd.backward(roots, tangents)
    except RuntimeError as error:
        return seen | {"error of the backward": type(error)}
    return seen | {f"gradient {number}": leaf.grad for number, leaf in enumerate(leaves)}


def check(seed):
    """Raises on a difference from eager. Counts the calls that replayed, and the backwards."""
    program, rng = Program(seed), random.Random(seed)
    eager, compiled = program.function(), firstlight.compile(program.function())
    settings = [(program.sizes, program.sharing)] * 3
    if rng.random() < 0.2:
        settings += [(program.sizes, rng.choice([None, "same", "view"]))] * 2
    if rng.random() < 0.3:
        for _ in range(3):
            sizes = [size + rng.choice((0, 2, 4, 14)) for size in program.sizes]
            settings.append((sizes, program.sharing))
    tally = Counter(programs=1)
    for number, setting in enumerate(settings):
        call = 8 * seed + number, *setting
        with counting() as counts:
            actual = observe(program, compiled, *call)
        try:
            assert_all_alike(
                actual,
                observe(program, eager, *call),
                lambda call=call: observe(program, program.function(True), *call, True),
            )
        except AssertionError as error:
            error.add_note(f"call {number} with {setting}, {program.inputs}\n{program.source}")
            raise
        tally.update(calls=1, replayed=int(counts.replays > 0), backwards=int(counts.replays > 1))
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=0, help="without it, one program runs")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    start, tally = time.monotonic(), Counter(wrong=0)
    for seed in itertools.count(options.seed):
        try:
            tally.update(check(seed))
        except Exception as error:
            tally["wrong"] += 1
            print(f"seed {seed}: {error!r:.600}", *getattr(error, "__notes__", ()), flush=True)
        if time.monotonic() - start >= 60 * options.minutes:
            break
    print(f"seeds {options.seed} to {seed}, {time.process_time() / 60:.0f} CPU minutes: {tally}")
    return 1 if tally["wrong"] else 0


if __name__ == "__main__":
    raise SystemExit(main())
