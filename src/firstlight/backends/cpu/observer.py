"""Logs the names and shapes of the ops that a thread runs eagerly, and changes nothing in them.

A dispatch or function mode would change the kernels that torch picks, and a thread can have only
one profiler. So we add a native callback to ``at::RecordFunction``, which takes any number of them.
It only reads, writes to a buffer of a fixed size, and runs no Python.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_int64, c_size_t, c_void_p
from typing import Any

import torch

from firstlight.backends import LoggedOp, OpLog
from firstlight.backends.cpu import jit
from firstlight.backends.cpu.llvm.builder import Function, Integer, Module
from firstlight.backends.cpu.target import torch_symbol
from firstlight.backends.cpu.tensor_guard import INLINE_DIMS, find_offsets
from firstlight.diagnostics import UnsupportedError, startup

_ADD = "_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE"
_REMOVE = "_ZN2at14removeCallbackEm"
_CONSTRUCT, _DESTROY = "_ZN2at14RecordFunctionC1ENS_11RecordScopeE", "_ZN2at14RecordFunctionD1Ev"
_NAME, _NUM_INPUTS = "_ZNK2at14RecordFunction4nameEv", "_ZNK2at14RecordFunction10num_inputsEv"
_TENSOR_TAG = 1  # An IValue is a word of payload, and then a tag.

# A log is a header, and a record for each op: its depth, its name, and for each of its first few
# tensors the rank, the sizes and the number of elements.
_IS_PAUSED, _DEPTH, _COUNT, _HEADER_WORDS = range(4)
_MAX_RECORDS, _NAME_WORDS, _MAX_TENSORS, _TENSOR_WORDS = 8192, 8, 4, INLINE_DIMS + 2
_RECORD = struct.Struct(f"q{8 * _NAME_WORDS}s{_MAX_TENSORS * _TENSOR_WORDS}q")


class _Callback(ctypes.Structure):
    """``at::RecordFunctionCallback``. The first scope is that of ops."""

    _fields_ = (
        *(("start", c_void_p), ("end", c_void_p), ("probability", ctypes.c_double)),
        *(("scopes", c_bool * 10), ("needs_inputs", c_bool), ("needs_more", c_bool * 2)),
    )


def _of_torch(name: str, *types: Any) -> Any:
    return ctypes.PYFUNCTYPE(*types)(torch_symbol(name) or 0)


def _of_python(name: str, *types: Any) -> Any:
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


_add, _remove = _of_torch(_ADD, c_int64, _Callback), _of_torch(_REMOVE, None, c_int64)
_allocate = _of_python("PyMem_RawMalloc", c_void_p, c_size_t)
_free = _of_python("PyMem_RawFree", None, c_void_p)
_point_to = _of_python("PyThread_tss_set", ctypes.c_int, c_void_p, c_void_p)


class _Thread(threading.local):
    handle = 0  # of its callback

    def __init__(self) -> None:
        self.logs: list[int] = []  # The last one is written to.


_thread = _Thread()


class _Log(OpLog):
    """Its memory is not Python's: if ``close`` is interrupted, it leaks rather than dangles."""

    def __init__(self, callback: _Callback, key: int) -> None:
        self._key, self._header = key, (c_int64 * _HEADER_WORDS)()
        self._address = _allocate(8 * _HEADER_WORDS + _MAX_RECORDS * _RECORD.size)
        if self._address:
            self._header = type(self._header).from_address(self._address)
            self._header[:] = [0] * _HEADER_WORDS
            _thread.logs.append(self._address)
            _point_to(key, self._address)
            _thread.handle = _thread.handle or _add(callback)

    def set_paused(self, is_paused: bool) -> bool:
        was_paused, self._header[_IS_PAUSED] = self._header[_IS_PAUSED], is_paused
        return bool(was_paused)

    def close(self) -> tuple[Iterator[LoggedOp], int]:
        address, count, logs = self._address, self._header[_COUNT], _thread.logs
        self._address, self._header = None, type(self._header)()
        if address not in logs:
            return iter(()), 0
        logs.remove(address)
        _point_to(self._key, logs[-1] if logs else None)
        if not logs:
            handle, _thread.handle = _thread.handle, 0
            _remove(handle)
        size = min(count, _MAX_RECORDS) * _RECORD.size
        records = ctypes.string_at(address + 8 * _HEADER_WORDS, size)
        _free(address)
        return _decode(records), count


def _decode(records: bytes) -> Iterator[LoggedOp]:
    for depth, name, *words in _RECORD.iter_unpack(records):
        shapes = []
        for first in range(0, len(words), _TENSOR_WORDS):
            rank, *sizes, elements = words[first : first + _TENSOR_WORDS]
            if rank > 0 and elements > 0:
                shapes.append(sizes[:rank] if rank <= INLINE_DIMS else [elements])
        yield LoggedOp(depth, name.rstrip(b"\0").decode("latin-1"), shapes)


