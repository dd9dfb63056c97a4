"""The launcher: ``i64 launch(ptr table, ptr bases)`` runs steps without returning to Python.

The table is 64-bit words: the number of steps, the bytes in a workspace, and then for each step

    function, count, and count pairs of (base, offset)

A pair stands for ``bases[base] + offset``, so one table serves any addresses and sizes. The first
two pairs are the count of work items and the most threads to use, and the rest are the arguments. A
step with no items or no threads is skipped. A step with no function is a check, which fails if its
argument points to a nonzero byte. The result is 0, or the position of that step, counted from 1.

Each thread has a workspace for its kernels' scratch memory. If the table asks for any bytes,
``bases[1]`` is the address of the first workspace and ``bases[2]`` is how many there are.

torch's threads are woken once for the whole table. Each step is cut into a share for each thread,
and a thread that is done steals any share that nobody has begun. So a step never waits for a
thread that the system is not running, unless that thread is in the middle of a share.
All threads use the caller's floating-point mode, such as its flushing of denormals.
"""

from __future__ import annotations

import contextlib
import os
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from firstlight.backends.cpu.forks import MAY_USE_OPENMP
from firstlight.backends.cpu.llvm.builder import (
    KERNEL_PARAMETERS,
    Function,
    Integer,
    Module,
    Scalar,
)
from firstlight.backends.cpu.target import torch_symbol

# The words that the threads of one run share. Those that change have a cache line each.
_TABLE, _BASES, _THREADS, _FAILED, _FLOAT_MODE = range(5)
_LINE = 8
_SHARES_DONE = _LINE
_LAST_CLAIMS = 2 * _LINE  # for each share, the last step in which it was claimed, from 1

# A waiting thread spins, then tries to steal shares, and at last yields to other threads.
_SPINS_BEFORE_STEALING = 64
_SPINS_BEFORE_YIELDING = 2048

_STEPS, _WORKSPACE_BYTES, _FIRST_STEP = range(3)  # among a table's words
_WORKSPACES, _WORKSPACE_COUNT = 1, 2  # among the bases
_ITEMS, _MAX_THREADS, _ARGUMENTS = range(3)  # among a step's pairs


class TableEntry(NamedTuple):
    function: int
    pairs: Sequence[int]  # bases and offsets alternate


