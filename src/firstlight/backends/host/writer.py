"""Writes the straight-line Python function that runs a program's steps.

Native steps that follow one another are one call of the launcher. Writes to inputs come last and
cannot fail, so no interrupt falls between them. The few that come early are undone on any error.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from firstlight import _torch
from firstlight.backends.cpu import jit
from firstlight.backends.cpu.addresses import address_appender
from firstlight.backends.cpu.launcher import Entry, table_of
from firstlight.backends.host.arena import Arena, shared_pool
from firstlight.backends.host.fallbacks import Detour, LastingDetour, NotFiniteError
from firstlight.backends.host.frozen import UnfrozenError
from firstlight.backends.host.lines import Lines, RoutineNumber
from firstlight.diagnostics import CheckFailedError
from firstlight.ir.evaluator import conform, view
from firstlight.ir.expressions import Buffer
from firstlight.ir.sizes import Sym
from firstlight.ir.types import Size, TensorType, concrete
from firstlight.schedule.early_writes import roll_back
from firstlight.schedule.memory import ALIGNMENT, MemoryPlan
from firstlight.schedule.steps import Call, Launch, Plan, Pointer, Ref, Require, Step, Variable

_MANY_TENSORS = 500  # in one launch; for fewer, a native loop would not repay its build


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


class Detours(NamedTuple):
    """What takes the whole call in each case that the steps cannot serve."""

    too_large: Sequence[tuple[Sequence[Size], Detour]] = ()  # if any of its sizes is negative
    not_finite: Detour | None = None
    unfrozen: Detour | None = None  # if the first step cannot give prepared weights


def _fail(checks: dict[int, Require], number: int) -> NoReturn:
    check = checks[number]
    if check.op_to_decline is not None:
        raise NotFiniteError(f"{check.location}: an operand is not finite")
    raise CheckFailedError(f"{check.location}: an index is out of range, or a divisor is 0")


def _batches(steps: Sequence[Call | Launch | Require]) -> Iterator[list[Any]]:
    """Native steps go together, but for those that need torch's threads to be free."""

    def stands_alone(step: Step) -> bool:
        return isinstance(step, Call) or (isinstance(step, Launch) and step.has_own_threads)

    for is_alone, run in itertools.groupby(steps, stands_alone):
        alike = list(run)
        yield from [[step] for step in alike] if is_alone else [alike]


class _Bases:
    """What the words of one table are added to. The addresses of tensors come last."""

    def __init__(self, has_workspaces: bool, written: set[Buffer]) -> None:
        first = ("0", "workspaces", "threads") if has_workspaces else ("0",)
        self.numbers = {source: i for i, source in enumerate(first)}  # by their Python
        self.tensors: dict[Buffer, int] = {}
        self._written = written

    def of_number(self, source: str) -> int:
        return self.numbers.setdefault(source, len(self.numbers))

    def of_tensor(self, buffer: Buffer) -> int:
        """It counts from the end, since more numbers may come."""
        return self.tensors.setdefault(buffer, ~len(self.tensors))

    def address_getter(self, buffer: Buffer) -> Callable[[torch.Tensor], int]:
        """``data_ptr`` copies a lazy clone, and counts as a change of a frozen weight."""
        may_write = buffer.origin != "planned" and buffer in self._written
        return torch.Tensor.data_ptr if may_write else _torch.address_for_reading

    def __len__(self) -> int:
        return len(self.numbers) + len(self.tensors)