def _find_inputs() -> int | None:
    """The offset in words of a RecordFunction's inputs. They follow a sequence number of -1."""
    function = (c_int64 * 512)()
    _of_torch(_CONSTRUCT, None, c_void_p, ctypes.c_uint8)(function, 0)
    offset = next((i + 1 for i in range(64) if function[i : i + 3] == [-1, 0, 0]), None)
    if offset is not None:
        function[offset + 1] = 77
        if _of_torch(_NUM_INPUTS, c_size_t, c_void_p)(function) != 77:
            function[offset + 1], offset = 0, None
    _of_torch(_DESTROY, None, c_void_p)(function)
    return offset


def _current_log(function: Function) -> str:
    """Return at once if this thread has no log, as when torch copies the callback to another."""
    log = function.call("PyThread_tss_get", "ptr", ("ptr", "@key"))
    with function.if_then(function.value(f"icmp eq ptr {log}, null")):
        function.do("ret void")
    with function.if_then(Integer(function, function.word("i64", log, _IS_PAUSED)) > 0):
        function.do("ret void")
    return log


def _increase(function: Function, log: str, index: int, step: int) -> Integer:
    old = Integer(function, function.word("i64", log, index))
    function.store("i64", old + step, function.gep("i64", log, index))
    return old


def _write_start(module: Module, inputs_offset: int, rank_offset: int) -> None:
    function = module.define("start", "ptr sret(ptr) %context, ptr %op")
    function.store("ptr", "null", "%context")
    log = _current_log(function)
    depth, count = _increase(function, log, _DEPTH, 1), _increase(function, log, _COUNT, 1)
    with function.if_then(count >= _MAX_RECORDS):
        function.do("ret void")
    record = function.gep("i64", log, count * (_RECORD.size // 8) + _HEADER_WORDS)
    function.call("memset", "ptr", ("ptr", record), ("i32", "0"), ("i64", str(_RECORD.size)))
    function.store("i64", depth, record)
    name, room = function.call(_NAME, "ptr", ("ptr", "%op")), function.gep("i64", record, 1)
    function.call("strncpy", "ptr", ("ptr", room), ("ptr", name), ("i64", str(8 * _NAME_WORDS)))

    # TorchScript passes its whole stack, which ends with the op's inputs.
    inputs = function.word("ptr", "%op", inputs_offset)
    end = Integer(function, function.word("i64", "%op", inputs_offset + 1))
    begin = (end - Integer(function, function.call(_NUM_INPUTS, "i64", ("ptr", "%op")))).at_least(0)
    with function.if_then(end > begin), function.loop(begin, end, [("i64", "0")]) as loop:
        value, found = function.gep("i64", inputs, loop.index * 2), loop.carried[0]
        tag = function.load("i32", function.gep("i64", value, 1))
        is_tensor = function.value(f"icmp eq i32 {tag}, {_TENSOR_TAG}")
        has_room = function.integer("icmp slt", found, _MAX_TENSORS)
        is_logged = function.value(f"and i1 {is_tensor}, {has_room}")
        with function.if_then_phi(is_logged, "i64", [found]) as loop.carried:
            tensor = function.load("ptr", value)
            first = Integer(function, found) * _TENSOR_WORDS + (1 + _NAME_WORDS)
            row = function.gep("i64", record, first)
            # The strides and the storage offset lie between the sizes and the number of elements.
            for index, field in enumerate((*range(1 + INLINE_DIMS), 2 + 2 * INLINE_DIMS)):
                word = function.word("i64", tensor, rank_offset + field)
                function.store("i64", word, function.gep("i64", row, index))
            loop.carried[0] = function.integer("add", found, 1)


def load() -> Callable[[], OpLog] | None:
    """Return a function that opens a log, if this torch and this machine allow one."""
    if not all(map(torch_symbol, (_ADD, _REMOVE, _CONSTRUCT, _DESTROY, _NAME, _NUM_INPUTS))):
        return None
    inputs_offset, offsets = _find_inputs(), find_offsets()
    key = _of_python("PyThread_tss_alloc", c_void_p)()
    if inputs_offset is None or offsets is None:
        return None
    if not key or _of_python("PyThread_tss_create", ctypes.c_int, c_void_p)(key):
        return None
    try:
        jit.start(startup)
        module = Module(jit.host_target())
        module.declarations["key"] = "@key = external global i8"
        module.imports = {name: torch_symbol(name) or 0 for name in (_NAME, _NUM_INPUTS)}
        get = ctypes.cast(_of_python("PyThread_tss_get", None), c_void_p).value
        module.imports |= {"key": key, "PyThread_tss_get": get or 0}
        _write_start(module, inputs_offset, offsets.rank)
        end = module.define("end", "ptr %op, ptr %context")
        _increase(end, _current_log(end), _DEPTH, -1)
        code = jit.load(module, ("start", "end"))
    except UnsupportedError:
        return None
    # Torch's threads and futures keep copies of the callback, so its code is never unloaded.
    _of_python("Py_IncRef", None, ctypes.py_object)(code)
    callback = _Callback(code[0].address, code[1].address, 1.0, (True,), True)
    open_log = functools.partial(_Log, callback, key)
    return open_log if _passes_self_test(open_log) else None


def _passes_self_test(open_log: Callable[[], OpLog]) -> bool:
    example, log = torch.empty(2, 3), open_log()
    try:
        example.t()
    finally:
        ops, _ = log.close()
    return next(ops, None) == (0, "aten::t", [[2, 3]])
