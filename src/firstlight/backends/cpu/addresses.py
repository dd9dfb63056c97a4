"""Gets the addresses of many tensors in one native call, at a tenth of Python's cost for each."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from firstlight.backends.cpu import jit
from firstlight.backends.cpu.llvm.builder import Module
from firstlight.backends.cpu.target import torch_symbol
from firstlight.backends.cpu.tensor_guard import find_offsets

# Like `data_ptr`, this function materializes a lazy clone. It returns 0 on success.
_DATA_POINTER = "aoti_torch_get_data_ptr"


def _write_addresses(module: Module, tensor_offset: int) -> None:
    function = module.define("addresses", "ptr %tuple, ptr %words, i64 %first", "i32")
    first_item = tuple.__basicsize__ // 8
    with function.loop(0, function.word("i64", "%tuple", first_item - 1), [("i32", "0")]) as loop:
        item = function.word("ptr", "%tuple", loop.index + first_item)
        handle = function.gep("i64", item, tensor_offset)
        word = function.gep("i64", "%words", function.integer("add", loop.index, "%first"))
        status = function.call(_DATA_POINTER, "i32", ("ptr", handle), ("ptr", word))
        loop.carried = [function.value(f"or i32 {loop.carried[0]}, {status}")]
    function.do(f"ret i32 {loop.carried[0]}")


@functools.cache
def address_appender() -> Callable[[bytes, tuple[torch.Tensor, ...]], Any] | None:
    """A function that appends tensors' addresses to packed words, if this torch allows one."""
    offsets, get_pointer = find_offsets(), torch_symbol(_DATA_POINTER)
    if offsets is None or get_pointer is None:
        return None
    module = Module(jit.host_target())
    module.imports[_DATA_POINTER] = get_pointer
    _write_addresses(module, offsets.tensor)
    signature = (ctypes.c_int32, ctypes.py_object, ctypes.c_char_p, ctypes.c_int64)
    fill = jit.load_function(module, "addresses", ctypes.PYFUNCTYPE(*signature))

    def append(words: bytes, tensors: tuple[torch.Tensor, ...]) -> Any:
        longer = ctypes.create_string_buffer(words, len(words) + 8 * len(tensors))
        if fill(tensors, longer, len(words) // 8):
            raise RuntimeError("a tensor has no memory that a kernel can reach")
        return longer

    return append
