"""Chooses the native routine, and its arguments, for each loop nest and each product."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from firstlight.backends.cpu.gemm.select import launch_packing, launch_product, placed
from firstlight.backends.cpu.jit import Routine
from firstlight.backends.cpu.loops.nest import write_kernel
from firstlight.backends.cpu.loops.vectorize import Tiled, tile
from firstlight.backends.cpu.target import Target
from firstlight.backends.host.lines import RoutineNumber
from firstlight.ir.loops import Kernel, format_kernel
from firstlight.ir.sizes import smallest
from firstlight.schedule.steps import Call, Deferred, Launch, Multiply, Pack, Require, Step


class Routines:
    """Those of one program. Equal steps are looked at once."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._numbers: dict[Routine, RoutineNumber] = {}
        self._forms: dict[Kernel, list[Launch]] = {}  # without their pointers
        self._products: dict[Hashable, Launch] = {}

    @property
    def distinct(self) -> list[Routine]:
        return list(self._numbers)

    def choose(self, fused: Iterable[Step]) -> list[Call | Launch | Require]:
        """The steps, with the number of a routine wherever one is needed."""
        steps: list[Call | Launch | Require] = []
        for step in fused:
            if isinstance(step, Launch):
                steps += [
                    Launch(
                        form.code, [*form.args, *step.args], step.writes, form.items, form.threads
                    )
                    for form in self._forms_of(step.code)
                ]
            elif isinstance(step, Multiply):
                if (signature := step.signature) not in self._products:
                    self._products[signature] = self._numbered(launch_product(step, self._target))
                steps.append(placed(self._products[signature], step))
            elif isinstance(step, Pack):
                steps.append(self._numbered(launch_packing(step)))
            else:
                steps.append(step)
        return steps

    def describe(self) -> str:
        return "\n".join(
            f"{', '.join(str(form.code) for form in forms)}:\n{format_kernel(kernel)}"
            for kernel, forms in self._forms.items()
        )

    def _forms_of(self, kernel: Kernel) -> list[Launch]:
        forms = self._forms.get(kernel)
        if forms is None:
            forms = list(map(self._numbered, _launches(tile(kernel, self._target))))
            self._forms[kernel] = forms
        return forms

    def _numbered(self, launch: Launch) -> Launch:
        launch.code, launch.args = self._word(launch.code), list(map(self._word, launch.args))
        return launch

    def _word(self, word: Any) -> Any:
        if isinstance(word, Routine):
            return self._numbers.setdefault(word, RoutineNumber(len(self._numbers), word.kind))
        if isinstance(word, Deferred):
            return Deferred(word.function, tuple(map(self._word, word.args)), word.index)
        return word


def _launches(forms: Sequence[Tiled]) -> list[Launch]:
    """One for each form of a kernel. In any run, all but one are worth no thread."""
    threads: list[Any] = [form.threads for form in forms]
    if len(forms) > 1:
        slack = [functools.reduce(smallest, form.needs or [0]) for form in forms]
        threads = [Deferred(_first_that_serves, (*threads, *slack), i) for i in range(len(forms))]
    return [
        Launch(Routine(write_kernel, form.tiling), form.numbers, (), form.items, worth)
        for form, worth in zip(forms, threads, strict=True)
    ]


def _first_that_serves(*numbers: int) -> list[int]:
    count, chosen = len(numbers) // 2, 0
    while numbers[count + chosen] < 0:
        chosen += 1
    threads = [0] * count
    threads[chosen] = numbers[chosen]
    return threads
