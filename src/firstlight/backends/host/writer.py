"""Writes the host function: the straight-line Python that runs a graph's steps.

Consecutive kernels are launched by one call. Writes to inputs come last and cannot fail, so no
interrupt falls between them. The few writes that come early are undone on any error.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from firstlight import _torch
from firstlight.backends.host.arena import Allocate, Arena, shared_pool
from firstlight.backends.host.fallbacks import Fallbacks, NotFiniteError, StickyFallback
from firstlight.backends.host.frozen import UnfrozenError
from firstlight.diagnostics import CheckFailedError, Phases
from firstlight.ir.capabilities import Capabilities
from firstlight.ir.evaluator import bind_sizes, conform, view
from firstlight.ir.expressions import Buffer
from firstlight.ir.graph import Node
from firstlight.ir.op import ASSUME
from firstlight.ir.sizes import Sym, source_of
from firstlight.ir.types import Shape, Size, TensorType, concrete
from firstlight.pysource import FunctionWriter, Source
from firstlight.schedule.early_writes import roll_back
from firstlight.schedule.memory import MemoryPlan, is_temporary, plan_memory
from firstlight.schedule.steps import Call, Deferred, Launch, Plan, Ref, Require, Variable


class KernelId(NamedTuple):
    """Names one of an executable's kernels. As an argument, it stands for the kernel's address."""

    number: int
    kind: str

    def __str__(self) -> str:
        return f"{self.kind}{self.number}"


DeviceStep = Launch[KernelId] | Require
HostStep = Call | DeviceStep


class Device(Protocol):
    """What a backend tells the writer: how to allocate, address and launch."""

    allocate: Allocate
    capabilities: Capabilities

    def address(self, kernel: KernelId) -> int: ...

    def workspace_size(self, host: HostWriter, steps: Sequence[HostStep]) -> str | None:
        """An expression for the bytes of scratch memory to lease, at the address ``workspaces``."""

    def launch(self, host: HostWriter, steps: Sequence[DeviceStep]) -> tuple[str, list[Buffer]]:
        """Return an expression that runs the steps, and the tensors whose addresses it takes.

        The expression gives 0, or the position of the Require that failed, counted from 1.
        """


class HostFunction(NamedTuple):
    run: Callable[..., Sequence[torch.Tensor]]
    source: str
    arena_bytes: int  # at the sizes of the capture


def host_function(
    plan: Plan, steps: Sequence[HostStep], device: Device, fallbacks: Fallbacks, phases: Phases
) -> HostFunction:
    with phases.timing("plan memory"):
        memory = plan_memory(steps, device.capabilities)
    with phases.timing("driver"):
        source = HostWriter(plan, memory, device).write(steps, fallbacks)
        return HostFunction(source.build("<firstlight driver>"), source.text, memory.hinted_size)


def _arena_tensors(places: Sequence[tuple[int, TensorType]]) -> Callable[[Arena], list[Any]]:
    """Library calls see an arena through tensors, which are made once for each arena."""
    made: weakref.WeakKeyDictionary[Arena, list[torch.Tensor]] = weakref.WeakKeyDictionary()

    def tensors_in(arena: Arena) -> list[torch.Tensor]:
        tensors = made.get(arena)
        if tensors is None:
            tensors = made[arena] = [arena.tensor(*place) for place in places]
        return tensors

    return tensors_in


def _fail(checks: dict[int, Require], number: int) -> NoReturn:
    check = checks[number]
    if check.op_to_decline is not None:
        raise NotFiniteError(f"{check.location}: an operand is not finite")
    raise CheckFailedError(f"{check.location}: an index is out of range, or a divisor is 0")


def _batches(steps: Sequence[HostStep]) -> Iterator[list[Any]]:
    """Group consecutive device steps, except for a launch that starts threads of its own."""

    def stands_alone(step: HostStep) -> bool:
        return isinstance(step, Call) or (isinstance(step, Launch) and step.has_own_threads)

    for is_alone, run in itertools.groupby(steps, stands_alone):
        alike = list(run)
        yield from [[step] for step in alike] if is_alone else [alike]


class HostWriter:
    """A device may use ``code``, ``number``, ``tensor`` and ``place_in_arena``."""

    def __init__(self, plan: Plan, memory: MemoryPlan, device: Device) -> None:
        self._plan, self._memory, self._device = plan, memory, device
        self._names: dict[Buffer | Variable, str] = {}
        self._computed: dict[Any, str] = {}  # the locals that hold sizes and shapes
        self._places: dict[tuple[int, TensorType], int] = {}
        self._addresses = {buffer: f"start + slot{n}" for buffer, n in memory.slots.items()}
        self._outputs = {ref.buffer for ref in plan.outputs}
        self._from_aten: set[Buffer] = set()  # these may be views, or have a version above 0
        self.code = FunctionWriter(
            allocate=device.allocate,
            alias=_torch.reinterpret_tensor,
            bind_sizes=bind_sizes,
            concrete=concrete,
            conform=conform,
            fail=_fail,
            roll_back=roll_back,
            view=view,
        )

    def write(self, steps: Sequence[HostStep], fallbacks: Fallbacks) -> Source:
        plan, code = self._plan, self.code
        self._names.update({buffer: f"in{i}" for i, buffer in enumerate(plan.inputs)})
        if plan.sizes is not None:
            self._names[plan.sizes] = "sizes"
        self._parameters = list(self._names.values())
        self._names.update({b: code.bind(x, "constant") for b, x in plan.constants.items()})
        for headroom, fallback in fallbacks.too_large:
            with code.block(f"if min(0, {', '.join(map(self.number, headroom))}):"):
                code.add(self._fall_back(fallback))
        not_finite: Callable[..., Any] | None = fallbacks.not_finite
        if isinstance(not_finite, StickyFallback):
            with code.block(f"if {code.bind(not_finite, 'fallback')}.is_taken:"):
                code.add(self._fall_back(not_finite))
            not_finite = not_finite.take
        done = 0
        if fallbacks.unfrozen is not None:
            assert isinstance(steps[0], Call)
            with self._trying(UnfrozenError, self._fall_back(fallbacks.unfrozen)):
                self._call(steps[0])
            done = 1
        with contextlib.ExitStack() as blocks:
            if not_finite is not None:
                blocks.enter_context(self._trying(NotFiniteError, self._fall_back(not_finite)))
            blocks.enter_context(self._leasing(steps))
            if plan.journal is not None:
                self._names[plan.journal] = journal = code.assign("[]", "journal")
                blocks.enter_context(self._trying(BaseException, f"roll_back({journal})", "raise"))
            for batch in _batches(steps[done:]):
                is_call = isinstance(batch[0], Call)
                done += len(batch)
                touched = self._call(batch[0]) if is_call else self._launch(batch, done)
                self._release(touched, done)
            outputs = [self._output(ref) for ref in plan.outputs]
        code.add(f"return [{', '.join(outputs)}]")
        return code.source("run", self._parameters)

    def number(self, number: Size | Deferred | KernelId) -> str:
        """An expression for a number. A symbolic one is computed once, before its first use."""
        computed = self._computed
        if isinstance(number, Sym):
            if number not in computed:
                computed[number] = self.code.assign(source_of(number), "n")
            return computed[number]
        if isinstance(number, Deferred):
            key = (number.function, number.args)
            if key not in computed:
                arguments = ", ".join(map(self.number, number.args))
                choose = self.code.bind(number.function, "choose")
                computed[key] = self.code.assign(f"{choose}({arguments})", "n")
            return f"{computed[key]}[{number.index}]"
        return str(self._device.address(number) if isinstance(number, KernelId) else number)

    def tensor(self, buffer: Buffer) -> str:
        """The name of a buffer outside the arena. A new one is allocated at its first use."""
        if buffer not in self._names:
            layout = f"{self._layout(buffer.type)}, {self.code.bind(buffer.type.dtype, 'dtype')}"
            self.code.add(f"{self._local(buffer)} = allocate({layout})")
        return self._names[buffer]

    def place_in_arena(self, buffer: Buffer) -> tuple[str, int] | None:
        """The address of a buffer in the arena, as an expression and a constant to add to it."""
        if buffer in self._memory.offsets:
            return "start", self._memory.offsets[buffer]
        return (self._addresses[buffer], 0) if buffer in self._addresses else None

    def _fall_back(self, fallback: Callable[..., Any]) -> str:
        return f"return {self.code.bind(fallback, 'fallback')}({', '.join(self._parameters)})"

    @contextlib.contextmanager
    def _trying(self, error: type, *handler: str) -> Iterator[None]:
        with self.code.block("try:"):
            yield
        with self.code.block(f"except {self.code.bind(error, error.__name__)}:"):
            self.code.add(*handler)

    @contextlib.contextmanager
    def _leasing(self, steps: Sequence[HostStep]) -> Iterator[None]:
        """A run that raises does not give its arena back, as the traceback may refer to it."""
        memory, code, alignment = self._memory, self.code, self._device.capabilities.alignment_bytes
        workspace_size = self._device.workspace_size(self, steps)
        if not memory.size and not memory.slots and not workspace_size:
            yield
            return
        end = self._lay_out(memory, "slot")
        if workspace_size:
            code.add(f"end = ({end} + {alignment - 1}) & -{alignment}")
            end = f"end + {workspace_size}"
        code.add(f"arena = lease({end})", "start = arena.address")
        if workspace_size:
            code.add("workspaces = start + end")
        opening = len(code.lines)
        yield
        if self._places:
            code.lines.insert(opening, "held = tensors_in(arena)")
            code.objects["tensors_in"] = _arena_tensors(list(self._places))
        code.add("give_back(arena)")
        pool = shared_pool(self._device.allocate)
        code.objects.update(lease=pool.lease, give_back=pool.give_back)

    def _lay_out(self, memory: MemoryPlan, name: str) -> str:
        """Put the offset of each slot in a numbered local, and return where the last one ends."""
        end, alignment = str(memory.size), self._device.capabilities.alignment_bytes
        for slot, sizes in enumerate(memory.slot_sizes):
            size = ", ".join(map(self.number, sizes))
            self.code.add(f"{name}{slot} = ({end} + {alignment - 1}) & -{alignment}")
            end = f"{name}{slot} + {f'max({size})' if len(sizes) > 1 else size}"
        return end

    @contextlib.contextmanager
    def _scratch(self, steps: Sequence[DeviceStep], done: int) -> Iterator[None]:
        """Temporaries of unbacked size that only these steps use share one allocation."""

        def is_local(buffer: Buffer) -> bool:
            is_new = buffer not in self._names and self.place_in_arena(buffer) is None
            is_last = self._memory.last_use[buffer] < done
            # With gaps, the size in bytes is wrong for an empty buffer.
            return is_new and is_last and is_temporary(buffer) and buffer.type.is_dense

        caps = self._device.capabilities
        if self._plan.sizes is None or not (memory := plan_memory(steps, caps, is_local)).slots:
            yield
            return
        end, dtype = self._lay_out(memory, "part"), self.code.bind(torch.uint8, "dtype")
        self.code.add(f"scratch = allocate(({end},), (1,), {dtype})", "base = scratch.data_ptr()")
        self._addresses.update({buffer: f"base + part{n}" for buffer, n in memory.slots.items()})
        yield
        self.code.add("del scratch")

    def _local(self, key: Buffer | Variable | None) -> str:
        return "_" if key is None else self._names.setdefault(key, f"t{len(self._names)}")

    def _shape(self, shape: Shape) -> str:
        if Sym not in map(type, shape):
            return str(shape)
        if shape not in self._computed:
            self._computed[shape] = self.code.assign(
                f"({', '.join(map(self.number, shape))},)", "n"
            )
        return self._computed[shape]

    def _layout(self, type: TensorType) -> str:
        return f"{self._shape(type.shape)}, {self._shape(type.strides)}"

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
            self.code.add(f"del {', '.join(dead)}")

    def _output(self, ref: Ref) -> str:
        name, type = self.tensor(ref.buffer), ref.type
        if ref.buffer in self._from_aten or type is not ref.buffer.type:
            # A new tensor on the same storage is no view, and has version 0.
            return f"alias({name}, {self._layout(type)}, 0)"
        return name

    def _launch(self, steps: list[DeviceStep], done: int) -> list[Buffer]:
        names = ["check" if isinstance(step, Require) else str(step.code) for step in steps]
        comment = "  # " + ", ".join(
            name if (count := len(list(run))) == 1 else f"{count} x {name}"
            for name, run in itertools.groupby(names)
        )
        checks = {i: step for i, step in enumerate(steps, 1) if isinstance(step, Require)}
        with self._scratch(steps, done):
            call, touched = self._device.launch(self, steps)
            if checks:
                with self.code.block(f"if failed := {call}:{comment}"):
                    self.code.add(f"fail({self.code.bind(checks, 'checks')}, failed)")
            else:
                self.code.add(call + comment)
        return touched

    def _call(self, step: Call) -> list[Buffer]:
        code = self.code
        arguments = [self._argument(arg) for arg in step.args]
        arguments += [f"{name}={self._argument(arg)}" for name, arg in step.keywords.items()]
        call = f"{code.bind(step.function, 'call')}({', '.join(arguments)})"
        results = step.results if isinstance(step.results, tuple) else (step.results,)
        names = ", ".join(map(self._local, results))
        targets = f"[{names}]" if isinstance(step.results, tuple) else names
        if step.node.op is ASSUME:  # the call is needed only to raise the error
            tests = [f"{source_of(x.size)} {x.relation} 0" for x in step.node.args[1:]]
            call = f"{' and '.join(tests)} or {call}"
        code.add(f"{targets} = {call}  # {step.node.op}")
        made = [x for x in results if isinstance(x, Buffer) and x.origin != "given"]
        for buffer in made:
            # Even an unused result is checked, as the user's Python may have read its shape.
            self._conform(step.node, self._names[buffer], buffer.type)
        self._from_aten.update(made, step.writes)
        return [*step.buffers, *made]

    def _conform(self, node: Node, name: str, type: TensorType) -> None:
        code = self.code
        arguments = f"{code.bind(node, 'node')}, {name}, {code.bind(type, 'type')}"
        if not type.is_symbolic:
            code.add(f"{name} = conform({arguments})")
            return
        # Evaluating a symbolic type is slow, so the usual case is tested inline.
        unbacked = {n for n in type.shape if isinstance(n, Sym) and n.is_unbacked}
        if not unbacked <= self._computed.keys():
            code.add(f"bind_sizes({arguments}, sizes)")
        layout = f"{self._layout(type)}, {code.bind(type.dtype, 'dtype')}"
        with code.block(f"if ({name}.shape, {name}.stride(), {name}.dtype) != ({layout}):"):
            code.add(f"{name} = conform({arguments}, sizes)")

    def _argument(self, arg: Any) -> str:
        if isinstance(arg, Ref):
            return self._reference(arg)
        if isinstance(arg, Variable):
            return self._names[arg]
        if isinstance(arg, Sym):
            return self.number(arg)
        if type(arg) is tuple:
            items = ", ".join(map(self._argument, arg))
            return f"({items},)" if len(arg) == 1 else f"({items})"
        if arg is None or type(arg) in (bool, int):
            return repr(arg)
        return self.code.bind(arg, "value")

    def _reference(self, ref: Ref) -> str:
        buffer, type, memory = ref.buffer, ref.type, self._memory
        if buffer in memory.offsets and not type.is_symbolic:
            place = (memory.offsets[buffer], type)
            return f"held[{self._places.setdefault(place, len(self._places))}]"
        if buffer in memory.offsets or buffer in memory.slots:
            slot = memory.slots.get(buffer)
            start = memory.offsets[buffer] if slot is None else f"slot{slot}"
            whole = f"arena.whole({self.code.bind(type.dtype, 'dtype')})"
            offset = f"{start} // {type.dtype.itemsize} + {self.number(type.offset)}"
            return f"alias({whole}, {self._layout(type)}, {offset})"
        name = self.tensor(buffer)
        if type is buffer.type:
            return name
        if type.dtype is buffer.type.dtype:
            return f"alias({name}, {self._layout(type)}, {self.number(type.offset)})"
        known = self.code.bind(type, "type")
        return f"view({f'concrete({known}, sizes)' if type.is_symbolic else known}, {name})"
