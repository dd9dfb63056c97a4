"""The instruction set. An instruction that does the work of one opcode has that opcode's name.

Each returns None to go on, an index to jump to, a Frame to call, or a Pause.
"""

from __future__ import annotations

import builtins
import operator
import sys
import types
from typing import Any

from firstlight.interpreter.frame import Frame, Pause
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.protocols import (
    attributes,
    exceptions,
    imports,
    iteration,
    operators,
    patterns,
)
from firstlight.interpreter.state import strings
from firstlight.interpreter.state.escapes import guard_contents
from firstlight.interpreter.state.ledger import Unread
from firstlight.interpreter.state.values import MISSING

NULL = MISSING  # It takes the place of `self` beside a callable that is not a method.
_CELL_CONTENTS = vars(types.CellType)["cell_contents"]


class Keywords(tuple[str, ...]):
    """The names of a call's keyword arguments, which lie on top of the stack."""


# The stack


def push(vm: Machine, frame: Frame, value: Any) -> None:
    frame.stack.append(value)


def pop_top(vm: Machine, frame: Frame, _: int) -> None:
    frame.stack.pop()


def copy(vm: Machine, frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


def swap(vm: Machine, frame: Frame, depth: int) -> None:
    stack = frame.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


# Variables


def load_fast(vm: Machine, frame: Frame, index: int) -> None:
    value = frame.locals[index]
    if type(value) is Unread:
        value = frame.load(index)
    if value is MISSING:
        raise exceptions.unbound(frame.code, index)
    frame.stack.append(value)


def load_fast_and_clear(vm: Machine, frame: Frame, index: int) -> None:
    frame.stack.append(frame.load(index))
    frame.locals[index] = MISSING


def store_fast(vm: Machine, frame: Frame, index: int) -> None:
    frame.locals[index] = frame.stack.pop()


def delete_fast(vm: Machine, frame: Frame, index: int) -> None:
    if frame.load(index) is MISSING:
        raise exceptions.unbound(frame.code, index)
    frame.locals[index] = MISSING


def make_cell(vm: Machine, frame: Frame, index: int) -> None:
    value = frame.load(index)
    frame.locals[index] = types.CellType() if value is MISSING else types.CellType(value)


def load_deref(vm: Machine, frame: Frame, index: int) -> None:
    value = attributes.read_cell(vm, frame.locals[index])
    if value is MISSING:
        raise exceptions.unbound(frame.code, index)
    frame.stack.append(value)


def store_deref(vm: Machine, frame: Frame, index: int) -> None:
    _note_stored_result(vm, frame, frame.stack[-1])
    attributes.write_field(vm, _CELL_CONTENTS, frame.locals[index], frame.stack.pop())


def delete_deref(vm: Machine, frame: Frame, index: int) -> None:
    if attributes.read_cell(vm, frame.locals[index]) is MISSING:
        raise exceptions.unbound(frame.code, index)
    attributes.write_field(vm, _CELL_CONTENTS, frame.locals[index], MISSING)


def load_global(vm: Machine, frame: Frame, arg: tuple[str, int]) -> None:
    name, is_called = arg
    value = vm.ledger.item(frame.globals, name)
    if value is MISSING:
        value = vm.ledger.item(frame.builtins, name)
        if value is MISSING:
            raise exceptions.undefined(name)
    frame.stack += (NULL, value) if is_called else (value,)


def store_global(vm: Machine, frame: Frame, name: str) -> None:
    _note_stored_result(vm, frame, frame.stack[-1])
    vm.ledger.store(frame.globals, name, dict.__setitem__, frame.globals, name, frame.stack.pop())


def delete_global(vm: Machine, frame: Frame, name: str) -> None:
    if vm.ledger.item(frame.globals, name) is MISSING:
        raise exceptions.undefined(name)
    vm.ledger.remove(frame.globals, name, dict.__delitem__, frame.globals, name)


# Attributes and items


def load_attr(vm: Machine, frame: Frame, name: str) -> None:
    frame.stack.append(attributes.get(vm, frame.stack.pop(), name))


def load_method(vm: Machine, frame: Frame, name: str) -> None:
    frame.stack += (NULL, attributes.get(vm, frame.stack.pop(), name, for_call=True))


def store_attr(vm: Machine, frame: Frame, name: str) -> None:
    value, owner = frame.pop_many(2)
    _note_stored_result(vm, frame, value)
    attributes.assign(vm, owner, name, value)


def delete_attr(vm: Machine, frame: Frame, name: str) -> None:
    attributes.assign(vm, frame.stack.pop(), name, MISSING)


def binary_subscr(vm: Machine, frame: Frame, _: int) -> None:
    frame.stack.append(operators.get_item(vm, *frame.pop_many(2)))


def store_subscr(vm: Machine, frame: Frame, _: int) -> None:
    value, owner, key = frame.pop_many(3)
    _note_stored_result(vm, frame, value)
    operators.set_item(vm, owner, key, value)


def delete_subscr(vm: Machine, frame: Frame, _: int) -> None:
    operators.delete_item(vm, *frame.pop_many(2))


def _note_stored_result(vm: Machine, frame: Frame, value: Any) -> None:
    """Note whether an operator just computed the stored number, so that ``n += 1`` is atomic."""
    if type(value) not in (int, float) or not vm.is_recording:
        return
    is_augmented = True
    for at in reversed(range(frame.at)):
        action, arg = frame.code.instructions[at]
        if action is binary:
            vm.numbers.arithmetic.stored_result = value
            vm.numbers.arithmetic.is_augmented = is_augmented and arg.in_place is not None
        if action not in _TARGET_LOADS:
            return
        is_augmented &= action is swap


_TARGET_LOADS = {swap, push, load_fast, load_deref, load_global, load_attr, binary_subscr}

# Operators


def unary(vm: Machine, frame: Frame, operator: operators.Unary) -> None:
    frame.stack.append(operators.unary(vm, operator, frame.stack.pop()))


def binary(vm: Machine, frame: Frame, operator: operators.Binary) -> None:
    frame.stack.append(operators.binary(vm, operator, *frame.pop_many(2)))


def compare(vm: Machine, frame: Frame, operator: operators.Binary) -> None:
    frame.stack.append(operators.compare(vm, operator, *frame.pop_many(2)))


def to_bool(vm: Machine, frame: Frame, _: int) -> None:
    frame.stack.append(operators.truth(vm, frame.stack.pop()))


def unary_not(vm: Machine, frame: Frame, _: int) -> None:
    frame.stack.append(not operators.truth(vm, frame.stack.pop()))


def is_op(vm: Machine, frame: Frame, is_inverted: int) -> None:
    frame.stack.append(operators.is_same_object(vm, *frame.pop_many(2)) != is_inverted)


def contains_op(vm: Machine, frame: Frame, is_inverted: int) -> None:
    value, container = frame.pop_many(2)
    frame.stack.append(iteration.contains(vm, container, value) != is_inverted)


# Displays and comprehensions


def build_tuple(vm: Machine, frame: Frame, count: int) -> None:
    frame.stack.append(tuple(frame.pop_many(count)))


def build_list(vm: Machine, frame: Frame, count: int) -> None:
    frame.stack.append(frame.pop_many(count))


def build_set(vm: Machine, frame: Frame, count: int) -> None:
    frame.stack.append(vm.call(set, frame.pop_many(count)))


def build_map(vm: Machine, frame: Frame, count: int) -> None:
    flat = frame.pop_many(2 * count)
    mapping: dict[Any, Any] = {}
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        operators.set_item(vm, mapping, key, value)
    frame.stack.append(mapping)


def build_const_key_map(vm: Machine, frame: Frame, count: int) -> None:
    keys = frame.stack.pop()
    frame.stack.append(dict(zip(keys, frame.pop_many(count), strict=True)))


def build_slice(vm: Machine, frame: Frame, count: int) -> None:
    frame.stack.append(slice(*frame.pop_many(count)))


def build_string(vm: Machine, frame: Frame, count: int) -> None:
    frame.stack.append(strings.compose(vm, strings.joined, "", *frame.pop_many(count)))


def convert_value(vm: Machine, frame: Frame, conversion: Any) -> None:
    frame.stack.append(vm.call(conversion, frame.stack.pop()))


def format_value(vm: Machine, frame: Frame, _: int) -> None:
    frame.stack.append(vm.call(format, *frame.pop_many(2)))


def list_append(vm: Machine, frame: Frame, depth: int) -> None:
    value = frame.stack.pop()
    _change(vm, list.append, frame.stack[-depth], value)


def _change(vm: Machine, method: Any, unfinished: Any, *args: Any) -> None:
    """Add to a literal under construction. It is an old object if an earlier region began it."""
    (vm.call if vm.ledger.is_old(unfinished) else operator.call)(method, unfinished, *args)


def list_extend(vm: Machine, frame: Frame, depth: int) -> None:
    values = iteration.starred(vm, frame.stack.pop())
    _change(vm, list.extend, frame.stack[-depth], values)


def list_to_tuple(vm: Machine, frame: Frame, _: int) -> None:
    frame.stack.append(tuple(guard_contents(vm, frame.stack.pop())))


def set_add(vm: Machine, frame: Frame, depth: int) -> None:
    value = frame.stack.pop()
    vm.call(set.add, frame.stack[-depth], value)


def set_update(vm: Machine, frame: Frame, depth: int) -> None:
    values = frame.stack.pop()
    vm.call(set.update, frame.stack[-depth], values)


def map_add(vm: Machine, frame: Frame, depth: int) -> None:
    key, value = frame.pop_many(2)
    operators.set_item(vm, frame.stack[-depth], key, value)


def dict_update(vm: Machine, frame: Frame, depth: int) -> None:
    mapping = frame.stack.pop()
    pairs = iteration.mapping_items(vm, mapping)
    if pairs is None:
        raise TypeError(f"'{type(mapping).__name__}' object is not a mapping")
    for key, value in pairs:
        operators.set_item(vm, frame.stack[-depth], key, value)


def dict_merge(vm: Machine, frame: Frame, depth: int) -> None:
    mapping = frame.stack.pop()
    keywords, callee = frame.stack[-depth], _callee(*frame.stack[-depth - 3 : -depth - 1])
    guard_contents(vm, keywords)
    pairs = iteration.mapping_items(vm, mapping)
    if pairs is None:
        complaint = f"argument after ** must be a mapping, not {type(mapping).__name__}"
        raise exceptions.bad_call(callee, complaint)
    for key, value in pairs:
        if iteration.contains(vm, keywords, key):
            raise exceptions.bad_call(callee, f"got multiple values for keyword argument '{key}'")
        _change(vm, dict.__setitem__, keywords, key, value)


def unpack(vm: Machine, frame: Frame, counts: tuple[int, int | None]) -> None:
    frame.stack += reversed(iteration.unpack(vm, frame.stack.pop(), *counts))


# Jumps and loops


def jump(vm: Machine, frame: Frame, target: int) -> int:
    vm.count_step()
    return target


def jump_if_true(vm: Machine, frame: Frame, target: int) -> int | None:
    return jump(vm, frame, target) if operators.truth(vm, frame.stack.pop()) else None


def jump_if_false(vm: Machine, frame: Frame, target: int) -> int | None:
    return None if operators.truth(vm, frame.stack.pop()) else jump(vm, frame, target)


def jump_if_none(vm: Machine, frame: Frame, target: int) -> int | None:
    return jump(vm, frame, target) if frame.stack.pop() is None else None


def jump_if_not_none(vm: Machine, frame: Frame, target: int) -> int | None:
    return None if frame.stack.pop() is None else jump(vm, frame, target)


def jump_if_true_or_pop(vm: Machine, frame: Frame, target: int) -> int | None:
    if operators.truth(vm, frame.stack[-1]):
        return target
    frame.stack.pop()
    return None


def jump_if_false_or_pop(vm: Machine, frame: Frame, target: int) -> int | None:
    if not operators.truth(vm, frame.stack[-1]):
        return target
    frame.stack.pop()
    return None


def get_iter(vm: Machine, frame: Frame, _: int) -> None:
    iterable = frame.stack.pop()
    frame.stack.append(iterator := iteration.iterator(vm, iterable))
    if vm.is_recording and vm.breaker is not None and iterator is not iterable:
        vm.breaker.note_creation(iterator)


def for_iter(vm: Machine, frame: Frame, target: int) -> int | None:
    value = iteration.advance(vm, frame.stack[-1])
    if value is MISSING:
        frame.stack.pop()
        return target
    frame.stack.append(value)
    return None


# Calls


def name_keywords(vm: Machine, frame: Frame, _: int) -> None:
    frame.stack.append(Keywords(frame.stack.pop()))


def call(vm: Machine, frame: Frame, count: int) -> Frame | None:
    kwargs = {}
    if type(frame.stack[-1]) is Keywords:
        names = frame.stack.pop()
        kwargs = dict(zip(names, frame.pop_many(len(names)), strict=True))
    args = frame.pop_many(count - len(kwargs) + 2)
    if args[0] is NULL:
        del args[0]
    elif args[1] is NULL:
        del args[1]
    return _deliver(vm, frame, vm.dispatch(args[0], tuple(args[1:]), kwargs))


def call_function_ex(vm: Machine, frame: Frame, has_keywords: int) -> Frame | None:
    kwargs = guard_contents(vm, frame.stack.pop()) if has_keywords else {}
    args, callee = frame.stack.pop(), _callee(*frame.pop_many(2))
    args = iteration.starred(vm, args, callee)
    if not all(issubclass(type(name), str) for name in kwargs):
        raise TypeError("keywords must be strings")
    return _deliver(vm, frame, vm.dispatch(callee, args, kwargs))


def call_super(vm: Machine, frame: Frame, has_arguments: int) -> None:
    callee, *args = frame.pop_many(3)
    frame.stack.append(vm.call(callee, *args) if has_arguments else vm.call(callee))


def _callee(first: Any, second: Any) -> Any:
    """Python versions differ in which side of the callable NULL is on."""
    return second if first is NULL else first


def _deliver(vm: Machine, frame: Frame, outcome: Any) -> Frame | None:
    if type(outcome) is Frame:
        return outcome
    if vm.is_recording and vm.breaker is not None:
        outcome = vm.breaker.note_creation(outcome)
    frame.stack.append(outcome)
    return None


def make_function(vm: Machine, frame: Frame, _: int) -> None:
    code = frame.stack.pop()
    # A closure cannot be set later, so peek at it now. The next instruction pops it.
    closure = frame.stack[-1] if code.co_freevars else None
    frame.stack.append(types.FunctionType(code, frame.globals, None, None, closure))


def set_function_attribute(vm: Machine, frame: Frame, bit: int) -> None:
    value, function = frame.pop_many(2)
    if bit == 1:
        function.__defaults__ = value
    elif bit == 2:
        function.__kwdefaults__ = value
    elif bit == 4:
        function.__annotations__ = dict(zip(value[::2], value[1::2], strict=True))
    frame.stack.append(function)


def return_value(vm: Machine, frame: Frame, _: int) -> Pause:
    return Pause.RETURN


def yield_value(vm: Machine, frame: Frame, _: int) -> Pause:
    return Pause.YIELD


def yield_from(vm: Machine, frame: Frame, target: int) -> Pause:
    frame.stack.pop()  # This is the None that would start the delegate.
    frame.stack.append(iteration.delegate(vm, frame.stack.pop()))
    return Pause.YIELD_FROM


def left_to_generator(vm: Machine, frame: Frame, _: int) -> None:
    """Marks a handler whose work is done by the real generator around the frame."""
    raise AssertionError("the decoder drops such handlers")


def load_build_class(vm: Machine, frame: Frame, _: int) -> None:
    frame.stack.append(builtins.__build_class__)


def import_name(vm: Machine, frame: Frame, name: str) -> None:
    level, names = frame.pop_many(2)
    frame.stack.append(imports.load(vm, __import__, name, frame.globals, None, names, level))


def import_from(vm: Machine, frame: Frame, name: str) -> None:
    frame.stack.append(imports.member(vm, frame.stack[-1], name))


# Exceptions and context managers


def raise_varargs(vm: Machine, frame: Frame, count: int) -> Pause:
    if count:
        exceptions.raise_statement(vm, *frame.pop_many(count))
    frame.stack.append(exceptions.to_reraise(vm))
    return Pause.RERAISE


def reraise(vm: Machine, frame: Frame, _: int) -> Pause:
    return Pause.RERAISE


def push_exc_info(vm: Machine, frame: Frame, _: int) -> None:
    error = frame.stack.pop()
    frame.stack += (exceptions.swap_handled(error), error)


def pop_except(vm: Machine, frame: Frame, _: int) -> None:
    vm.raised_at.pop(id(sys.exception()), None)
    exceptions.swap_handled(frame.stack.pop())


def check_exc_match(vm: Machine, frame: Frame, _: int) -> None:
    kinds = frame.stack.pop()
    frame.stack.append(exceptions.matches(vm, frame.stack[-1], kinds))


def before_with(vm: Machine, frame: Frame, _: int) -> None:
    manager = frame.stack.pop()
    enter = attributes.special(vm, manager, "__enter__")
    leave = MISSING if enter is MISSING else attributes.special(vm, manager, "__exit__")
    if leave is MISSING:
        message = f"'{type(manager).__name__}' object does not support the context manager protocol"
        raise TypeError(message if enter is MISSING else f"{message} (missed __exit__ method)")
    frame.stack += (leave, vm.call(enter))


def with_except_start(vm: Machine, frame: Frame, _: int) -> None:
    error = frame.stack[-1]
    frame.stack.append(vm.call(frame.stack[-4], type(error), error, error.__traceback__))


# Pattern matching


def get_len(vm: Machine, frame: Frame, _: int) -> None:
    frame.stack.append(vm.call(len, frame.stack[-1]))


def match_type_flag(vm: Machine, frame: Frame, flag: int) -> None:
    frame.stack.append(bool(type(frame.stack[-1]).__flags__ & flag))


def match_keys(vm: Machine, frame: Frame, _: int) -> None:
    frame.stack.append(patterns.values_of_keys(vm, frame.stack[-2], frame.stack[-1]))


def match_class(vm: Machine, frame: Frame, count: int) -> None:
    subject, cls, names = frame.pop_many(3)
    frame.stack.append(patterns.attributes_of_instance(vm, subject, cls, count, names))
