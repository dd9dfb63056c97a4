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

Action = Callable[..., Any]


class Distance(int):
    """A jump's target, in code units from the opcode after the jump."""


def plain(action: Action) -> Translation:
    return lambda arg, source: ((action, arg),)


def named(action: Action) -> Translation:
    return lambda arg, source: ((action, source.co_names[arg]),)


def fixed(*instructions: Instruction) -> Translation:
    return lambda arg, source: instructions


def forward(action: Action, skip: int = 0) -> Translation:
    return lambda arg, source: ((action, Distance(arg + skip)),)


def backward(action: Action) -> Translation:
    return lambda arg, source: ((action, Distance(-arg)),)


def comparison(index: int) -> Instruction:
    return do.compare, operators.COMPARISONS[dis.cmp_op[index]]


def conversion(index: int) -> Instruction:
    return do.convert_value, (str, repr, ascii)[index - 1]


def format_value(arg: int, source: types.CodeType) -> list[Instruction]:
    swap: Instruction = (do.swap, 2)
    specification: list[Instruction] = [] if arg & 4 else [(do.push, "")]
    converting = [swap, conversion(arg & 3), swap] if arg & 3 else []
    return [*specification, *converting, (do.format_value, 0)]


def _binary(arg: int, source: types.CodeType) -> list[Instruction]:
    is_in_place, index = divmod(arg, len(_BINARY_SYMBOLS))
    return [(do.binary, operators.BINARY[_BINARY_SYMBOLS[index] + "=" * is_in_place])]


_BINARY_SYMBOLS = ("+", "&", "//", "<<", "@", "*", "%", "|", "**", ">>", "-", "/", "^")
CONDITIONS: dict[str, Action] = {
    "TRUE": do.jump_if_true,
    "FALSE": do.jump_if_false,
    "NONE": do.jump_if_none,
    "NOT_NONE": do.jump_if_not_none,
}
# Each of these opcodes is the instruction of the same name.
_PLAIN = """
    POP_TOP COPY SWAP LOAD_FAST STORE_FAST DELETE_FAST MAKE_CELL LOAD_DEREF STORE_DEREF DELETE_DEREF
    BINARY_SUBSCR STORE_SUBSCR DELETE_SUBSCR UNARY_NOT IS_OP CONTAINS_OP BUILD_TUPLE BUILD_LIST
    BUILD_SET BUILD_MAP BUILD_CONST_KEY_MAP BUILD_SLICE BUILD_STRING LIST_APPEND LIST_EXTEND SET_ADD
    SET_UPDATE MAP_ADD DICT_UPDATE DICT_MERGE GET_ITER CALL CALL_FUNCTION_EX RETURN_VALUE
    YIELD_VALUE RAISE_VARARGS RERAISE PUSH_EXC_INFO POP_EXCEPT CHECK_EXC_MATCH BEFORE_WITH
    WITH_EXCEPT_START LOAD_BUILD_CLASS GET_LEN MATCH_KEYS MATCH_CLASS
"""
_NAMED = "STORE_GLOBAL DELETE_GLOBAL STORE_ATTR DELETE_ATTR IMPORT_NAME IMPORT_FROM"

TABLE: dict[str, Translation] = {
    **{name: plain(getattr(do, name.lower())) for name in _PLAIN.split()},
    **{name: named(getattr(do, name.lower())) for name in _NAMED.split()},
    # Binding the arguments copies the free variables, and `yield_from` finds its own iterator.
    **dict.fromkeys(("NOP", "RESUME", "COPY_FREE_VARS", "GET_YIELD_FROM_ITER"), fixed()),
    "LOAD_CLOSURE": plain(do.load_fast),
    "PUSH_NULL": fixed((do.push, do.NULL)),
    "LOAD_ASSERTION_ERROR": fixed((do.push, AssertionError)),
    "RETURN_GENERATOR": fixed((do.push, None)),  # It stands for the first value sent.
    "UNARY_NEGATIVE": fixed((do.unary, operators.NEGATIVE)),
    "UNARY_INVERT": fixed((do.unary, operators.INVERT)),
    "MATCH_SEQUENCE": fixed((do.match_type_flag, 1 << 5)),  # Py_TPFLAGS_SEQUENCE
    "MATCH_MAPPING": fixed((do.match_type_flag, 1 << 6)),  # Py_TPFLAGS_MAPPING
    "JUMP_FORWARD": forward(do.jump),
    "JUMP_BACKWARD": backward(do.jump),
    "JUMP_BACKWARD_NO_INTERRUPT": backward(do.jump),
    "SEND": forward(do.yield_from),  # It runs the whole loop that starts here.
    "BINARY_OP": _binary,
    "LOAD_CONST": lambda arg, source: [(do.push, source.co_consts[arg])],
    "LOAD_GLOBAL": lambda arg, source: [(do.load_global, (source.co_names[arg >> 1], arg & 1))],
    "UNPACK_SEQUENCE": lambda arg, source: [(do.unpack, (arg, None))],
    "UNPACK_EX": lambda arg, source: [(do.unpack, (arg & 0xFF, arg >> 8))],
    # Python 3.13 drops the first two, and gives MAKE_FUNCTION no argument.
    "KW_NAMES": lambda arg, source: [(do.push, do.Keywords(source.co_consts[arg]))],
    "FORMAT_VALUE": format_value,
    "MAKE_FUNCTION": lambda arg, source: [
        (do.make_function, 0),
        *[(do.set_function_attribute, bit) for bit in (8, 4, 2, 1) if arg & bit],
    ],
}
