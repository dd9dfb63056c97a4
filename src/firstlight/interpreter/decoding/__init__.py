"""Translates the bytecode of each Python version into one instruction set."""

from __future__ import annotations

import functools
import importlib
import inspect
import opcode
import sys
import types
from collections.abc import Iterator

from firstlight.interpreter import instructions as do
from firstlight.interpreter import polyfills
from firstlight.interpreter.decoding.common import Distance, Translation
from firstlight.interpreter.frame import Code, Handler, Instruction
from firstlight.interpreter.native.faults import INTERPRETER_FILES

SUPPORTED_VERSIONS = {(3, 11), (3, 12), (3, 13)}

_FRAME_READERS = {"_getframe", "currentframe", "breakpoint", "set_trace"}
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE


def decode(source: types.CodeType) -> Code | str:
    """The decoded code, or the name of a feature in it that only CPython can run."""
    return _decode(id(source), source)  # Code objects from different files can be equal.


@functools.lru_cache(maxsize=4096)
def _decode(_: int, source: types.CodeType) -> Code | str:
    if (
        source.co_filename.startswith(INTERPRETER_FILES)
        and source.co_filename != polyfills.__file__
    ):
        return "firstlight's own interpreter"
    if source.co_flags & _ASYNC:
        return "async"
    if not _FRAME_READERS.isdisjoint(source.co_names):
        return "its own frame"
    instructions: list[Instruction] = []
    offsets: list[int] = []
    jumps: list[tuple[int, int]] = []
    index_at: dict[int, int] = {}  # Maps a code unit to the first instruction at or after it.
    table, bytecode, extension = _table(), source.co_code, 0
    units = [unit for unit, number in enumerate(bytecode[::2]) if number]  # Zeros are caches.
    for unit, following in zip(units, [*units[1:], len(bytecode) // 2], strict=True):
        index_at[unit] = len(instructions)
        number, arg, extension = bytecode[2 * unit], extension | bytecode[2 * unit + 1], 0
        if number == opcode.EXTENDED_ARG:
            extension = arg << 8
            continue
        translation = table[number](arg, source) if number in table else None
        if translation is None:
            return opcode.opname[number]
        for instruction in translation:
            if type(instruction[1]) is Distance:
                jumps.append((len(instructions), following + instruction[1]))
            instructions.append(instruction)
            offsets.append(2 * unit)
    index_at[len(bytecode) // 2] = len(instructions)

    for index, unit in jumps:
        instructions[index] = instructions[index][0], index_at[unit]
    handlers = {}
    for start, length, target, packed in _exception_table(source.co_exceptiontable):
        handler = Handler(index_at[target], packed >> 1, bool(packed & 1))
        if instructions[handler.target][0] is not do.left_to_generator:
            covered = range(index_at[start], index_at[start + length])
            handlers.update(dict.fromkeys(covered, handler))
    cells = [name for name in source.co_cellvars if name not in source.co_varnames]
    variables = (*source.co_varnames, *cells, *source.co_freevars)
    return Code(source, instructions, offsets, handlers, variables)


@functools.cache
def _table() -> dict[int, Translation]:
    by_name = importlib.import_module("{}.python{}{}".format(__name__, *sys.version_info)).TABLE
    return {number: by_name[name] for name, number in opcode.opmap.items() if name in by_name}


def _exception_table(table: bytes) -> Iterator[tuple[int, ...]]:
    """Decode entries of four varints. A byte has six bits, and bit 6 means that more follow."""
    numbers, value = [], 0
    for byte in table:
        value = value << 6 | byte & 0x3F
        if not byte & 0x40:
            numbers.append(value)
            value = 0
    return zip(*[iter(numbers)] * 4, strict=True)
