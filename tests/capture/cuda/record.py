"""Writes the ATen calls of eager training steps on a real GPU to the folder `recorded`.

    PYTHONPATH=tests python -m capture.cuda.record

A line is one distinct call: its arguments and results with their dtypes, sizes and strides, which
arguments it was seen to change, and whether it was seen to advance the generator.
"""

import functools
import json
from pathlib import Path

import torch
import transformers
from capture.cuda import models
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

FOLDER = Path(__file__).parent / "recorded"


def encoded(value):
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return {"tensor": [dtype, value.device.type, list(value.shape), list(value.stride())]}
    if isinstance(value, (list, tuple)):
        return list(map(encoded, value))
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return {"torch": str(value).removeprefix("torch.")}
    return value


def _bytes_of(argument):
    copies = [x.new_empty(x.shape).copy_(x) for x in tree_leaves(argument) if torch.is_tensor(x)]
    return [x.view(-1).view(torch.uint8).cpu().numpy().tobytes() for x in copies]


class Listener(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace != "aten":
            return func(*args, **kwargs)
        names = [argument.name for argument in func._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        call = {"op": str(func), "args": {name: encoded(x) for name, x in given.items()}}
        before = {name: _bytes_of(x) for name, x in given.items()}
        state = torch.cuda.get_rng_state()
        result = func(*args, **kwargs)
        call["results"] = encoded(result)
        call["in_backward"] = torch._C._current_graph_task_id() != -1
        seen = self.calls.setdefault(json.dumps(call), call | {"changes": [], "draws": False})
        changed = [name for name, x in given.items() if _bytes_of(x) != before[name]]
        seen["changes"] = sorted({*seen["changes"], *changed})
        seen["draws"] |= not torch.equal(state, torch.cuda.get_rng_state())
        return result


def _eager(function):
    return function


def _calls_of_training(name, precision):
    step = models.training(name, precision, _eager)
    with Listener() as listener:
        step(is_padded=False)
        step(is_padded=True)
    return listener.calls.values()


def _calls_of_optimizers():
    steps = [models.optimizing(name, True, _eager) for name in models.OPTIMIZERS]
    with Listener() as listener:
        for step in steps:
            step()
    return listener.calls.values()


def main():
    programs = {
        f"{name}_{precision}": functools.partial(_calls_of_training, name, precision)
        for name in models.MODELS
        for precision in models.PRECISIONS
    }
    origin = {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "transformers": transformers.__version__,
    }
    FOLDER.mkdir(exist_ok=True)
    for name, calls in (programs | {"optimizers": _calls_of_optimizers}).items():
        torch.manual_seed(0)
        lines = [json.dumps(line, separators=(",", ":")) for line in (origin, *calls())]
        (FOLDER / f"{name}.jsonl").write_text("\n".join(lines) + "\n")
        print(name, len(lines) - 1, "distinct calls")


if __name__ == "__main__":
    main()
