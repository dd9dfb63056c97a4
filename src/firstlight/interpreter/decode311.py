"""Decodes the bytecode of Python 3.11."""

from __future__ import annotations

import dis
import opcode
import types
from collections.abc import Callable, Iterator
from typing import Any

from firstlight.interpreter import instructions as do
from firstlight.interpreter import operators
from firstlight.interpreter.frame import Code, Handler, Instruction

# Instructions whose argument, if any, is passed on as it is.
_PLAIN: dict[str, Callable[..., Any]] = {
    "POP_TOP": do.pop,
    "COPY": do.copy,
    "SWAP": do.swap,
    "LOAD_FAST": do.load_local,
    "LOAD_CLOSURE": do.load_local,
    "STORE_FAST": do.store_local,
    "DELETE_FAST": do.delete_local,
    "MAKE_CELL": do.make_cell,
    "LOAD_DEREF": do.load_cell,
    "STORE_DEREF": do.store_cell,
    "DELETE_DEREF": do.delete_cell,
    "BINARY_SUBSCR": do.load_item,
    "STORE_SUBSCR": do.store_item,
    "DELETE_SUBSCR": do.delete_item,
    "UNARY_NOT": do.negate_truth,
    "IS_OP": do.test_identity,
    "CONTAINS_OP": do.test_membership,
    "BUILD_TUPLE": do.build_tuple,
    "BUILD_LIST": do.build_list,
    "BUILD_SET": do.build_set,
    "BUILD_MAP": do.build_dict,
    "BUILD_CONST_KEY_MAP": do.build_dict_from_keys,
    "BUILD_SLICE": do.build_slice,
    "BUILD_STRING": do.build_string,
    "FORMAT_VALUE": do.format_value,
    "LIST_APPEND": do.append_to_list,
    "LIST_EXTEND": do.extend_list,
    "LIST_TO_TUPLE": do.list_to_tuple,
    "SET_ADD": do.add_to_set,
    "SET_UPDATE": do.update_set,
    "MAP_ADD": do.add_to_dict,
    "DICT_UPDATE": do.update_dict,
    "DICT_MERGE": do.merge_keywords,
    "GET_ITER": do.get_iterator,
    "CALL": do.call,
    "CALL_FUNCTION_EX": do.call_unpacked,
    "MAKE_FUNCTION": do.make_function,
    "RETURN_VALUE": do.return_value,
    "YIELD_VALUE": do.yield_value,
    "RAISE_VARARGS": do.raise_exception,
    "RERAISE": do.reraise,
    "PUSH_EXC_INFO": do.enter_handler,
    "POP_EXCEPT": do.leave_handler,
    "CHECK_EXC_MATCH": do.match_exception,
    "BEFORE_WITH": do.enter_context,
    "WITH_EXCEPT_START": do.exit_context_with_error,
    "LOAD_BUILD_CLASS": do.load_class_builder,
    "GET_LEN": do.match_length,
    "MATCH_MAPPING": do.match_mapping,
    "MATCH_SEQUENCE": do.match_sequence,
    "MATCH_KEYS": do.match_keys,
    "MATCH_CLASS": do.match_class,
}
_NAMED: dict[str, Callable[..., Any]] = {
    "STORE_GLOBAL": do.store_global,
    "DELETE_GLOBAL": do.delete_global,
    "LOAD_ATTR": do.load_attribute,
    "LOAD_METHOD": do.load_method,
    "STORE_ATTR": do.store_attribute,
    "DELETE_ATTR": do.delete_attribute,
    "IMPORT_NAME": do.import_module,
    "IMPORT_FROM": do.import_name,
}
_FIXED: dict[str, Instruction] = {
    "PUSH_NULL": (do.push, do.NULL),
    "LOAD_ASSERTION_ERROR": (do.push, AssertionError),
    "RETURN_GENERATOR": (do.push, None),  # stands for the first value sent
    "UNARY_POSITIVE": (do.unary, operators.POSITIVE),
    "UNARY_NEGATIVE": (do.unary, operators.NEGATIVE),
    "UNARY_INVERT": (do.unary, operators.INVERT),
}
_JUMPS: dict[str, Callable[..., Any]] = {
    "JUMP_FORWARD": do.jump,
    "JUMP_BACKWARD": do.jump,
    "JUMP_BACKWARD_NO_INTERRUPT": do.jump,
    "JUMP_IF_TRUE_OR_POP": do.jump_if_true_or_pop,
    "JUMP_IF_FALSE_OR_POP": do.jump_if_false_or_pop,
    "FOR_ITER": do.next_or_jump,
    "SEND": do.yield_from,  # runs the whole loop that starts here, and goes on at its exit
}
for _direction in ("FORWARD", "BACKWARD"):
    _JUMPS[f"POP_JUMP_{_direction}_IF_TRUE"] = do.jump_if_true
    _JUMPS[f"POP_JUMP_{_direction}_IF_FALSE"] = do.jump_if_false
    _JUMPS[f"POP_JUMP_{_direction}_IF_NONE"] = do.jump_if_none
    _JUMPS[f"POP_JUMP_{_direction}_IF_NOT_NONE"] = do.jump_if_not_none
