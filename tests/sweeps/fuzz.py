"""Random programs of views, writes, aliased inputs, promotion and reductions, with gradients.

scripts/sweep fuzz --minutes 60
"""

import argparse
import itertools
import os
import random
import time
import warnings
from collections import Counter

import torch
from sweeps import situations
from sweeps.observing import Call, counting_kernel_runs
from sweeps.programs import Program

from firstlight.program import torch_state

KINDS = {
    "plain": situations.alone,
    "data": situations.alone,
    "packed": situations.alone,
    "checkpoints": situations.under_checkpoints,
    "threads": situations.in_threads,
    "signals": situations.with_signals,
}


def check(seed, kind="plain"):
    """Raises on a difference from eager. Counts the calls and backwards that ran on kernels."""
    program, rng = Program(seed, kind), random.Random(seed)
    settings = [(program.sizes, program.sharing)] * (3 if kind == "plain" else 5)
    if rng.random() < 0.2:
        settings += [(program.sizes, rng.choice([None, "same", "view"]))] * 2
    if rng.random() < 0.3:
        for _ in range(3):
            sizes = [size + rng.choice((0, 2, 4, 14)) for size in program.sizes]
            settings.append((sizes, program.sharing))
    calls = [Call(16 * seed + number, *setting) for number, setting in enumerate(settings)]
    tally, before = Counter(programs=1), torch_state.snapshot()
    try:
        # A grad mode that was left off would hide the gradients of every later program.
        with counting_kernel_runs(), torch.enable_grad():
            KINDS[kind](program, calls, rng, tally)
            assert (after := torch_state.snapshot()) == before, torch_state.difference(
                before, after
            )
    except Exception as error:
        error.add_note(f"{program.inputs}\n{program.source}")
        raise
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=0, help="without it, one program runs")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--kind", choices=KINDS, help="without it, the kinds take turns")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["_FIRSTLIGHT_ALLOW"] = "EAGER_BACKWARD"  # which the counts show
    start, tallies = time.monotonic(), {}
    for seed in itertools.count(options.seed):
        kind = options.kind or list(KINDS)[seed % len(KINDS)]
        tally = tallies.setdefault(kind, Counter(wrong=0))
        try:
            tally.update(check(seed, kind))
        except Exception as error:
            tally["wrong"] += 1
            notes = getattr(error, "__notes__", ())
            print(f"--seed {seed} --kind {kind}: {error!r:.600}", *notes, flush=True)
        if time.monotonic() - start >= 60 * options.minutes:
            break
    print(f"seeds {options.seed} to {seed}, {time.process_time() / 60:.0f} CPU minutes")
    for kind, tally in tallies.items():
        print(f"{kind}: {', '.join(f'{count} {name}' for name, count in tally.items())}")
    return 1 if any(tally["wrong"] for tally in tallies.values()) else 0


if __name__ == "__main__":
    raise SystemExit(main())