class DriverWriter:
    def __init__(self, plan: Plan, memory: MemoryPlan, codes: Sequence[jit.Code]) -> None:
        self._plan = plan
        self._memory = memory
        self._lines = Lines(codes)
        self._names: dict[Buffer | Variable, str] = {}
        self._places: dict[tuple[int, TensorType], int] = {}
        self._outputs = {ref.buffer for ref in plan.outputs}
        self._called: set[Buffer] = set()  # what ATen made or wrote, and may have marked
        self._global = self._lines.named
        self.namespace = self._lines.namespace
        self.namespace.update(
            allocate=_torch.empty_strided_cpu,
            alias=_torch.reinterpret_tensor,
            call=operator.call,
            concrete=concrete,
            conform=conform,
            fail=_fail,
            launch=jit.launcher(),
            roll_back=roll_back,
            thread_count=torch.get_num_threads,
            view=view,
        )

    def write(self, steps: Sequence[Call | Launch | Require], detours: Detours) -> str:
        plan, lines = self._plan, self._lines
        self._names.update({buffer: f"in{i}" for i, buffer in enumerate(plan.inputs)})
        if plan.sizes is not None:
            self._names[plan.sizes] = "sizes"
        parameters = ", ".join(self._names.values())
        self._names.update({b: self._global("constant", x) for b, x in plan.constants.items()})
        for room, detour in detours.too_large:
            lines.add(f"if min(0, {', '.join(map(lines.number, room))}):")
            lines.add(f"    return {self._global('detour', detour)}({parameters})")
        not_finite: Any = detours.not_finite
        if isinstance(not_finite, LastingDetour):
            lines.add(f"if {(name := self._global('detour', not_finite))}.is_taken:")
            lines.add(f"    return {name}({parameters})")
            not_finite = not_finite.take
        done = 0
        if detours.unfrozen is not None:
            assert isinstance(steps[0], Call)
            with self._catching(UnfrozenError, detours.unfrozen, parameters):
                self._call(steps[0])
            done = 1
        with (
            self._catching(NotFiniteError, not_finite, parameters),
            self._leasing(self._workspace_bytes(steps)),
            self._undoing(),
        ):
            for batch in _batches(steps[done:]):
                is_call = isinstance(batch[0], Call)
                touched = self._call(batch[0]) if is_call else self._launch(batch)
                done += len(batch)
                self._release(touched, done)
            outputs = [self._output(ref) for ref in plan.outputs]
        lines.add(f"return [{', '.join(outputs)}]")
        return "\n    ".join([f"def run({parameters}):", *lines.text])

    @contextlib.contextmanager
    def _catching(
        self, error: type[Exception], detour: Callable[..., Any] | None, parameters: str
    ) -> Iterator[None]:
        if detour is None:
            yield
            return
        handler = f"return {self._global('detour', detour)}({parameters})"
        with self._lines.trying(self._global("error", error), handler):
            yield

    def _workspace_bytes(self, steps: Sequence[Step]) -> int:
        """What each thread needs for these steps."""
        routines = {step.code for step in steps if isinstance(step, Launch)}
        return max(map(self._lines.workspace_bytes, routines), default=0)

    @contextlib.contextmanager
    def _leasing(self, workspace_bytes: int) -> Iterator[None]:
        """A run that raises drops its arena, which the traceback may still refer to."""
        memory, lines = self._memory, self._lines
        if not memory.size and not memory.slots and not workspace_bytes:
            yield
            return
        end = str(memory.size)
        for slot, sizes in enumerate(memory.slot_sizes):
            size = ", ".join(map(lines.number, sizes))
            lines.add(f"slot{slot} = ({end} + {ALIGNMENT - 1}) & -{ALIGNMENT}")
            end = f"slot{slot} + {f'max({size})' if len(sizes) > 1 else size}"
        if workspace_bytes:
            lines.add("threads = thread_count()")
            lines.add(f"end = ({end} + {ALIGNMENT - 1}) & -{ALIGNMENT}")
            end = f"end + threads * {workspace_bytes}"
        lines.add(f"arena = lease({end})")
        lines.add("start = arena.address")
        if workspace_bytes:
            lines.add("workspaces = start + end")
        opening = len(lines.text)
        yield
        if self._places:
            lines.text.insert(opening, "held = tensors_in(arena)")
        lines.add("give_back(arena)")
        pool = shared_pool()
        self.namespace.update(lease=pool.lease, give_back=pool.give_back)
        self.namespace["tensors_in"] = _ArenaTensors(list(self._places))

    @contextlib.contextmanager
    def _undoing(self) -> Iterator[None]:
        if self._plan.journal is None:
            yield
            return
        self._names[self._plan.journal] = "journal"
        self._lines.add("journal = []")
        with self._lines.trying("BaseException", "roll_back(journal)", "raise"):
            yield

    def _local(self, key: Buffer | Variable | None) -> str:
        return "_" if key is None else self._names.setdefault(key, f"t{len(self._names)}")

    def _layout(self, type: TensorType) -> str:
        return f"{self._lines.numbers(type.shape)}, {self._lines.numbers(type.strides)}"

    def _tensor(self, buffer: Buffer) -> str:
        """The name of a buffer outside the arena. One of ours is allocated at its first use."""
        if buffer not in self._names:
            layout = f"{self._layout(buffer.type)}, {self._global('dtype', buffer.type.dtype)}"
            self._lines.add(f"{self._local(buffer)} = allocate({layout})")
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
            self._lines.add(f"del {', '.join(dead)}")

    def _output(self, ref: Ref) -> str:
        name, type = self._tensor(ref.buffer), ref.type
        if ref.buffer in self._called or type is not ref.buffer.type:
            # A new tensor on the same storage is no view, and has version 0.
            return f"alias({name}, {self._layout(type)}, 0)"
        return name

    def _launch(self, steps: list[Launch | Require]) -> list[Buffer]:
        launches = [
            step if isinstance(step, Launch) else Launch(None, [Pointer(step.flag, 0)])
            for step in steps
        ]
        workspace_bytes = self._workspace_bytes(steps)
        written = {buffer for launch in launches for buffer in launch.writes}
        bases, lines = _Bases(workspace_bytes > 0, written), self._lines
        entries = []
        for launch in launches:
            pairs: list[int] = []
            for word in (launch.items, launch.threads, *launch.args):
                pairs += (0, word) if type(word) is int else self._pair(word, bases)
            entries.append(Entry(lines.address(launch.code) if launch.code else 0, pairs))
        count = len(bases)
        for _, words in entries:
            words[::2] = [base % count for base in words[::2]]  # type: ignore[index]
        table_name = self._global("table", table_of(entries, workspace_bytes))
        call = f"launch({table_name}, {self._packed(bases)})"
        names = [str(launch.code or "check") for launch in launches]
        comment = "  # " + ", ".join(
            name if (count := len(list(run))) == 1 else f"{count} x {name}"
            for name, run in itertools.groupby(names)
        )
        checks = {i: step for i, step in enumerate(steps, 1) if isinstance(step, Require)}
        if not checks:
            lines.add(call + comment)
        else:
            lines.add(f"if failed := {call}:{comment}")
            lines.add(f"    fail({self._global('checks', checks)}, failed)")
        return list(bases.tensors)

    def _packed(self, bases: _Bases) -> str:
        def pack(count: int) -> str:
            self.namespace.setdefault(f"pack{count}", struct.Struct(f"{count}q").pack)
            return f"pack{count}"

        numbers = ", ".join(bases.numbers)
        if not bases.tensors:
            return f"{pack(len(bases))}({numbers})"
        tensors = f"({', '.join(map(self._tensor, reversed(bases.tensors)))},)"
        if len(bases.tensors) >= _MANY_TENSORS and (append := address_appender()):
            self.namespace["with_addresses"] = append
            return f"with_addresses({pack(len(bases.numbers))}({numbers}), {tensors})"
        getters = tuple(map(bases.address_getter, reversed(bases.tensors)))
        # One call site, as hundreds would each be cold.
        if len(set(getters)) == 1:
            addresses = f"map({self._global('address', getters[0])}, {tensors})"
        else:
            addresses = f"map(call, {self._global('addresses', getters)}, {tensors})"
        return f"{pack(len(bases))}({numbers}, *{addresses})"

    def _pair(self, word: Any, bases: _Bases) -> tuple[int, int]:
        """A word of a table, as a base and an offset."""
        memory, lines = self._memory, self._lines
        if type(word) is RoutineNumber:
            return 0, lines.address(word)
        if type(word) is not Pointer:
            return bases.of_number(lines.number(word)), 0
        buffer, offset = word
        shift = ""
        if isinstance(offset, Sym):
            shift, offset = f" + {lines.number(offset)}", 0
        if buffer in memory.offsets:
            return bases.of_number(f"start{shift}"), memory.offsets[buffer] + offset
        if buffer in memory.slots:
            return bases.of_number(f"start + slot{memory.slots[buffer]}{shift}"), offset
        base = bases.of_tensor(buffer)
        if shift:
            address = self._global("address", bases.address_getter(buffer))
            base = bases.of_number(f"{address}({self._tensor(buffer)}){shift}")
        return base, offset

    def _call(self, step: Call) -> list[Buffer]:
        arguments = [self._argument(arg) for arg in step.args]
        arguments += [f"{name}={self._argument(arg)}" for name, arg in step.keywords.items()]
        call = f"{self._global('call', step.function)}({', '.join(arguments)})"
        results = step.results if isinstance(step.results, tuple) else (step.results,)
        names = ", ".join(map(self._local, results))
        targets = f"[{names}]" if isinstance(step.results, tuple) else names
        self._lines.add(f"{targets} = {call}  # {step.node.op}")
        made = [result for result in results if isinstance(result, Buffer)]
        made = [buffer for buffer in made if buffer.origin != "given"]
        for buffer in made:
            # The shape of a result that nothing reads may still be one that the program saw.
            name, node = self._names[buffer], self._global("node", step.node)
            type = self._global("type", buffer.type)
            sizes = ", sizes" if buffer.type.is_symbolic else ""
            self._lines.add(f"{name} = conform({node}, {name}, {type}{sizes})")
        self._called.update(made, step.writes)
        return [*step.buffers, *made]

    def _argument(self, arg: Any) -> str:
        if isinstance(arg, Ref):
            return self._reference(arg)
        if isinstance(arg, Variable):
            return self._names[arg]
        if isinstance(arg, Sym):
            return self._lines.number(arg)
        if type(arg) is tuple:
            items = ", ".join(map(self._argument, arg))
            return f"({items},)" if len(arg) == 1 else f"({items})"
        if arg is None or type(arg) in (bool, int):
            return repr(arg)
        return self._global("value", arg)

    def _reference(self, ref: Ref) -> str:
        buffer, type = ref.buffer, ref.type
        memory, lines = self._memory, self._lines
        if buffer in memory.offsets and not type.is_symbolic:
            place = (memory.offsets[buffer], type)
            return f"held[{self._places.setdefault(place, len(self._places))}]"
        if buffer in memory.offsets or buffer in memory.slots:
            start = (
                f"slot{memory.slots[buffer]}" if buffer in memory.slots else memory.offsets[buffer]
            )
            whole = f"arena.whole({self._global('dtype', type.dtype)})"
            offset = f"{start} // {type.dtype.itemsize} + {lines.number(type.offset)}"
            return f"alias({whole}, {self._layout(type)}, {offset})"
        name = self._tensor(buffer)
        if type is buffer.type:
            return name
        if type.dtype is buffer.type.dtype:
            return f"alias({name}, {self._layout(type)}, {lines.number(type.offset)})"
        known = self._global("type", type)
        return f"view({f'concrete({known}, sizes)' if type.is_symbolic else known}, {name})"