# Binding the arguments has copied the free variables already.
_IGNORED = {"CACHE", "NOP", "RESUME", "PRECALL", "COPY_FREE_VARS", "GET_YIELD_FROM_ITER"}
_BINARY_SYMBOLS = ("+", "&", "//", "<<", "@", "*", "%", "|", "**", ">>", "-", "/", "^")


def decode(source: types.CodeType) -> Code | str:
    """The decoded code, or the name of an opcode that has no instruction."""
    instructions: list[Instruction] = []
    offsets: list[int] = []
    jumps: list[int] = []
    index_at: list[int] = []  # for each code unit, the first instruction at or after it
    bytecode, constants, names = source.co_code, source.co_consts, source.co_names
    extension = 0
    for unit, (number, low) in enumerate(zip(bytecode[::2], bytecode[1::2], strict=True)):
        index_at.append(len(instructions))
        name = opcode.opname[number]
        arg, extension = extension | low, 0
        instruction: Instruction | None
        if name in _IGNORED:
            continue
        if name in _PLAIN:
            instruction = _PLAIN[name], arg
        elif name in _NAMED:
            instruction = _NAMED[name], names[arg]
        elif name == "LOAD_CONST":
            instruction = do.push, constants[arg]
        elif name in _JUMPS:
            jumps.append(len(instructions))
            instruction = _JUMPS[name], unit + 1 + (-arg if "BACKWARD" in name else arg)
        elif name == "EXTENDED_ARG":
            extension = arg << 8
            continue
        elif (instruction := _FIXED.get(name) or _with_packed_argument(name, arg, source)) is None:
            return name
        instructions.append(instruction)
        offsets.append(2 * unit)
    index_at.append(len(instructions))

    for index in jumps:
        jump, unit = instructions[index]
        instructions[index] = jump, index_at[unit]
    handlers = {}
    for start, length, target, packed in _exception_table(source.co_exceptiontable):
        handler = Handler(index_at[target], packed >> 1, bool(packed & 1))
        handlers.update(dict.fromkeys(range(index_at[start], index_at[start + length]), handler))
    cells = [name for name in source.co_cellvars if name not in source.co_varnames]
    variables = (*source.co_varnames, *cells, *source.co_freevars)
    return Code(source, instructions, offsets, handlers, variables)


def _with_packed_argument(name: str, arg: int, source: types.CodeType) -> Instruction | None:
    if name == "LOAD_GLOBAL":
        return do.load_global, (source.co_names[arg >> 1], bool(arg & 1))
    if name == "KW_NAMES":
        return do.name_keywords, source.co_consts[arg]
    if name == "COMPARE_OP":
        return do.compare, operators.COMPARISONS[dis.cmp_op[arg]]
    if name == "BINARY_OP":
        is_in_place, index = divmod(arg, len(_BINARY_SYMBOLS))
        return do.binary, operators.BINARY[_BINARY_SYMBOLS[index] + "=" * is_in_place]
    if name == "UNPACK_SEQUENCE":
        return do.unpack, (arg, None)
    if name == "UNPACK_EX":
        return do.unpack, (arg & 0xFF, arg >> 8)
    return None


def _exception_table(table: bytes) -> Iterator[tuple[int, ...]]:
    """Entries of four numbers, each written six bits to a byte with bit 6 for "more follows"."""
    numbers, value = [], 0
    for byte in table:
        value = value << 6 | byte & 0x3F
        if not byte & 0x40:
            numbers.append(value)
            value = 0
    return zip(*[iter(numbers)] * 4, strict=True)
