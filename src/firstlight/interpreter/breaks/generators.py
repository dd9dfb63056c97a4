"""Carries a generator that the call made across graph breaks.

Its state is an interpreted frame, so it is saved like the open frames. The effects put that state
into a new generator. A later region reads it through guards, and its effects store the next state.
"""

from __future__ import annotations

import contextlib
import gc
import types
from collections.abc import Iterable
from typing import Any

from firstlight.diagnostics import Reason
from firstlight.interpreter import execution
from firstlight.interpreter.breaks import frames
from firstlight.interpreter.breaks.frames import IteratorSaver, Suspension
from firstlight.interpreter.breaks.iterators import read_part
from firstlight.interpreter.calls import Interpreter
from firstlight.interpreter.execution import Body
from firstlight.interpreter.frame import Frame, Pause, place_of
from firstlight.interpreter.protocols.iteration import Followed, followed_source
from firstlight.interpreter.state.records import Write

_FINISHED = "finished"
MAY_HOLD_GENERATORS = {types.GeneratorType, enumerate, zip, map, filter}
_NOT_SEARCHED = (*MAY_HOLD_GENERATORS, type, types.ModuleType, types.FunctionType)
_SEARCH_DEPTH, _SEARCH_WIDTH = 3, 32


def body_of(generator: Any) -> Body | None:
    return next((x for x in gc.get_referents(generator) if type(x) is Body), None)


def _position(generator: Any) -> Any:
    """Where the generator waits, as a constant, or None if its state cannot be saved."""
    body = body_of(generator)
    if body is None:
        return _FINISHED if generator.gi_frame is None else None
    if generator.gi_running or body.is_handling:
        return None
    return place_of([body.frame]), body.pause and body.pause.name


def _values(generator: Any) -> list[Any]:
    body = body_of(generator)
    assert body is not None
    return list(map(followed_source, frames.suspend([body.frame], is_before_break=False).values))


def adopt(vm: Interpreter, generator: Any) -> bool:
    """Guard the state of a generator from an earlier region, so that its steps can be recorded."""
    ledger = vm.ledger
    position = _position(generator)
    if position is None or (position is not _FINISHED and not _can_carry(generator)):
        return False
    ledger.expect(position, _position, generator)
    if (body := body_of(generator)) is not None:
        ledger.note_identity(generator)
        found = ledger.read(_values, generator)
        values = [read_part(vm, found, i) for i in range(len(found))]
        body.vm, (body.frame,) = vm, frames.resume(position[0], values)
        ledger.sources.append(body.frame.code.source)
        if body.pause is Pause.YIELD_FROM:
            body.frame.stack.append(Followed(vm, body.frame.stack.pop(), is_carried=True))
    return True


def near(values: Iterable[Any]) -> list[Any]:
    """The generators that these values are or hold, at most a few references away."""
    found, level = list[Any](), list(values)
    for _ in range(_SEARCH_DEPTH):
        found += [generator for value in level for generator in _sources(value)]
        holders = {id(x): x for x in level if not issubclass(type(x), _NOT_SEARCHED)}
        parts = map(gc.get_referents, holders.values())
        level = [x for each in parts if len(each) <= _SEARCH_WIDTH for x in each]
    return found


def _sources(value: Any) -> list[Any]:
    """The generators that a value is, or that it draws on as a built-in iterator."""
    if type(value) not in MAY_HOLD_GENERATORS:
        return []
    if type(value) is types.GeneratorType:
        return [value]
    return [x for part in value.__reduce__()[1] for x in _sources(followed_source(part))]


def may_clean_up(value: Any) -> bool:
    """Whether freeing an iterator may run a generator's ``finally`` or leave its ``with``."""
    return any(map(_waits_in_block, _sources(value)))


def _waits_in_block(generator: Any) -> bool:
    if (body := body_of(generator)) is None:
        return generator.gi_suspended
    frame = body.frame
    return frame.at in frame.code.handlers or any(map(may_clean_up, _values(generator)))


def _can_carry(generator: Any) -> bool:
    """No region can end inside a generator, so it must not free one that cleans up."""
    values, body = _values(generator), body_of(generator)
    is_delegating = body is not None and body.pause is Pause.YIELD_FROM  # It closes its delegate.
    return not any(map(may_clean_up, values[:-1] if is_delegating else values))


def save(vm: Interpreter, open_values: tuple[Any, ...], adopted: list[Any]) -> None:
    """Tell the effects the state of each generator that the region has made or advanced."""
    if not vm.generators and not adopted:
        return
    outer = IteratorSaver(vm.ledger.is_old)
    list(map(outer.convert, open_values))
    iterators = set(outer.made)
    for generator in [*vm.generators, *adopted]:
        is_new, position = not vm.ledger.is_old(generator), _position(generator)
        names = generator.__name__, generator.__qualname__
        if position is _FINISHED:
            if is_new:
                vm.ledger.makers[id(generator)] = Write(_finished, names)
                vm.memo[_finished, id(generator)] = generator  # Its id must not be reused.
            else:
                vm.ledger.repeat(_finish, generator)
            continue
        saver = IteratorSaver(vm.ledger.is_old)
        values = tuple(map(saver.convert, _values(generator))) if position else ()
        own = {key for key, saved in saver.made.items() if saved.make != "view"}
        is_shared = not iterators.isdisjoint(own)  # Effects would recreate such a one twice.
        if position is None or is_shared or not _can_carry(generator):
            if not is_new:
                vm.refuse(Reason.ESCAPING_OBJECT, "a generator's state outlives the call")
            continue
        iterators.update(own)
        if is_new:
            vm.ledger.makers[id(generator)] = Write(_blank, names)
        vm.ledger.repeat(_fill, generator, position, values)
        if (body := body_of(generator)) is not None:
            vm.unfinished.discard(body.frame)


def _blank(name: str, qualified_name: str) -> Any:
    """Make a generator with no frame. It is filled once the values of its variables exist."""
    generator: Any = execution.generate(Interpreter(host=None), Frame.__new__(Frame))
    generator.__name__, generator.__qualname__ = name, qualified_name
    return generator


def _finished(*names: str) -> Any:
    generator = _blank(*names)
    with contextlib.suppress(GeneratorExit):  # From Python 3.12, `close` would keep its variables.
        generator.throw(GeneratorExit)
    return generator


def _fill(generator: Any, position: Any, values: Any) -> None:
    place, pause = position
    if (body := body_of(generator)) is None:
        return
    state = Suspension(place, values, is_before_break=False)
    frames.restore_iterators(state)
    (body.frame,), body.pause = frames.resume(place, state.values), pause and Pause[pause]
    if pause and not generator.gi_suspended:
        body.frame.stack.append(None)
        next(generator)  # This only yields the None.


def _finish(generator: Any) -> None:
    if (body := body_of(generator)) is not None:
        body.pause = Pause.RETURN
        body.frame.stack.append(None)
        next(generator, None)
