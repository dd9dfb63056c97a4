"""Rewinds or repeats the random numbers of a graph's run, without affecting other threads.

With one thread it is enough to restore the generators' states. Other threads may use the same
generators at any time, so then each random op is logged, and is repeated on a private generator.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import struct
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from firstlight import _torch

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]
_PLACED = (torch.Tensor, torch.device)
_CPU_KERNEL = _torch.key_set("CPU")
# A CPU generator's state starts with the seed and the words left in the Mersenne Twister's block.
_WORDS_LEFT, _BLOCK = struct.Struct("8xi"), 624
_MAX_KNOWN_OPS = 4096
_READS_THE_STATE = "firstlight::generator_state"
_bytes_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


@dataclass(frozen=True)
class GeneratorInput:
    """An argument of a random op that stands for one of the generators given to each run."""

    index: int


AnyGenerator = torch.Generator | GeneratorInput


class _Logged(NamedTuple):
    op: _torch.OpOverload
    generator: torch.Generator
    before: torch.Tensor
    after: torch.Tensor
    results: list[torch.Tensor] | None = None  # kept if running it again would give others
    is_shared: bool = False  # another thread used the generator between the two states


class _ThreadState(threading.local):
    ops: RandomOps | None = None


_thread = _ThreadState()
# Each thread's random ops from an undone run. The next run of the same call reuses their numbers.
spare: dict[int, deque[_Logged]] = {}
# How many words an op consumes for given result types, or None if that varies.
_words_taken: dict[Any, int | None] = {}
_users: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # of the default generator
# A thread whose innermost frame is in one of these is waiting, and so is in no op of torch's.
_WAITING_FILES = tuple(
    os.path.join(os.path.dirname(threading.__file__), name)
    for name in ("threading.py", "queue.py", "selectors.py", "socket.py", "concurrent")
)


class RandomOps:
    """The random ops of one run, which has a generator in ``inputs`` for each GeneratorInput."""

    def __init__(
        self, generators: Iterable[AnyGenerator] = (), inputs: Sequence[torch.Generator] = ()
    ) -> None:
        self._inputs = inputs
        self._seeds = {x: x.get_state() for x in map(self.resolve, generators)}
        # Spare numbers must be reused even if the other threads have ended since.
        self._log: list[_Logged] | None = [] if threading.active_count() > 1 or spare else None

    def resolve(self, argument: Any) -> Any:
        return self._inputs[argument.index] if type(argument) is GeneratorInput else argument

    def add(self, generators: Iterable[AnyGenerator]) -> None:
        """Save the states of more generators before the run uses them."""
        self._seeds = {x: x.get_state() for x in map(self.resolve, generators)} | self._seeds

    def run(self, program: Callable[..., Any], *inputs: Any) -> Any:
        """Run the program, and give its random numbers back if it raises."""
        outer = _thread.ops
        try:
            _thread.ops = self
            return program(*inputs)
        except BaseException:
            self.give_back()
            raise
        finally:
            _thread.ops = outer

    def call(self, function: Any, op: _torch.OpOverload, args: _Args, kwargs: _Kwargs) -> Any:
        """Run a random op, as ``function(op, args, kwargs)`` does."""
        if self._inputs:
            args = tuple(map(self.resolve, args))
            kwargs = {name: self.resolve(value) for name, value in kwargs.items()}
        given = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator))
        if self._log is None or not _is_on_cpu(generator := next(given, torch.default_generator)):
            return function(op, args, kwargs)
        note_generator_use((generator,))
        earlier = spare.get(threading.get_ident())
        if earlier and earlier[0].op is op and earlier[0].generator is generator:
            self._log.append(earlier.popleft())
            return _PrivateGenerator(self._log[-1]).repeat(args, kwargs)
        rewind_spare()
        before = generator.get_state()
        returned = function(op, args, kwargs)
        entry = _Logged(op, generator, before, generator.get_state())
        self._log.append(_verified(entry, args, kwargs, _outputs(op, args, returned)))
        return returned

    def give_back(self) -> None:
        """Undo the run. Call ``rewind_spare`` before any random op outside a run."""
        for generator, seed in self.unshared_seeds():
            generator.set_state(seed)
        if self._log:
            thread = threading.get_ident()
            spare[thread] = deque([*self._log, *spare.get(thread, ())])

    def unshared_seeds(self) -> list[tuple[torch.Generator, torch.Tensor]]:
        """Return the initial states of the generators whose ops are not logged."""
        return [x for x in self._seeds.items() if self._log is None or not _is_on_cpu(x[0])]

    def again(self, program: Callable[[], Any]) -> Any:
        """Run the same ops, and give those that were logged the same numbers."""
        if not self._log:
            return RandomOps((), self._inputs).run(program)
        try:
            spare[threading.get_ident()] = deque(self._log)
            return RandomOps((), self._inputs).run(program)
        finally:
            spare.pop(threading.get_ident(), None)


def random_op(op: _torch.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Call a random op from a graph."""
    ops = _thread.ops
    return _call(op, args, kwargs) if ops is None else ops.call(_call, op, args, kwargs)


def resolve(generator: AnyGenerator) -> torch.Generator:
    """Return the generator that an op's argument means in this thread's run."""
    return (_thread.ops or RandomOps()).resolve(generator)


