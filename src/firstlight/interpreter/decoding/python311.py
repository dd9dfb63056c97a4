"""The opcodes of Python 3.11."""

from __future__ import annotations

from firstlight.interpreter import instructions as do
from firstlight.interpreter.decoding import common
from firstlight.interpreter.decoding.common import CONDITIONS, backward, fixed, forward, named
from firstlight.interpreter.protocols import operators

TABLE: dict[str, common.Translation] = {
    **common.TABLE,
    **{f"POP_JUMP_FORWARD_IF_{name}": forward(jump) for name, jump in CONDITIONS.items()},
    **{f"POP_JUMP_BACKWARD_IF_{name}": backward(jump) for name, jump in CONDITIONS.items()},
    "JUMP_IF_TRUE_OR_POP": forward(do.jump_if_true_or_pop),
    "JUMP_IF_FALSE_OR_POP": forward(do.jump_if_false_or_pop),
    "FOR_ITER": forward(do.for_iter),
    "PRECALL": fixed(),
    "LOAD_ATTR": named(do.load_attr),
    "LOAD_METHOD": named(do.load_method),
    "LIST_TO_TUPLE": fixed((do.list_to_tuple, 0)),
    "UNARY_POSITIVE": fixed((do.unary, operators.POSITIVE)),
    "COMPARE_OP": lambda arg, source: [common.comparison(arg)],
}
