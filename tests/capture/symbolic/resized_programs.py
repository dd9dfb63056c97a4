"""The fuzzer's random programs, each called at many sizes.

PYTHONPATH=tests python -m capture.symbolic.resized_programs FIRST_SEED LAST_SEED
"""

import random
import sys
import warnings
from collections import Counter

from public import counting
from sweeps.comparing import assert_all_alike
from sweeps.observing import observe
from sweeps.programs import Program

import firstlight


def check(seed, small=False):
    """Raises on a difference from eager. Counts the replays at sizes that no call had before."""
    program, rng = Program(seed), random.Random(seed)
    compiled = firstlight.compile(program.function(), dynamic=rng.choice([None, True]))
    settings, tally = [program.sizes], Counter()
    for growths in ((2, 4), (2, 4, 6), (0, 2, 14, 30), (-2, -1, 1, 3), (-4, -2, 0, 8)):
        settings.append([max(size + rng.choice(growths), 1) for size in program.sizes])
    for _ in range(4 * small):
        settings.insert(rng.randint(1, 3), [rng.choice((0, 1, 1, size)) for size in program.sizes])
    for number, sizes in enumerate(settings):
        call = (16 if small else 8) * seed + number, sizes, program.sharing
        with counting() as counts:
            actual = observe(program, compiled, *call)
        try:
            assert_all_alike(
                actual,
                observe(program, program.function(), *call),
                lambda call=call: observe(program, program.function(True), *call, True),
            )
        except AssertionError as error:
            error.add_note(f"at {settings[: number + 1]}, {program.inputs}\n{program.source}")
            raise
        is_new = sizes not in settings[:number]
        tally.update(calls=1, replays=int(is_new and counts.replays > 0 == counts.captures))
    return tally


def main(first, last):
    warnings.simplefilter("ignore")
    tally = Counter(wrong=0)
    for seed in range(first, last):
        try:
            tally.update(check(seed, small=seed % 2))
        except Exception as error:
            tally["wrong"] += 1
            notes = getattr(error, "__notes__", ())
            print(f"seed {seed}: {error!r:.400} from {error.__cause__!r:.200}", *notes, flush=True)
    print(dict(tally))
    return 1 if tally["wrong"] else 0


if __name__ == "__main__":
    raise SystemExit(main(*map(int, sys.argv[1:])))
