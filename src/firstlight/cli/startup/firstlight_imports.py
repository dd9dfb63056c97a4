"""Acts when a module is imported. This imports nothing, so that it slows no process's start."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class AfterImport:
    """A script may set variables that torch reads on import, so we must not import it first."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def start(self) -> None:
        if self._name in sys.modules:
            self._action()
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: Any) -> None:
                spec.loader.exec_module = execute
                execute(module)
                self._action()

            spec.loader.exec_module = execute_then_act
        return spec


def route_child() -> None:
    def install() -> None:
        from importlib import import_module
        from importlib.util import find_spec

        if find_spec("firstlight"):  # not if the script has taken it off the child's path
            import_module("firstlight.cli.children").join()

    AfterImport("torch", install).start()
