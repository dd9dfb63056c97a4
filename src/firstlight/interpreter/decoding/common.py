"""The opcodes that mean the same in every version, and ways to describe an opcode."""

from __future__ import annotations

import dis
import types
from collections.abc import Callable, Sequence
from typing import Any

from firstlight.interpreter import instructions as do
from firstlight.interpreter.frame import Instruction
from firstlight.interpreter.protocols import operators

Translation = Callable[[int, types.CodeType], Sequence[Instruction] | None]
"""The instructions for an opcode with this argument in this code, or None if there are none."""

_Action = Callable[..., Any]


class Distance(int):
    """Where a jump goes, in code units from the opcode that follows it."""


def plain(action: _Action) -> Translation:
    return lambda arg, source: ((action, arg),)


def named(action: _Action) -> Translation:
    return lambda arg, source: ((action, source.co_names[arg]),)


def fixed(*instructions: Instruction) -> Translation:
    return lambda arg, source: instructions


def forward(action: _Action, skip: int = 0) -> Translation:
    return lambda arg, source: ((action, Distance(arg + skip)),)


def backward(action: _Action) -> Translation:
    return lambda arg, source: ((action, Distance(-arg)),)


def comparison(index: int) -> Instruction:
    return do.compare, operators.COMPARISONS[dis.cmp_op[index]]


def conversion(index: int) -> Instruction:
    return do.convert, (str, repr, ascii)[index - 1]


def format_value(arg: int, source: types.CodeType) -> list[Instruction]:
    swap: Instruction = (do.swap, 2)
    specification: list[Instruction] = [] if arg & 4 else [(do.push, "")]
    converting = [swap, conversion(arg & 3), swap] if arg & 3 else []
    return [*specification, *converting, (do.format_value, 0)]


def _binary(arg: int, source: types.CodeType) -> list[Instruction]:
    is_in_place, index = divmod(arg, len(_BINARY_SYMBOLS))
    return [(do.binary, operators.BINARY[_BINARY_SYMBOLS[index] + "=" * is_in_place])]


_BINARY_SYMBOLS = ("+", "&", "//", "<<", "@", "*", "%", "|", "**", ">>", "-", "/", "^")
CONDITIONS: dict[str, _Action] = {
    "TRUE": do.jump_if_true,
    "FALSE": do.jump_if_false,
    "NONE": do.jump_if_none,
    "NOT_NONE": do.jump_if_not_none,
}
_PLAIN: dict[str, _Action] = {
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
    "LIST_APPEND": do.append_to_list,
    "LIST_EXTEND": do.extend_list,
    "SET_ADD": do.add_to_set,
    "SET_UPDATE": do.update_set,
    "MAP_ADD": do.add_to_dict,
    "DICT_UPDATE": do.update_dict,
    "DICT_MERGE": do.merge_keywords,
    "GET_ITER": do.get_iterator,
    "CALL": do.call,
    "CALL_FUNCTION_EX": do.call_unpacked,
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
_NAMED: dict[str, _Action] = {
    "STORE_GLOBAL": do.store_global,
    "DELETE_GLOBAL": do.delete_global,
    "STORE_ATTR": do.store_attribute,
    "DELETE_ATTR": do.delete_attribute,
    "IMPORT_NAME": do.import_module,
    "IMPORT_FROM": do.import_name,
}

TABLE: dict[str, Translation] = {
    **{name: plain(action) for name, action in _PLAIN.items()},
    **{name: named(action) for name, action in _NAMED.items()},
    # Binding the arguments copies the free variables, and `yield_from` finds its own iterator.
    **dict.fromkeys(("NOP", "RESUME", "COPY_FREE_VARS", "GET_YIELD_FROM_ITER"), fixed()),
    "PUSH_NULL": fixed((do.push, do.NULL)),
    "LOAD_ASSERTION_ERROR": fixed((do.push, AssertionError)),
    "RETURN_GENERATOR": fixed((do.push, None)),  # stands for the first value sent
    "UNARY_NEGATIVE": fixed((do.unary, operators.NEGATIVE)),
    "UNARY_INVERT": fixed((do.unary, operators.INVERT)),
    "JUMP_FORWARD": forward(do.jump),
    "JUMP_BACKWARD": backward(do.jump),
    "JUMP_BACKWARD_NO_INTERRUPT": backward(do.jump),
    "SEND": forward(do.yield_from),  # runs the whole loop that starts here
    "BINARY_OP": _binary,
    "LOAD_CONST": lambda arg, source: [(do.push, source.co_consts[arg])],
    "LOAD_GLOBAL": lambda arg, source: [(do.load_global, (source.co_names[arg >> 1], arg & 1))],
    "UNPACK_SEQUENCE": lambda arg, source: [(do.unpack, (arg, None))],
    "UNPACK_EX": lambda arg, source: [(do.unpack, (arg & 0xFF, arg >> 8))],
    # Until 3.12.
    "KW_NAMES": lambda arg, source: [(do.push, do.Keywords(source.co_consts[arg]))],
    "FORMAT_VALUE": format_value,
    "MAKE_FUNCTION": lambda arg, source: [
        (do.make_function, 0),
        *[(do.set_function_field, bit) for bit in (8, 4, 2, 1) if arg & bit],
    ],
}
