"""Lets a generator that the call made live on across a split.

The effects make a new generator around a copy of its frame. To later regions it is an old one, so
they leave each of its steps to run natively.
"""

from __future__ import annotations

import functools
from typing import Any

from firstlight.interpreter import execution
from firstlight.interpreter.breaks import frames
from firstlight.interpreter.breaks.frames import Recipes, Suspension
from firstlight.interpreter.calls import Interpreter
from firstlight.interpreter.frame import Frame, Pause
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.state.ledger import Write


class _Dormant:
    """Also stands for what the generator delegates to, which is made only later."""

    __slots__ = ("delegate", "frame", "state")
    delegate: Any
    frame: Frame
    state: Suspension

    def __iter__(self) -> _Dormant:
        return self

    def __next__(self) -> Any:
        return next(self.delegate) if hasattr(self, "delegate") else None

    def __getattr__(self, name: str) -> Any:
        if name not in ("send", "throw", "close"):
            raise AttributeError(name)
        return getattr(self.delegate, name)


def arrange(vm: Machine, open_frames: Suspension) -> None:
    """Tell the effects how to make each generator that has yet to start, or waits at a yield."""
    if not vm.generators:
        return
    outer = Recipes(vm.ledger.is_old)
    list(map(outer.convert, open_frames.values))
    iterators = set(outer.made)
    for generator, frame in list(vm.generators.items()):
        if generator.gi_frame is None or generator.gi_running:
            continue
        recipes, dormant = Recipes(vm.ledger.is_old), _Dormant()
        dormant.state = state = frames.suspend([frame], is_before_break=False)
        state.values = tuple(map(recipes.convert, state.values))
        state.values += (recipes.convert(generator.gi_yieldfrom),)
        own = {key for key, recipe in recipes.made.items() if recipe.make != "view"}
        if iterators.isdisjoint(own):  # or two frames would each get one of their own
            iterators.update(own)
            pause = Pause.YIELD if generator.gi_yieldfrom is None else Pause.YIELD_FROM
            revive = functools.partial(_revive, pause if generator.gi_suspended else None)
            names = generator.__name__, generator.__qualname__
            vm.ledger.makers[id(generator)] = Write(revive, (dormant, *names))
            vm.ledger.repeat(_wake, dormant, generator)
            vm.unfinished.discard(frame)


def _revive(pause: Pause | None, dormant: _Dormant, *names: str) -> Any:
    """Bring a new generator to its yield. Its frame is filled when all that it holds has been."""
    frame = dormant.frame = Frame.__new__(Frame)
    frame.stack = [dormant]
    generator: Any = execution.generate(Interpreter(host=None), frame, pause)
    if pause is not None:
        next(generator)
    generator.__name__, generator.__qualname__ = names
    return generator


def _wake(dormant: _Dormant, generator: Any) -> None:
    state = dormant.state
    frames.revive(state)
    (frame,) = frames.resume(state.place, state.values, lambda code: code)
    for name in Frame.__slots__:
        setattr(dormant.frame, name, getattr(frame, name))
    dormant.delegate = state.values[-1]
    del dormant.state, dormant.frame
