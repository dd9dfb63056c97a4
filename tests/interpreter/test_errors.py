"""Tracebacks, warnings, interrupts, recursion, lifetimes, and the interpreter's own faults."""

import contextlib
import gc
import math
import signal
import sys
import threading
import traceback
import warnings
import weakref

import pytest
from interpreter.harness import Compiled
from interpreter.world import Child, changed, counting

from firstlight.diagnostics import CaptureError, Reason
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state.ledger import Ledger


def places(function, *args):
    with pytest.raises(ZeroDivisionError) as caught:
        function(*args)
    entries = traceback.extract_tb(caught.value.__traceback__)
    return [(e.name, e.lineno) for e in entries[1:] if e.filename == __file__]


@pytest.mark.parametrize("refuses", [False, True])
def test_traceback_names_each_line_of_the_program_once(refuses):
    def quotients(n):
        try:
            yield 1 // n
        except ArithmeticError:
            raise

    def program(n):
        if refuses:
            print(end="")
        with changed(Child(1), 2):
            try:
                return sum(quotients(n))
            finally:
                n = None

    assert places(Compiled(program), 0) == places(program, 0)
    assert [name for name, _ in places(program, 0)] == ["program", "quotients"]


def test_traceback_has_the_columns_and_variables_of_the_programs_frames():
    def divide(n, shared=5):
        with contextlib.nullcontext():
            return (lambda: shared)() + max(
                1, 2
            ) // n  # fmt: skip

    def program(n):
        doubled = n * 2
        return 1 + divide(doubled)

    def frames(function):
        with pytest.raises(ZeroDivisionError) as caught:
            function(0)
        error = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
        ours = [entry for entry in error.stack[1:] if entry.filename == __file__]
        return [(e.lineno, e.end_lineno, e.colno, e.end_colno, e.locals) for e in ours]

    assert frames(Compiled(program)) == frames(program)
    assert frames(program)[-1][-1] == {"n": "0", "shared": "5"}


def test_warning_comes_from_the_programs_line_on_each_call():
    def helper():
        warnings.warn("old", DeprecationWarning, stacklevel=2)

    def program():
        helper()

    compiled = Compiled(program)
    with warnings.catch_warnings(record=True) as seen:
        warnings.resetwarnings()
        warnings.simplefilter("always")
        warnings.simplefilter("error", ResourceWarning)
        program(), compiled(), compiled()
        assert len({(w.filename, w.lineno, w.category) for w in seen}) == 1
        assert (len(seen), compiled.replays) == (3, 1)
        warnings.simplefilter("error")
        with pytest.raises(DeprecationWarning):
            compiled()


def test_the_callers_exception_is_guarded_and_left_alone():
    def program():
        try:
            raise KeyError
        except KeyError as error:
            return type(error.__context__)

    compiled = Compiled(program)
    assert compiled() is compiled() is type(None)
    try:
        raise OSError
    except OSError as outer:
        assert compiled() is compiled() is OSError
        assert sys.exception() is outer
    assert (sys.exception(), compiled.replays) == (None, 2)


def test_old_iterators_are_refused_and_advance_once_a_call():
    for source in (counting(5), iter(range(5))):
        compiled = Compiled(lambda source=source: next(source))
        assert [compiled() for _ in range(3)] == [0, 1, 2]
        assert {r.reason for r in compiled.refusals} == {Reason.OPAQUE_OBJECT}


def test_returned_generator_goes_on_working():
    compiled = Compiled(counting)
    assert [list(compiled(3)), list(compiled(3))] == [[0, 1, 2]] * 2
    assert compiled.refusals[0].reason is Reason.ESCAPING_OBJECT


def test_class_of_the_callable_is_guarded():
    class First:
        def __call__(self):
            return 1

    class Second:
        def __call__(self):
            return 2

    compiled = Compiled(First())
    assert (compiled(), compiled(), compiled.replays) == (1, 1, 1)
    compiled.function.__class__ = Second
    assert compiled() == 2


def test_recursion_goes_as_deep_as_in_cpython():
    def plain(n):
        return n and 1 + plain(n - 1)

    def through_builtins(n):
        return n and 1 + sum(through_builtins(m) for m in [n - 1])

    compiled = Compiled(plain)
    assert (compiled(800), compiled(800), compiled.replays) == (800, 800, 1)
    assert Compiled(through_builtins)(150) == 150
    with pytest.raises(RecursionError):
        compiled(-1)


