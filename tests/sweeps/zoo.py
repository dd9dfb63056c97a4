"""Runs and trains each architecture beside an eager twin, and prints a table in Markdown.

scripts/sweep zoo [name ...]
"""

import copy
import sys
import warnings
from typing import NamedTuple

import torch
import transformers
from public import counting
from sweeps.architectures import BUILDERS
from sweeps.comparing import assert_all_alike
from torch.utils._pytree import tree_leaves, tree_map_only

import firstlight

STEPS = 4


class Row(NamedTuple):
    regions: int  # in the last call
    seconds: float  # of all captures and builds
    eager_because: str | None

    def __str__(self):
        note = f", eager: {self.eager_because}" if self.eager_because else ""
        return f"{self.regions}{note} | {self.seconds:.2f}"


def step(model, arguments, seed):
    """One call, and in training a backward from all its results."""
    transformers.set_seed(seed)
    model.zero_grad()
    with torch.set_grad_enabled(model.training):
        results = [
            x for x in tree_leaves(model(*arguments[0], **arguments[1])) if torch.is_tensor(x)
        ]
    seen = {f"result {i}": x.detach() for i, x in enumerate(results)}
    if model.training:
        roots = [x for x in results if x.requires_grad]
        torch.autograd.backward(roots, [torch.randn(x.shape).to(x) / x.numel() for x in roots])
    seen |= {name: buffer.clone() for name, buffer in model.named_buffers()}
    return seen | {f"gradient of {name}": p.grad for name, p in model.named_parameters()}


def measure(name, is_training):
    """Raises on a difference from eager. Each step starts from the weights that the last left."""
    torch.manual_seed(0)
    model, make_inputs = BUILDERS[name]()
    twin = copy.deepcopy(model.train(is_training))
    compiled, optimizer = firstlight.compile(model), torch.optim.SGD(model.parameters(), 0.01)
    for seed in range(STEPS):
        arguments, before = make_inputs(), copy.deepcopy(model.state_dict())

        def exact(arguments=arguments, before=before, seed=seed):
            twin.load_state_dict(before)
            return step(copy.deepcopy(twin).double(), _widened(arguments), seed)

        twin.load_state_dict(before)
        expected = step(twin, arguments, seed)
        replays = [graph.replays for graph in firstlight.explain(compiled).graphs]
        with counting() as counts:
            actual = step(compiled, arguments, seed)
        assert_all_alike(actual, expected, exact)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    report = firstlight.explain(compiled)
    regions = sum(graph.replays for graph in report.graphs) - sum(replays)
    seconds = sum(span.own for x in (*report.graphs, *report.fallbacks) for span in x.spans)
    causes = [*report.fallbacks, *[graph.split for graph in report.graphs if graph.split]]
    if counts.replays and not counts.eager_calls and not counts.captures:
        return Row(regions, seconds, None)
    return Row(regions, seconds, causes[0].detail if causes else "it is captured again")


def _widened(arguments):
    return tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, arguments
    )


def main(names):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    measure("RNN", True)  # so that no row pays for loading the compiler
    print("| Model | Inference: regions | Seconds | Training: regions | Seconds |")
    print("|---|---|---|---|---|")
    wrong = whole = 0
    for name in names:
        cells = []
        for is_training in (False, True):
            firstlight.reset()
            try:
                cells.append(row := measure(name, is_training))
                whole += row.eager_because is None
            except Exception as error:
                cells.append(f"WRONG: {error!r:.400} |")
                wrong += 1
        print(f"| {name} | {cells[0]} | {cells[1]} |", flush=True)
    print(f"\n{2 * len(names)} runs: {wrong} wrong, {whole} with no eager call")
    return 1 if wrong else 0


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:] or list(BUILDERS)))
