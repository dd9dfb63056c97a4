"""Loops go on after a graph break with eager's steps, on every version of Python."""

import collections
import itertools as it
import random
import time

import pytest

from firstlight.interpreter.breaks import frames
from firstlight.interpreter.breaks.regions import Breaker, Breaks, Resumption
from firstlight.interpreter.calls import Interpreter
from firstlight.interpreter.machine import Host
from firstlight.interpreter.state.effects import Effects
from firstlight.interpreter.state.guards import Guards


class InRegions:
    """Captures and replays each region of a call, and notes why they end."""

    def __init__(self, function):
        self.function, self.breaks = function, Breaks()
        self.entries, self.histories = collections.defaultdict(list), collections.defaultdict(dict)
        self.causes, self.replays = set(), 0

    def __call__(self):
        vm = Interpreter(host=None)
        stepper = vm.breaker = Breaker(vm, Breaks(), lambda: True)
        result = self._run((), self.function, ())
        while type(result) is frames.Suspension:
            frames.restore_iterators(result)
            if result.is_before_break:
                result = stepper.step(result)
            else:
                key = frames.key_of(result.place)
                result = self._run(key, Resumption(result.place), result.values)
        return result

    def _run(self, key, target, args):
        for guards, effects, numbers in self.entries[key]:
            if (found := guards.check(target, args, {})) is not None:
                self.replays += 1
                return effects(found, numbers(found))
        vm = Interpreter(Host())
        try:
            return self._capture(vm, key, target, args)
        finally:
            vm.stop()
            vm.forget()

    def _capture(self, vm, key, target, args):
        vm.numbers.history = self.histories[key]
        breaker = vm.breaker = Breaker(vm, self.breaks, lambda: True)
        roots = {vm.ledger.add_root(target): "self"}
        *slots, args, _ = vm.ledger.add_arguments(args, {}, getattr(target, "variables", ()))
        roots |= zip(slots, ("args", "kwargs"), strict=True)
        result = saved = breaker.run(target, args, {})
        vm.breaker = None
        vm.finish()
        assert vm.refusal is None
        if breaker.cause is not None:
            self.causes.add(breaker.cause.detail)
            saved = frames.with_saved_iterators(result, vm.ledger.is_old)
        guards = Guards(vm.ledger, roots)
        effects = Effects(vm.ledger, saved, (), guards.position, vm.addresses)
        numbers = guards.picker([vm.ledger.slot_of(n) for n in effects.computed])
        self.entries[key].append((guards, effects.function.build(), numbers))
        result = effects.without_copies(result)
        if breaker.cause is not None:
            result.drop_copies()
        return result


def assert_one_break(function, log):
    def run(callee):
        log.clear()
        try:
            callee()
        except ValueError as error:
            log.append(str(error))
        return list(log)

    compiled, expected = InRegions(function), run(function)
    assert [run(compiled) for _ in range(3)] == [expected] * 3
    assert compiled.causes <= {"time.sleep cannot be recorded"}
    return compiled


def random_iterable(rng, depth):
    if not depth:
        return rng.choice(["noisy({})", "range({})", "list(range({}))"]).format(rng.randrange(6))
    a, b = random_iterable(rng, depth - 1), random_iterable(rng, rng.randrange(depth))
    bounds = [rng.choice([None, 0, 1, 2, 5]), rng.choice([None, 0, 3, 4]), rng.choice([None, 2, 3])]
    forms = [
        *(f"it.{name}({a}, {b})" for name in ("chain", "zip_longest", "compress", "product")),
        *(f"it.{name}(bool, {a})" for name in ("takewhile", "dropwhile", "filterfalse")),
        *(f"{name}({a})" for name in ("enumerate", "it.pairwise")),
        f"it.islice({a}, {bounds[0]}, {bounds[1]}, {bounds[2]})",
        f"it.islice(it.cycle({a}), 7)",
        f"it.accumulate({a}, lambda a, b: (a, b))",
        f"zip({a}, {b}, strict={rng.random() < 0.3})",
        f"filter(None, {a})",
        f"map(lambda *args: args, {a}, {b})",
        f"(x for x in {a})",
    ]
    return rng.choice(forms)


@pytest.mark.parametrize("seed", range(300))
def test_nested_iterators(seed):
    log, source = [], random_iterable(random.Random(seed), 2)

    def noisy(count):
        for index in range(count):
            log.append(("made", index))
            yield index

    names = {"it": it, "log": log, "noisy": noisy, "sleep": time.sleep}
    exec(f"def fn():\n for x in {source}:\n  log.append(x)\n  sleep(0)\n  log.append(0)", names)
    assert_one_break(names["fn"], log)


def test_send_throw_and_close_reach_a_delegate():
    log = []

    def inner():
        try:
            while True:
                try:
                    log.append((yield 1))
                except KeyError:
                    return "returned"
        finally:
            log.append("inner ends")

    def outer():
        log.append((yield from inner()))
        yield from inner()

    def fn():
        generator = outer()
        time.sleep(0)
        next(generator)
        time.sleep(0)
        generator.send("sent")
        time.sleep(0)
        generator.throw(KeyError)
        time.sleep(0)
        generator.close()
        time.sleep(0)
        log.append(next(generator, "finished"))

    assert assert_one_break(fn, log).replays == 12
