"""Writes the straight-line Python function that runs a program's steps.

Native steps that follow one another are one call of the launcher. Writes to inputs come last and
cannot fail, so no interrupt falls between them.
"""

from __future__ import annotations

import itertools
import struct
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from firstlight import _torch
from firstlight.codegen import jit
from firstlight.codegen.launcher import Entry, table_of
from firstlight.diagnostics import CheckFailedError, Location
from firstlight.ir.evaluator import conform, view
from firstlight.ir.expressions import Buffer
from firstlight.ir.types import TensorType
from firstlight.runtime.arena import Arena, shared_pool
from firstlight.schedule.memory import MemoryPlan
from firstlight.schedule.steps import Call, Launch, Plan, Pointer, Ref, Require, Step, Variable

# The launcher's bases start with these two, and go on with the addresses of tensors.
_NO_BASE, _ARENA_BASE = 0, 1


class RoutineNumber(NamedTuple):
    """Which of a program's routines a launch runs, or takes the address of."""

    number: int
    kind: str

    def __str__(self) -> str:
        return f"{self.kind}{self.number}"


class _ArenaTensors:
    """The tensors through which library calls see an arena, made once for each arena."""

    def __init__(self, places: Sequence[tuple[int, TensorType]]) -> None:
        self._places = places
        self._made: weakref.WeakKeyDictionary[Arena, list[torch.Tensor]] = (
            weakref.WeakKeyDictionary()
        )

    def __call__(self, arena: Arena) -> list[torch.Tensor]:
        tensors = self._made.get(arena)
        if tensors is None:
            tensors = self._made[arena] = [arena.tensor(*place) for place in self._places]
        return tensors


def _fail(locations: dict[int, Location], number: int) -> NoReturn:
    raise CheckFailedError(f"{locations[number]}: an index is out of range, or a divisor is 0")


def _batches(steps: Sequence[Call | Launch | Require]) -> Iterator[list[Any]]:
    """Native steps go together, but for those that need torch's threads to be free."""

    def stands_alone(step: Step) -> bool:
        return isinstance(step, Call) or (isinstance(step, Launch) and step.has_own_threads)

    for is_alone, run in itertools.groupby(steps, stands_alone):
        alike = list(run)
        yield from [[step] for step in alike] if is_alone else [alike]


