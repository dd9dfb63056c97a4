"""The opcodes of Python 3.13, as changes to those of 3.12."""

from __future__ import annotations

from firstlight.interpreter import instructions as do
from firstlight.interpreter.decoding import common, python312
from firstlight.interpreter.decoding.common import fixed, forward, plain


def _pair(first: common.Action, second: common.Action) -> common.Translation:
    return lambda arg, source: ((first, arg >> 4), (second, arg & 15))


TABLE: dict[str, common.Translation] = {
    **python312.TABLE,
    "FOR_ITER": forward(do.for_iter, skip=2),  # It skips END_FOR and the iterator's POP_TOP.
    "TO_BOOL": fixed((do.to_bool, 0)),
    "LOAD_FAST_LOAD_FAST": _pair(do.load_fast, do.load_fast),
    "STORE_FAST_LOAD_FAST": _pair(do.store_fast, do.load_fast),
    "STORE_FAST_STORE_FAST": _pair(do.store_fast, do.store_fast),
    "MAKE_FUNCTION": plain(do.make_function),
    "SET_FUNCTION_ATTRIBUTE": plain(do.set_function_attribute),
    "FORMAT_SIMPLE": fixed((do.push, ""), (do.format_value, 0)),
    "FORMAT_WITH_SPEC": fixed((do.format_value, 0)),
    "CONVERT_VALUE": lambda arg, source: [common.conversion(arg)],
    "CALL_KW": lambda arg, source: [(do.name_keywords, 0), (do.call, arg)],
    "COMPARE_OP": lambda arg, source: [
        common.comparison(arg >> 5),
        *[(do.to_bool, 0)] * bool(arg & 16),
    ],
}
