"""Captures and replays plain Python, with no host library."""

import collections
import enum
import functools
import threading
import types

import pytest

from firstlight.diagnostics import Reason
from firstlight.interpreter.calls import Interpreter
from firstlight.interpreter.machine import Host
from firstlight.interpreter.state.effects import Effects, NotRebuildableError
from firstlight.interpreter.state.guards import Guards


@pytest.fixture(autouse=True)
def another_thread():
    """Import this into a test file to enable the checks that only run while threads exist."""
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait)
    thread.start()
    yield
    stop.set()
    thread.join()


class Compiled:
    """Replays a capture whose guards hold, or makes a new one."""

    def __init__(self, function, history=None):
        self.history = history  # With one, a number that has changed before is read anew.
        self.function = function
        self.entries = []
        self.refusals = []
        self.replays = 0

    def __call__(self, *args):
        for guards, effects, numbers in self.entries:
            found = guards.check(self.function, args, {})
            if found is not None:
                self.replays += 1
                return effects(found, numbers(found))
        vm = Interpreter(Host())
        try:
            return self._capture(vm, args)
        finally:
            self.refusals += [vm.refusal] if vm.refusal else []
            vm.stop()
            vm.forget()

    def _capture(self, vm, args):
        vm.numbers.history = self.history
        roots = {vm.ledger.add_root(self.function): "self"}
        *slots, args, _ = vm.ledger.add_arguments(args, {})
        roots |= zip(slots, ("args", "kwargs"), strict=True)
        result = vm.call(self.function, *args)
        vm.finish()
        if vm.is_recording:
            guards = Guards(vm.ledger, roots)
            try:
                effects = Effects(vm.ledger, result, (), guards.position, vm.addresses)
                numbers = guards.picker([vm.ledger.slot_of(n) for n in effects.computed])
                self.entries.append((guards, effects.function.build(), numbers))
                result = effects.without_copies(result)
            except NotRebuildableError as error:
                vm.refuse(Reason.ESCAPING_OBJECT, str(error))
        return result


_CONTAINERS = (list, tuple, collections.deque)


def picture(value, seen=None):
    """Plain data that is equal for two values only if their contents and aliasing are."""
    seen = {} if seen is None else seen
    kind = type(value)
    if isinstance(value, (type, enum.Enum, types.ModuleType)):
        return repr(value)
    if kind is types.BuiltinFunctionType:
        return value.__name__, picture(value.__self__, seen)
    if kind in (int, float, complex, bool, str, bytes, range, slice, types.NoneType):
        return repr(value)
    if kind not in (tuple, frozenset, types.MethodType):
        if id(value) in seen:
            return ("as before", seen[id(value)][0])
        seen[id(value)] = len(seen), value
    parts = []
    if isinstance(value, dict):
        parts = [x for key in value.keys() for x in (key, dict.__getitem__(value, key))]  # noqa: SIM118
    elif isinstance(value, _CONTAINERS):
        parts = list(value)
    elif isinstance(value, (set, frozenset)):
        parts = sorted(value, key=lambda member: repr(picture(member)))
    elif kind is types.FunctionType:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = [value.__qualname__, value.__defaults__, value.__kwdefaults__, *cells]
    elif kind is types.MethodType:
        parts = [value.__func__, value.__self__]
    elif kind is functools.partial:
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, (int, float, str, BaseException)):
        parts = [repr(value)]
    parts += [getattr(value, name, "unset") for name in vars(kind).get("__slots__", ())]
    if kind.__dictoffset__:
        parts.append(object.__getattribute__(value, "__dict__"))
    return (kind.__name__, *[picture(part, seen) for part in parts])