class DriverWriter:
    def __init__(self, plan: Plan, memory: MemoryPlan, codes: Sequence[jit.Code]) -> None:
        self._codes = codes
        self._plan = plan
        self._memory = memory
        self._lines: list[str] = []
        self._names: dict[Buffer | Variable, str] = {}
        self._globals: dict[int, str] = {}
        self._places: dict[tuple[int, TensorType], int] = {}
        self._outputs = {ref.buffer for ref in plan.outputs}
        self._called: set[Buffer] = set()  # what ATen made or wrote, and may have marked
        self.namespace: dict[str, Any] = {
            "address_of": torch.Tensor.data_ptr,
            "allocate": _torch.empty_strided_cpu,
            "alias": _torch.reinterpret_tensor,
            "codes": codes,  # kept loaded
            "conform": conform,
            "fail": _fail,
            "launch": jit.launcher(),
            "view": view,
        }

    def write(self, steps: Sequence[Call | Launch | Require]) -> str:
        plan = self._plan
        self._names.update({buffer: f"in{i}" for i, buffer in enumerate(plan.inputs)})
        self._names.update({b: self._global("constant", x) for b, x in plan.constants.items()})
        done = 0
        for batch in _batches(steps):
            touched = self._call(batch[0]) if isinstance(batch[0], Call) else self._launch(batch)
            done += len(batch)
            self._release(touched, done)
        outputs = [self._output(ref) for ref in plan.outputs]
        self._lines.append(f"return [{', '.join(outputs)}]")
        parameters = ", ".join(self._names[buffer] for buffer in plan.inputs)
        return "\n    ".join([f"def run({parameters}):", *self._leasing(self._lines)])

    def _leasing(self, lines: list[str]) -> list[str]:
        """A run that raises drops its arena, which the traceback may still refer to."""
        if not self._memory.size:
            return lines
        pool = shared_pool()
        self.namespace.update(lease=pool.lease, give_back=pool.give_back)
        self.namespace["tensors_in"] = _ArenaTensors(list(self._places))
        opening = [f"arena = lease({self._memory.size})"]
        opening += ["held = tensors_in(arena)"] if self._places else []
        return [*opening, *lines[:-1], "give_back(arena)", lines[-1]]

    def _global(self, kind: str, value: Any) -> str:
        if id(value) not in self._globals:
            name = self._globals[id(value)] = f"{kind}_{len(self._globals)}"
            self.namespace[name] = value
        return self._globals[id(value)]

    def _local(self, key: Buffer | Variable | None) -> str:
        return "_" if key is None else self._names.setdefault(key, f"t{len(self._names)}")

    def _tensor(self, buffer: Buffer) -> str:
        """The name of a buffer outside the arena. One of ours is allocated at its first use."""
        if buffer not in self._names:
            type = buffer.type
            layout = f"{type.shape}, {type.strides}, {self._global('dtype', type.dtype)}"
            self._lines.append(f"{self._local(buffer)} = allocate({layout})")
        return self._names[buffer]

    def _release(self, buffers: Sequence[Buffer], done: int) -> None:
        dead = [
            self._names[buffer]
            for buffer in dict.fromkeys(buffers)
            if buffer.origin != "given"
            and buffer in self._names
            and buffer not in self._outputs
            and self._memory.last_use.get(buffer, -1) < done
        ]
        if dead:
            self._lines.append(f"del {', '.join(dead)}")

    def _output(self, ref: Ref) -> str:
        name, type = self._tensor(ref.buffer), ref.type
        if ref.buffer in self._called or type is not ref.buffer.type:
            # A new tensor on the same storage is no view, and has version 0.
            return f"alias({name}, {type.shape}, {type.strides}, 0)"
        return name

    def _launch(self, steps: list[Launch | Require]) -> list[Buffer]:
        launches = [
            step if isinstance(step, Launch) else Launch(None, [Pointer(step.flag, 0)])
            for step in steps
        ]
        bases: dict[Buffer, int] = {}
        entries = []
        for launch in launches:
            words: list[int] = []
            for arg in launch.args:
                if type(arg) is int:
                    words += (_NO_BASE, arg)
                elif type(arg) is RoutineNumber:
                    words += (_NO_BASE, self._codes[arg.number].address)
                elif arg.buffer in self._memory.offsets:
                    words += (_ARENA_BASE, self._memory.offsets[arg.buffer] + arg.offset)
                else:
                    words += (bases.setdefault(arg.buffer, len(bases) + 2), arg.offset)
            address = self._codes[launch.code.number].address if launch.code else 0
            entries.append(Entry(address, launch.items, -(-launch.items // launch.grain), words))
        pack = f"pack{len(bases) + 2}"
        self.namespace.setdefault(pack, struct.Struct(f"{len(bases) + 2}Q").pack)

        addresses = ["0", "arena.address" if self._memory.size else "0"]
        if bases:  # one call site, as thousands would each be cold
            addresses.append(f"*map(address_of, ({', '.join(map(self._tensor, bases))},))")
        table_name = self._global("table", table_of(entries))
        call = f"launch({table_name}, {pack}({', '.join(addresses)}))"
        names = [str(launch.code or "check") for launch in launches]
        comment = "  # " + ", ".join(
            name if (count := len(list(run))) == 1 else f"{count} x {name}"
            for name, run in itertools.groupby(names)
        )
        locations = {
            i: step.location for i, step in enumerate(steps, 1) if isinstance(step, Require)
        }
        if not locations:
            self._lines.append(call + comment)
        else:
            self._lines.append(f"if failed := {call}:{comment}")
            self._lines.append(f"    fail({self._global('locations', locations)}, failed)")
        return list(bases)

    def _call(self, step: Call) -> list[Buffer]:
        arguments = [self._argument(arg) for arg in step.args]
        arguments += [f"{name}={self._argument(arg)}" for name, arg in step.keywords.items()]
        call = f"{self._global('call', step.function)}({', '.join(arguments)})"
        results = step.results if isinstance(step.results, tuple) else (step.results,)
        names = ", ".join(map(self._local, results))
        targets = f"[{names}]" if isinstance(step.results, tuple) else names
        self._lines.append(f"{targets} = {call}  # {step.node.op}")
        made = [result for result in results if isinstance(result, Buffer)]
        for buffer in made:
            # The shape of a result that nothing reads may still be one that the program saw.
            name, node = self._names[buffer], self._global("node", step.node)
            self._lines.append(
                f"{name} = conform({node}, {name}, {self._global('type', buffer.type)})"
            )
        self._called.update(made, step.writes)
        return [*step.buffers, *made]

    def _argument(self, arg: Any) -> str:
        if isinstance(arg, Ref):
            return self._reference(arg)
        if isinstance(arg, Variable):
            return self._names[arg]
        if type(arg) is tuple:
            items = ", ".join(map(self._argument, arg))
            return f"({items},)" if len(arg) == 1 else f"({items})"
        if arg is None or type(arg) in (bool, int):
            return repr(arg)
        return self._global("value", arg)

    def _reference(self, ref: Ref) -> str:
        buffer, type = ref.buffer, ref.type
        if buffer in self._memory.offsets:
            place = (self._memory.offsets[buffer], type)
            return f"held[{self._places.setdefault(place, len(self._places))}]"
        name = self._tensor(buffer)
        if type is buffer.type:
            return name
        if type.dtype is buffer.type.dtype:
            return f"alias({name}, {type.shape}, {type.strides}, {type.offset})"
        return f"view({self._global('type', type)}, {name})"
