"""The opcodes of Python 3.12."""

from __future__ import annotations

from firstlight.interpreter import instructions as do
from firstlight.interpreter.decoding import common
from firstlight.interpreter.decoding.common import CONDITIONS, fixed, forward, plain
from firstlight.interpreter.frame import Instruction
from firstlight.interpreter.protocols import operators

_INTRINSICS: dict[int, list[Instruction]] = {
    3: [(do.left_to_generator, 0)],  # It turns StopIteration into RuntimeError.
    5: [(do.unary, operators.POSITIVE)],
    6: [(do.list_to_tuple, 0)],
}
_LOADERS = (do.load_attr, do.load_method)

TABLE: dict[str, common.Translation] = {
    **common.TABLE,
    **{f"POP_JUMP_IF_{name}": forward(jump) for name, jump in CONDITIONS.items()},
    "FOR_ITER": forward(do.for_iter),
    "END_FOR": fixed(),  # `for_iter` and `yield_from` pop their own iterators.
    "END_SEND": fixed(),
    "CLEANUP_THROW": fixed((do.left_to_generator, 0)),
    "LOAD_FAST_CHECK": plain(do.load_fast),
    "LOAD_FAST_AND_CLEAR": plain(do.load_fast_and_clear),
    "BINARY_SLICE": fixed((do.build_slice, 2), (do.binary_subscr, 0)),
    "STORE_SLICE": fixed((do.build_slice, 2), (do.store_subscr, 0)),
    "CALL_INTRINSIC_1": lambda arg, source: _INTRINSICS.get(arg),
    "COMPARE_OP": lambda arg, source: [common.comparison(arg >> 4)],
    "RETURN_CONST": lambda arg, source: [(do.push, source.co_consts[arg]), (do.return_value, 0)],
    "LOAD_ATTR": lambda arg, source: [(_LOADERS[arg & 1], source.co_names[arg >> 1])],
    "LOAD_SUPER_ATTR": lambda arg, source: (
        (do.call_super, arg & 2),
        (_LOADERS[arg & 1], source.co_names[arg >> 2]),
    ),
}
