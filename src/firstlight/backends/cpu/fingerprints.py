"""Compares many tensors with what they were, by reading torch's C++ objects directly.

``i64 compare(ptr tuple, ptr table, i64 learn)`` gives a Verdict. With ``learn`` set, it first puts
the tensors' present words in the table. Where those words lie is found by looking at examples.
"""

from __future__ import annotations

import ctypes
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from firstlight import _torch
from firstlight.backends.cpu import jit
from firstlight.backends.cpu.llvm.builder import Module
from firstlight.backends.cpu.target import torch_symbol

_REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"
_FLOAT32_ON_CPU = 6
_INLINE_DIMS = 5  # torch keeps the sizes of larger ranks elsewhere
_DESCRIPTION = 4  # words from the storage offset on: it, the count, type and flags, dispatch keys
WORDS = 3 + 2 * _INLINE_DIMS + _DESCRIPTION  # for each tensor; its address comes first


class Verdict(enum.IntEnum):
    SAME = 0
    MOVED = 1  # only the addresses of their memory differ
    DIFFERENT = 2


class _Places(NamedTuple):
    """In words, each within the object that the one before points to, or within the tensor's."""

    tensor: int
    rank: int  # followed by the sizes, the strides and the description
    storage: int
    data: int


def find_places() -> _Places | None:
    example = torch.empty(999, dtype=torch.float32, device="cpu").as_strided((3, 5), (41, 7), 13)
    storage, tensor = example.untyped_storage(), _torch.address_of(example)

    def words(address: int, count: int) -> list[int]:
        return list((ctypes.c_uint64 * count).from_address(address))

    try:
        inside = words(tensor, 22)
        rank = inside.index(3) - 1
        places = _Places(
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
    return places if found == expected else None


def _write(module: Module, name: str, places: _Places) -> None:
    function = module.define(name, "ptr %tuple, ptr %table, i64 %learn", "i64")
    first_item = tuple.__basicsize__ // 8
    is_learning = function.integer("icmp ne", "%learn", 0)
    count = function.word("i64", "%tuple", first_item - 1)
    with function.loop(0, count, [("i64", "0"), ("i64", "0")]) as loop:
        item = function.word("ptr", "%tuple", loop.index + first_item)
        tensor = function.word("ptr", item, places.tensor)
        rank = function.word("i64", tensor, places.rank)
        storage = function.word("ptr", tensor, places.storage)
        has_storage = function.value(f"icmp ne ptr {storage}, null")
        storage = function.value(f"select i1 {has_storage}, ptr {storage}, ptr {tensor}")
        flag = function.call(_REQUIRES_GRAD, "i8", ("ptr", tensor))
        flag = function.value(f"zext i8 {flag} to i64")
        words = [function.word("i64", storage, places.data), rank, function.integer("and", flag, 1)]
        for index in range(2 * _INLINE_DIMS + _DESCRIPTION):
            word = function.word("i64", tensor, places.rank + 1 + index)
            if index < 2 * _INLINE_DIMS:  # the places of absent dimensions hold anything
                is_used = function.integer("icmp sgt", rank, index % _INLINE_DIMS)
                word = str(function.choose(is_used, word, 0))
            elif index == 2 * _INLINE_DIMS + 2:  # after dtype and device come caches and padding
                word = function.integer("and", word, 0xFFFF_FFFF)
            words.append(word)

        row = function.element("i64", "%table", loop.index * WORDS)
        with function.when(is_learning):
            for index, word in enumerate(words):
                function.do(f"store i64 {word}, ptr {function.element('i64', row, index)}")
        for index, word in enumerate(words):
            difference = function.integer("xor", word, function.word("i64", row, index))
            loop.carried[index > 0] = function.integer("or", loop.carried[index > 0], difference)
    moved, differs = (function.integer("icmp ne", bits, 0) for bits in loop.carried)
    verdict = function.choose(moved, int(Verdict.MOVED), int(Verdict.SAME))
    function.do(f"ret i64 {function.choose(differs, int(Verdict.DIFFERENT), verdict)}")


def can_compare(tensor: torch.Tensor) -> bool:
    return tensor.dim() <= _INLINE_DIMS and tensor.is_cpu


@functools.cache
def comparer() -> Callable[[tuple[torch.Tensor, ...], Any, int], int] | None:
    """The function, or None if this build of torch is laid out in a way that we do not know."""
    places, requires_grad = find_places(), torch_symbol(_REQUIRES_GRAD)
    if places is None or requires_grad is None:
        return None
    module = Module(jit.host_target())
    module.imports[_REQUIRES_GRAD] = requires_grad
    _write(module, "compare", places)
    (code,) = jit.load(module, ["compare"])
    # A call through PYFUNCTYPE keeps the GIL, so no other thread changes the table meanwhile.
    signature = (ctypes.c_int64, ctypes.py_object, ctypes.c_void_p, ctypes.c_int64)
    compare: Any = ctypes.PYFUNCTYPE(*signature)(code.address)
    compare.code = code
    return compare