def test_interrupt_at_any_step_leaves_the_thread_as_it_was(monkeypatch):
    obj, real = Child(1), Ledger.is_old

    def program():
        try:
            {}["absent"]
        except KeyError:
            return obj.scaled(sum(counting(3)))

    def is_old(ledger, value):
        nonlocal steps
        steps -= 1
        if steps == 0:
            raise KeyboardInterrupt
        return real(ledger, value)

    monkeypatch.setattr(Ledger, "is_old", is_old)
    tracer = sys.gettrace()
    for limit in range(1, 1000):
        steps, compiled = limit, Compiled(program)
        with contextlib.suppress(KeyboardInterrupt):
            compiled()
            break
        assert (sys.exception(), sys.gettrace(), compiled.entries) == (None, tracer, [])
        assert (compiled(), compiled(), compiled.replays) == (109, 109, 1)
    assert limit > 20


def test_caught_interrupt_is_not_recorded():
    def program():
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            return "stopped"

    compiled = Compiled(program)
    assert (compiled(), compiled(), compiled.replays) == ("stopped", "stopped", 0)


def test_tracer_stays_on_and_callbacks_are_still_noticed():
    def tracer(frame, event, arg):
        return tracer

    class Half:
        def __float__(self):
            return 0.5

    compiled, previous = Compiled(lambda: complex(Half())), sys.gettrace()
    sys.settrace(tracer)
    try:
        result, after = compiled(), sys.gettrace()
    finally:
        sys.settrace(previous)
    assert (result, after, compiled.refusals[0].reason) == (0.5, tracer, Reason.HIDDEN_CALLBACK)


@pytest.mark.parametrize("is_variadic", [False, True])
def test_a_signal_handler_is_no_callback_of_the_call(is_variadic):
    ticks = []
    handler = (lambda *_: ticks.append(1)) if is_variadic else (lambda _, frame: ticks.append(1))
    compiled = Compiled(lambda: [math.factorial(20_000) > 0 for _ in range(3)])
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    try:
        compiled()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert ticks
    assert (compiled(), compiled.replays) == ([True] * 3, 1)


def test_each_thread_has_its_own_thread_local():
    local = threading.local()
    compiled, seen = Compiled(lambda: getattr(local, "name", None)), []

    def work(name):
        local.name = name
        seen.extend([compiled(), compiled()])

    for name in "ab":
        thread = threading.Thread(target=work, args=(name,))
        thread.start()
        thread.join()
    assert (seen, compiled(), compiled.replays) == (list("aabb"), None, 2)


@pytest.mark.parametrize("ending", ["returns", "raises", "refuses"])
def test_arguments_die_with_the_call_without_a_collection(ending):
    def failing(obj):
        yield obj.nothing

    def program(obj):
        with changed(obj, 2):
            try:
                list(failing(obj))
            except AttributeError:
                getattr(obj, "nothing", None)
        if ending == "refuses":
            print(end="")
        if ending == "raises":
            raise KeyError
        return obj.scaled()

    compiled = Compiled(program)
    gc.disable()
    try:
        for _ in range(2):
            obj = Child(1)
            reference = weakref.ref(obj)
            with contextlib.suppress(KeyError):
                compiled(obj)
            del obj
            assert reference() is None
    finally:
        gc.enable()


def break_interpreter(monkeypatch, module, name, when):
    """Make a function fail from inside the interpreter's own files."""
    source = "def broken(*args):\n    return {}['bug'] if when(*args) else real(*args)"
    namespace = {"when": when, "real": getattr(module, name)}
    exec(compile(source, attributes.__file__, "exec"), namespace)
    monkeypatch.setattr(module, name, namespace["broken"])


def test_fault_is_hidden_from_the_program_and_reported(monkeypatch):
    obj, log = Child(1), []

    def program():
        log.append("before")
        try:
            return 5 + obj.value
        except KeyError:
            return "took the fault for its own"

    break_interpreter(monkeypatch, attributes, "_dict_reader", lambda vm, kind: kind is Child)
    compiled = Compiled(program)
    assert (compiled(), log) == (6, ["before"])
    assert compiled.refusals[0].reason is Reason.COMPILER_FAULT
    assert compiled.refusals[0].location.file == __file__


def test_fault_after_an_effect_is_not_tried_again(monkeypatch):
    log = []

    def program():
        try:
            log.append(1)
        except KeyError:
            log.append("took the fault for its own")

    break_interpreter(monkeypatch, Ledger, "repeat", lambda *args: True)
    with pytest.raises(CaptureError, match="COMPILER_FAULT"):
        Compiled(program)()
    assert log == [1]
