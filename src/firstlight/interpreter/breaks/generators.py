"""Carries a generator that the call made across a graph break.

The effects make a new generator around a copy of its frame. It is an old object to later regions,
so each of its steps runs natively.
"""

from __future__ import annotations

import functools
from typing import Any

from firstlight.interpreter import execution
from firstlight.interpreter.breaks import frames
from firstlight.interpreter.breaks.frames import IteratorSaver, Suspension
from firstlight.interpreter.calls import Interpreter
from firstlight.interpreter.frame import Frame, Pause
from firstlight.interpreter.state.records import Write


class _Placeholder:
    """Holds a saved frame, and forwards to the target of ``yield from`` once that exists."""

    __slots__ = ("delegate", "frame", "state")
    delegate: Any
    frame: Frame
    state: Suspension

    def __iter__(self) -> _Placeholder:
        return self

    def __next__(self) -> Any:
        return next(self.delegate) if hasattr(self, "delegate") else None

    def __getattr__(self, name: str) -> Any:
        if name not in ("send", "throw", "close"):
            raise AttributeError(name)
        return getattr(self.delegate, name)


def save(vm: Interpreter, open_frames: Suspension) -> None:
    """Tell the effects how to recreate each generator that is unstarted or suspended."""
    if not vm.generators:
        return
    outer = IteratorSaver(vm.ledger.is_old)
    list(map(outer.convert, open_frames.values))
    iterators = set(outer.made)
    for generator, frame in list(vm.generators.items()):
        if generator.gi_frame is None or generator.gi_running:
            continue
        saver, holder = IteratorSaver(vm.ledger.is_old), _Placeholder()
        holder.state = state = frames.suspend([frame], is_before_break=False)
        state.values = tuple(map(saver.convert, state.values))
        state.values += (saver.convert(generator.gi_yieldfrom),)
        own = {key for key, saved in saver.made.items() if saved.make != "view"}
        if iterators.isdisjoint(own):  # A shared iterator would be recreated twice.
            iterators.update(own)
            pause = Pause.YIELD if generator.gi_yieldfrom is None else Pause.YIELD_FROM
            make = functools.partial(_recreate, pause if generator.gi_suspended else None)
            names = generator.__name__, generator.__qualname__
            vm.ledger.makers[id(generator)] = Write(make, (holder, *names))
            vm.ledger.repeat(_fill_frame, holder, generator)
            vm.unfinished.discard(frame)


def _recreate(pause: Pause | None, holder: _Placeholder, *names: str) -> Any:
    """Make a generator that waits at a yield. Its frame is filled once its contents exist."""
    frame = holder.frame = Frame.__new__(Frame)
    frame.stack = [holder]
    generator: Any = execution.generate(Interpreter(host=None), frame, pause)
    if pause is not None:
        next(generator)
    generator.__name__, generator.__qualname__ = names
    return generator


def _fill_frame(holder: _Placeholder, generator: Any) -> None:
    state = holder.state
    frames.restore_iterators(state)
    (frame,) = frames.resume(state.place, state.values)
    for name in Frame.__slots__:
        setattr(holder.frame, name, getattr(frame, name))
    holder.delegate = state.values[-1]
    del holder.state, holder.frame