def table_of(entries: Sequence[TableEntry], workspace_bytes: int = 0) -> bytes:
    words = array("q", (len(entries), workspace_bytes))
    for function, pairs in entries:
        words.extend((function, len(pairs) // 2, *pairs))
    return words.tobytes()


def split_table(table: bytes, bases: bytes) -> Iterator[tuple[bytes, int, list[int]]]:
    """For each step, give a table of that step alone, its function, and its resolved pairs."""
    words, values, start = array("q", table), array("q", bytes(bases)), _FIRST_STEP
    for _ in range(words[_STEPS]):
        function, count = words[start : start + 2]
        start += 2 + 2 * count
        pairs = words[start - 2 * count : start]
        resolved = [values[base] + n for base, n in zip(pairs[::2], pairs[1::2], strict=True)]
        yield table_of([TableEntry(function, pairs)], words[_WORKSPACE_BYTES]), function, resolved


def write_launcher(module: Module, name: str) -> None:
    numbers = ", ".join(f"i64 %{x}" for x in ("thread", "step", "number", "share", "shares"))
    _write_share(module.define("share", f"ptr %args, {numbers}"))
    _write_worker(module.define("worker", KERNEL_PARAMETERS))
    function = module.define(name, "ptr %table, ptr %bases", "i64")
    pool = {name: torch_symbol(name) for name in ("torch_parallel_for", "torch_get_num_threads")}
    found = {name: address for name, address in pool.items() if address}
    module.imports.update(found)
    threads, has_pool = Integer(function, "1"), MAY_USE_OPENMP and found == pool
    if has_pool:
        # The first call on a thread also applies torch's thread count to that thread.
        setting = function.entry_value("alloca i32")
        function.call("torch_get_num_threads", "i32", ("ptr", setting))
        count = function.value(f"zext i32 {function.value(f'load i32, ptr {setting}')} to i64")
        threads = Integer(function, function.smin(count, _most_threads(function)))

    state = function.value(f"alloca i64, i64 {threads * _LINE + _LAST_CLAIMS}, align 64")
    words = {_TABLE: "ptr %table", _BASES: "ptr %bases", _THREADS: f"i64 {threads}"}
    words |= {_FAILED: "i64 0", _FLOAT_MODE: f"i64 {_float_mode(function)}"}
    for index, word in words.items():
        function.do(f"store {word}, ptr {function.gep('i64', state, index)}")
    with function.loop(1, threads + _LAST_CLAIMS // _LINE) as lines:
        function.do(f"store i64 0, ptr {function.gep('i64', state, lines.index * _LINE)}")
    with function.if_then(threads <= 1):
        function.call("worker", "void", ("i64", "0"), ("i64", "1"), ("ptr", state))
    if has_pool:
        with function.if_then(threads > 1):
            bounds = [("i64", "0"), ("i64", str(threads)), ("i64", "1")]
            function.call("torch_parallel_for", "i32", *bounds, ("ptr", "@worker"), ("ptr", state))
    function.do(f"ret i64 {function.word('i64', state, _FAILED)}")


def _field(function: Function, address: Integer, index: int) -> Integer:
    return Integer(function, function.word("i64", address.pointer, index))


def _pair(step: Integer, bases: Integer, number: Integer | int) -> Integer:
    function, pair = step.function, step + number * 16
    base = _field(function, bases + _field(function, pair, 2) * 8, 0)
    return base + _field(function, pair, 3)


def _shares(step: Integer, bases: Integer) -> Integer:
    return _pair(step, bases, _ITEMS).at_most(_pair(step, bases, _MAX_THREADS))


def _following(step: Integer) -> str:
    return str(step + (_field(step.function, step, 1) + 1) * 16)


def _most_threads(function: Function) -> Integer:
    """The most threads that any step can use, limited to the number of workspaces."""
    table, bases = (
        Integer(function, function.value(f"ptrtoint ptr %{name} to i64"))
        for name in ("table", "bases")
    )
    first = [("i64", str(table + _FIRST_STEP * 8)), ("i64", "1")]
    with function.loop(0, _field(function, table, _STEPS), first) as steps:
        step, most = (Integer(function, name) for name in steps.carried)
        shares = _shares(step, bases)
        steps.carried = [_following(step), str(function.select(shares > most, shares, most))]
    most = Integer(function, steps.carried[1])
    return most.at_most(_workspace_base(table, bases, _WORKSPACE_COUNT, otherwise=most))


def _workspace_base(table: Integer, bases: Integer, index: int, otherwise: Scalar) -> Integer:
    """Read a base that exists only if the table asks for workspaces."""
    function = table.function
    is_there = _field(function, table, _WORKSPACE_BYTES) > 0
    base = _field(function, bases + function.select(is_there, index * 8, 0), 0)
    return function.select(is_there, base, otherwise)


def _float_mode(function: Function) -> str:
    """This thread's floating-point control register."""
    triple = function.module.target.triple
    if triple.startswith(("aarch64", "arm64")):
        return function.call("llvm.aarch64.get.fpcr", "i64")
    if not triple.startswith("x86_64"):
        return "0"
    place = function.entry_value("alloca i32")
    function.call("llvm.x86.sse.stmxcsr", "void", ("ptr", place))
    return function.value(f"zext i32 {function.value(f'load i32, ptr {place}')} to i64")


def _set_float_mode(function: Function, mode: Scalar) -> None:
    triple = function.module.target.triple
    if triple.startswith(("aarch64", "arm64")):
        function.call("llvm.aarch64.set.fpcr", "void", ("i64", str(mode)))
    elif triple.startswith("x86_64"):
        place = function.entry_value("alloca i64")
        function.do(f"store i64 {mode}, ptr {place}")
        function.call("llvm.x86.sse.ldmxcsr", "void", ("ptr", place))


@contextlib.contextmanager
def _in_callers_float_mode(function: Function) -> Iterator[None]:
    own, callers = _float_mode(function), function.argument(_FLOAT_MODE)
    differs = function.integer("icmp ne", own, callers)
    with function.if_then(differs):
        _set_float_mode(function, callers)
    yield
    with function.if_then(differs):
        _set_float_mode(function, own)


def _shared(function: Function, index: int) -> Integer:
    place = function.gep("i64", "%args", index)
    return Integer(function, function.value(f"load atomic i64, ptr {place} acquire, align 8"))


def _write_worker(function: Function) -> None:
    """Write the loop of each thread. ``%begin`` is its number and ``%args`` the shared state."""
    table, threads = function.argument(_TABLE), function.argument(_THREADS)
    first = [("i64", str(table + _FIRST_STEP * 8)), ("i64", "0")]
    with function.loop(0, _field(function, table, _STEPS), first) as steps:
        step, done_before = (Integer(function, name) for name in steps.carried)
        shares = _shares(step, function.argument(_BASES)).at_most(threads)
        done_after = done_before + shares

        def take(share: str) -> None:
            numbers = [("i64", str(x)) for x in ("%begin", step, steps.index, share, shares)]
            function.call("share", "void", ("ptr", "%args"), *numbers)

        with function.if_then(shares > Integer(function, "%begin")):
            take("%begin")
        with function.until(lambda: _shared(function, _SHARES_DONE) >= done_after) as spins:
            is_time = function.integer("icmp eq", spins, _SPINS_BEFORE_STEALING)
            with function.if_then(is_time), function.loop(0, shares) as others:
                take(others.index.name)
            _pause(function, spins)
        with function.if_then(_shared(function, _FAILED) > 0):
            function.do("ret void")
        steps.carried = [_following(step), str(done_after)]


def _pause(function: Function, spins: Integer) -> None:
    if function.module.target.triple.startswith("x86_64"):
        function.call("llvm.x86.sse2.pause", "void")
    if os.name == "posix":
        with function.if_then(spins > _SPINS_BEFORE_YIELDING):
            function.call("sched_yield", "i32")


def _write_share(function: Function) -> None:
    """Write the function that does one share of a step, unless another thread has claimed it."""
    thread, step, number, share, shares = (
        Integer(function, f"%{name}") for name in ("thread", "step", "number", "share", "shares")
    )
    claim = function.gep("i64", "%args", share * _LINE + _LAST_CLAIMS)
    # A plain load comes first, as the atomic write would take the cache line from its owner.
    for look in (
        f"load atomic i64, ptr {claim} monotonic, align 8",
        f"atomicrmw max ptr {claim}, i64 {number + 1} monotonic",
    ):
        with function.if_then(Integer(function, function.value(look)) > number):
            function.do("ret void")

    code, count = _field(function, step, 0), _field(function, step, 1) - _ARGUMENTS
    table, bases = function.argument(_TABLE), function.argument(_BASES)
    words = function.value(f"alloca i64, i64 {count + 1}")
    workspaces = _workspace_base(table, bases, _WORKSPACES, otherwise=0)
    workspace = workspaces + thread * _field(function, table, _WORKSPACE_BYTES)
    function.do(f"store i64 {workspace}, ptr {words}")
    arguments, items = function.gep("i64", words, 1), _pair(step, bases, _ITEMS)
    with function.loop(0, count) as loop:
        value = _pair(step, bases, loop.index + _ARGUMENTS)
        function.do(f"store i64 {value}, ptr {function.gep('i64', arguments, loop.index)}")
    with function.if_then(code > 0), _in_callers_float_mode(function):
        bounds = [("i64", items * end // shares) for end in (share, share + 1)]
        function.call_address(code, *bounds, ("ptr", arguments))
    with function.if_then(code <= 0):
        flag = function.value(f"load i8, ptr {function.word('ptr', arguments, 0)}")
        with function.if_then(function.value(f"icmp ne i8 {flag}, 0")):
            failed = function.gep("i64", "%args", _FAILED)
            function.do(f"store atomic i64 {number + 1}, ptr {failed} release, align 8")
    function.value(f"atomicrmw add ptr {function.gep('i64', '%args', _SHARES_DONE)}, i64 1 release")
