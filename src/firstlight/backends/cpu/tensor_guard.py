"""Guards thousands of tensors in native code, by reading torch's C++ objects directly.

``i64 compare(ptr tuple, ptr table, i64 learn)`` compares each tensor's metadata with its row of the
table. With ``learn`` set, it fills the rows first.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from firstlight import _torch
from firstlight.backends.cpu import jit
from firstlight.backends.cpu.llvm.builder import Module
from firstlight.backends.cpu.target import torch_symbol
from firstlight.diagnostics import UnsupportedError
from firstlight.program.subclasses import PLAIN_TYPES
from firstlight.program.tensor_guards import TensorCheck

_REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"
_FLOAT32_ON_CPU = 6
INLINE_DIMS = 5  # TensorImpl keeps the sizes of higher ranks on the heap
_TAIL_WORDS = 4  # after the strides: storage offset, numel, dtype with device, and dispatch keys
_ROW_WORDS = 3 + 2 * INLINE_DIMS + _TAIL_WORDS  # the first is the data pointer
_SAME, _MOVED, _DIFFERENT = range(3)  # `compare` gives _MOVED if only data pointers differ


def native_guard(check: TensorCheck, examples: Sequence[Any]) -> Callable[[Any], bool] | None:
    """Passes the tensors that look like the last ones to pass, and asks ``check`` about others."""
    try:
        compare = _comparer()
    except UnsupportedError:  # LLVM cannot run now
        return None
    if compare is None or not all(
        type(x) in PLAIN_TYPES and x.dim() <= INLINE_DIMS and x.is_cpu for x in examples
    ):
        return None
    table = (ctypes.c_uint64 * (_ROW_WORDS * len(examples)))()
    compare(tuple(examples), table, 1)

    def passes(tensors: tuple[torch.Tensor, ...]) -> bool:
        verdict = compare(tensors, table, 0)
        if verdict == _SAME or (verdict == _MOVED and not check.watches_memory):
            return True
        if not (check.memory_fits(tensors) if verdict == _MOVED else check(tensors)):
            return False
        compare(tensors, table, 1)
        return True

    return passes


class _Offsets(NamedTuple):
    """The offsets of fields, in 64-bit words."""

    tensor: int  # of the TensorImpl pointer in a Python tensor
    rank: int  # in TensorImpl, where the sizes and the strides follow it
    storage: int  # of the StorageImpl pointer in TensorImpl
    data: int  # of the data pointer in StorageImpl


def find_offsets() -> _Offsets | None:
    """Search an example for values that we know. None means that torch has an unknown layout."""
    example = torch.empty(999, dtype=torch.float32, device="cpu").as_strided((3, 5), (41, 7), 13)
    storage, tensor = example.untyped_storage(), _torch.address_of(example)

    def words(address: int, count: int) -> list[int]:
        return list((ctypes.c_uint64 * count).from_address(address))

    try:
        inside = words(tensor, 22)
        rank = inside.index(3) - 1
        offsets = _Offsets(
            words(id(example), 4).index(tensor),
            rank,
            inside.index(_torch.address_of(storage)),
            words(_torch.address_of(storage), 6).index(storage.data_ptr()),
        )
        found = [inside[rank + i] for i in (0, 2, 6, 7, 11, 12, 14)]
        found.append(inside[rank + 13] & 0xFF_FFFF)
    except (ValueError, IndexError):
        return None
    expected = [2, 5, 41, 7, 13, 15, _torch.dispatch_keys_of(example), _FLOAT32_ON_CPU]
    return offsets if found == expected else None


def _write_compare(module: Module, offsets: _Offsets) -> None:
    function = module.define("compare", "ptr %tuple, ptr %table, i64 %learn", "i64")
    first_item = tuple.__basicsize__ // 8
    is_learning = function.integer("icmp ne", "%learn", 0)
    count = function.word("i64", "%tuple", first_item - 1)
    with function.loop(0, count, [("i64", "0"), ("i64", "0")]) as loop:
        item = function.word("ptr", "%tuple", loop.index + first_item)
        tensor = function.word("ptr", item, offsets.tensor)
        rank = function.word("i64", tensor, offsets.rank)
        storage = function.word("ptr", tensor, offsets.storage)
        has_storage = function.value(f"icmp ne ptr {storage}, null")
        storage = function.value(f"select i1 {has_storage}, ptr {storage}, ptr {tensor}")
        flag = function.call(_REQUIRES_GRAD, "i8", ("ptr", tensor))
        flag = function.value(f"zext i8 {flag} to i64")
        words = [
            function.word("i64", storage, offsets.data),
            rank,
            function.integer("and", flag, 1),
        ]
        for index in range(2 * INLINE_DIMS + _TAIL_WORDS):
            word = function.word("i64", tensor, offsets.rank + 1 + index)
            if index < 2 * INLINE_DIMS:  # sizes and strides beyond the rank are garbage
                is_used = function.integer("icmp sgt", rank, index % INLINE_DIMS)
                word = str(function.select(is_used, word, 0))
            elif index == 2 * INLINE_DIMS + 2:  # cached flags and padding follow dtype and device
                word = function.integer("and", word, 0xFFFF_FFFF)
            words.append(word)

        row = function.gep("i64", "%table", loop.index * _ROW_WORDS)
        with function.if_then(is_learning):
            for index, word in enumerate(words):
                function.do(f"store i64 {word}, ptr {function.gep('i64', row, index)}")
        for index, word in enumerate(words):
            difference = function.integer("xor", word, function.word("i64", row, index))
            loop.carried[index > 0] = function.integer("or", loop.carried[index > 0], difference)
    moved, differs = (function.integer("icmp ne", bits, 0) for bits in loop.carried)
    verdict = function.select(differs, _DIFFERENT, function.select(moved, _MOVED, _SAME))
    function.do(f"ret i64 {verdict}")


@functools.cache
def _comparer() -> Callable[[tuple[torch.Tensor, ...], Any, int], int] | None:
    offsets, requires_grad = find_offsets(), torch_symbol(_REQUIRES_GRAD)
    if offsets is None or requires_grad is None:
        return None
    module = Module(jit.host_target())
    module.imports[_REQUIRES_GRAD] = requires_grad
    _write_compare(module, offsets)
    # A call through PYFUNCTYPE keeps the GIL, so no other thread changes the table meanwhile.
    signature = (ctypes.c_int64, ctypes.py_object, ctypes.c_void_p, ctypes.c_int64)
    return jit.load_function(module, "compare", ctypes.PYFUNCTYPE(*signature))