def rewind_spare() -> None:
    """Rewind the generators over this thread's spare numbers, unless another thread used them."""
    chains: dict[torch.Generator, list[_Logged]] = {}
    for entry in spare.pop(threading.get_ident(), ()):
        chains.setdefault(entry.generator, []).append(entry)
    for generator, chain in chains.items():
        ends = [_bytes(entry.after) for entry in chain]
        is_unbroken = ends[:-1] == [_bytes(entry.before) for entry in chain[1:]]
        busy = _busy_threads() if generator is torch.default_generator else []
        # A random op that has released the GIL could run between reading and setting the state.
        if any(thread in _users for thread in busy):
            continue
        is_alone = is_unbroken and not any(entry.is_shared for entry in chain)
        if not (is_alone and _compare_and_set(generator, ends[-1], chain[0].before)):
            _users.update(busy)


def note_generator_use(generators: Collection[AnyGenerator]) -> None:
    if torch.default_generator in generators:
        _users.add(threading.current_thread())


def _busy_threads() -> list[threading.Thread]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    busy = {n for n, x in frames.items() if not x.f_code.co_filename.startswith(_WAITING_FILES)}
    return [thread for thread in threading.enumerate() if thread.ident in busy]


def _compare_and_set(generator: torch.Generator, expected: bytes, state: torch.Tensor) -> bool:
    """This is one chain of C calls, so no other thread can take the GIL and start a random op."""
    # Freeing a tensor releases the GIL, so the second iterator keeps it.
    now, _keeper = itertools.tee(map(torch.Generator.get_state, [generator]))
    contents = map(_bytes_at, map(torch.Tensor.data_ptr, now), [len(expected)])
    is_expected = map(expected.__eq__, contents)
    return bool(list(map(generator.set_state, itertools.compress([state], is_expected))))


class _PrivateGenerator(_torch.DispatchMode):
    """Runs an op again, on a copy of the generator as the op first found it."""

    def __init__(self, entry: _Logged) -> None:
        super().__init__()
        self.copy = torch.Generator().set_state(entry.before)
        self._entry = entry

    def repeat(self, args: _Args, kwargs: _Kwargs) -> Any:
        op, results = self._entry.op, self._entry.results
        returned = self.__torch_dispatch__(op, (), args, kwargs)
        for output, result in zip(_outputs(op, args, returned), results or (), strict=False):
            output.data.copy_(result)
        return returned

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_random = func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags
        places = [x for x in (*args, kwargs.get("device")) if isinstance(x, _PLACED)]
        if not is_random or not all(map(_is_on_cpu, places)):
            return _call(func, args, kwargs)
        names = [argument.name for argument in _torch.schema_of(func).arguments]
        if "generator" in names:
            named = dict(zip(names, args, strict=False)) | kwargs
            if func is self._entry.op or named.get("generator") is None:
                named["generator"] = self.copy
            return _call(func, (), named)
        _torch.push_dispatch_mode(self)  # its kernel calls an op that takes a generator
        try:
            return func.redispatch(_CPU_KERNEL, *args, **kwargs)
        finally:
            _torch.pop_dispatch_mode(None)


def _verified(entry: _Logged, args: _Args, kwargs: _Kwargs, outputs: list[torch.Tensor]) -> _Logged:
    """Torch releases the GIL in an op, so check that no other thread advanced the generator."""
    if entry.op.name() == _READS_THE_STATE:
        return entry._replace(after=entry.before, results=[entry.before])
    before, after = _bytes(entry.before), _bytes(entry.after)
    words = (_WORDS_LEFT.unpack_from(before)[0] - _WORDS_LEFT.unpack_from(after)[0]) % _BLOCK
    key = entry.op, *[(output.shape, output.dtype) for output in outputs]
    if before == after or _words_taken.get(key) == words:
        return entry
    private = _PrivateGenerator(entry)
    private.repeat(tuple([x.clone() if torch.is_tensor(x) else x for x in args]), kwargs)
    alone = _bytes(private.copy.get_state())
    if alone == before:
        return entry._replace(after=entry.before)
    if alone != after:
        return entry._replace(results=[output.clone() for output in outputs], is_shared=True)
    if len(_words_taken) >= _MAX_KNOWN_OPS:
        _words_taken.clear()
    _words_taken[key] = None if key in _words_taken else words
    return entry


def _outputs(op: _torch.OpOverload, args: _Args, returned: Any) -> list[torch.Tensor]:
    arguments = zip(_torch.schema_of(op).arguments, args, strict=False)
    written = [x for formal, x in arguments if formal.alias_info and formal.alias_info.is_write]
    values = (*written, *(returned if isinstance(returned, (tuple, list)) else (returned,)))
    return list({id(x): x for x in values if isinstance(x, torch.Tensor)}.values())


def _call(op: _torch.OpOverload, args: _Args, kwargs: _Kwargs) -> Any:
    return _torch.raw_callable(op)(*args, **kwargs)


def _bytes(state: torch.Tensor) -> bytes:
    return _bytes_at(state.data_ptr(), state.nbytes)


def _is_on_cpu(value: torch.Tensor | torch.Generator | torch.device) -> bool:
    return (value if isinstance(value, torch.device) else value.device).type == "cpu"
