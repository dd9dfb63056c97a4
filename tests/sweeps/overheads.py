"""What importing firstlight costs beside torch, and what timing the phases costs a compile.

scripts/sweep overheads
"""

import statistics
import time

import torch
from public import python
from sweeps.architectures import BUILDERS

import firstlight
from firstlight.diagnostics import Phases

IMPORTS = """
from time import process_time
start = process_time()
import torch
middle = process_time()
import firstlight
firstlight.compile
print((process_time() - middle) / (middle - start))
"""


def share_of_timing(name):
    """The spans of a compile are timed again with nothing in them."""
    model, make_inputs = BUILDERS[name]()
    compiled, start = firstlight.compile(model), time.process_time()
    for _ in range(2):
        args, kwargs = make_inputs()
        with torch.no_grad():
            compiled(*args, **kwargs)
    seconds = time.process_time() - start
    spans = [span for graph in firstlight.explain(compiled).graphs for span in graph.spans]
    start = time.process_time()
    for _ in range(100):
        phases = Phases()
        with phases.timing("all"):
            for span in spans:
                with phases.timing(span.name):
                    pass
    return (time.process_time() - start) / 100 / seconds


def main():
    importing = statistics.median(float(python("-c", IMPORTS).stdout) for _ in range(5))
    print(f"import firstlight: {importing:.2%} of import torch")
    share_of_timing("RNN")  # so that no compile below pays for loading the compiler
    timing = {name: share_of_timing(name) for name in ("LSTMCell", "bert")}
    for name, share in timing.items():
        print(f"timing the phases of {name}: {share:.2%} of its compile")
    return 0 if importing < 0.05 and max(timing.values()) < 0.02 else 1


if __name__ == "__main__":
    raise SystemExit(main())
