"""A value that is only carried has no guard, and a replay still gives this call's value."""

import collections
import copy
import dataclasses
import errno
import functools
import itertools
import math
import operator
import pathlib
import random
import types

import numpy as np
import pytest
from interpreter.harness import Compiled, picture

from firstlight.interpreter.calls import Interpreter
from firstlight.interpreter.machine import Host
from firstlight.interpreter.state.scalars import own_copy

Sample = collections.namedtuple("Sample", "first value")


@dataclasses.dataclass
class Record:
    value: object


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    value: object


def passed_on(*args, **kwargs):
    return functools.partial(lambda first, value: value, **kwargs)(*args)


def unpacked(batch):
    _, value = batch
    return value


# Each has a way to put a value in, and a way to take it out.
CARRIERS = {
    "itself": (lambda v: v, lambda b: b),
    "tuple": (lambda v: (0, v), lambda b: b[1]),
    "tuple with an object": (lambda v: (Record(0), v), unpacked),
    "nested tuples": (lambda v: (0, (1, (v,))), lambda b: b[1][1][0]),
    "named tuple": (lambda v: Sample(0, v), lambda b: b.value),
    "replaced named tuple": (lambda v: Sample(0, v), lambda b: b._replace(first=1)[1]),
    "list": (lambda v: [0, v], unpacked),
    "sliced list": (lambda v: [0, v], lambda b: b[1:][0]),
    "popped list": (lambda v: [0, v], lambda b: b.pop()),
    "list of pairs": (lambda v: [(0, v)], lambda b: [v for _, v in b][0]),  # noqa: RUF015
    "deque": (lambda v: collections.deque([0, v]), unpacked),
    "dict": (lambda v: {"a": 0, "b": v}, lambda b: {k * 2: x for k, x in b.items()}["bb"]),
    "dict read twice": (lambda v: {"b": v}, lambda b: (b["b"], *b.values(), b["b"])[1]),
    "popped dict": (lambda v: {"b": v}, lambda b: b.pop("b")),
    "copied ordered dict": (lambda v: collections.OrderedDict(b=v), lambda b: b.copy()["b"]),
    "keywords": (lambda v: {"value": v}, lambda b: passed_on(0, **b)),
    "arguments": (lambda v: (0, v), lambda b: passed_on(*b)),
    "partial": (lambda v: functools.partial(passed_on, 0, v), lambda b: b()),
    "partial of a partial": (
        lambda v: functools.partial(passed_on, value=v),
        lambda b: functools.partial(b, 0)(),
    ),
    "dataclass": (Record, lambda b: dataclasses.replace(b).value),
    "slots": (Slotted, lambda b: dataclasses.replace(b).value),
    "namespace": (lambda v: types.SimpleNamespace(b=v), lambda b: dict(vars(b))["b"]),
}
KINDS = {
    "small int": lambda i: i % 7,
    "int": lambda i: 1000 + i,
    "float": lambda i: i / 3,
    "str": lambda i: f"{i}.png",
    "bytes": lambda i: b"id%d" % i,
    "numpy int": np.int64,
    "numpy str": lambda i: np.str_(f"n{i}"),
    "numpy date": lambda i: np.datetime64(i, "s"),
    "range": lambda i: range(i, 2 * i),
    "slice": lambda i: slice(i, i + 2),
    "frozenset": lambda i: frozenset([i, i + 1]),
    "path": lambda i: pathlib.Path(f"{i}.png"),
    "array": np.arange,
    "list": lambda i: [f"n{i}"] * (i % 5),
    "tuple": lambda i: tuple(f"n{i}{k}" for k in range(1 + i % 5)),
    "flags": lambda i: tuple(bool(i >> k & 1) for k in range(4)),
    "long tuple": lambda i: tuple(range(i, i + 2000)),
    "tuple of paths": lambda i: (pathlib.Path(f"{i}"),) * (1 + i % 5),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_carried_value_is_returned_and_stored_as_the_very_object(carrier):
    put, take = CARRIERS[carrier]

    def program(batch, log, state):
        value = state.last = take(batch)
        log.append(value)
        return (1, value), {"value": [value]}, Slotted(value), Record(value)

    for kind, make in KINDS.items():
        compiled, log, state = Compiled(program, history={}), [], Record(None)
        for i in range(12):
            value = make(i)
            pair, mapping, slotted, record = compiled(put(value), log, state)
            seen = pair[1], mapping["value"][0], slotted.value, record.value, state.last, log[-1]
            assert all(x is value for x in seen), (kind, i)
        assert len(compiled.entries) <= 3 and compiled.replays >= 9, kind


def test_equal_values_in_two_places_stay_apart():
    compiled = Compiled(lambda pair, names: (pair[1], 1, pair[0], "a", [*names][1]), history={})
    for a, b in [(1, 1), (2, 2), (1, 1), (1, 2), (2, 1), (7, 9)]:
        names = ["a" * a, "a" * b]
        assert compiled((a, b), names) == (b, 1, a, "a", names[1])
    assert len(compiled.entries) == 2


def test_the_callers_containers_keep_their_objects():
    compiled = Compiled(lambda batch: [dict(part) for part in batch[0]] + [*batch], history={})
    for i in range(3):
        value = (f"name {i}", i)
        batch = [[{"key": value}], value, i]
        compiled(batch)
        assert batch[0][0]["key"] is value and batch[1] is value and batch[2] is i


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("looks", [False, True])
def test_a_log_is_extended_by_any_number_of_names(kind, looks):
    def program(log, names):
        log += names
        return (len(log), log[-1]) if looks else None

    compiled = Compiled(program, history={})
    for i in range(12):
        names, log = kind(f"n{i}{k}" for k in range(i % 5 + 1)), ["first"]
        assert compiled(log, names) == program(["first"], names)
        assert log == ["first", *names]
    assert looks or len(compiled.entries) <= 2


def test_a_flattened_partial_has_this_calls_arguments():
    compiled = Compiled(lambda f: functools.partial(f, 1)(), history={})
    assert [compiled(functools.partial(operator.add, i)) for i in range(4)] == [1, 2, 3, 4]


def test_a_tuple_keeps_its_id():
    known = {}
    compiled = Compiled(lambda batch: known.get(id(batch)), history={})
    for i, batch in enumerate([([], i) for i in range(4)]):
        known[id(batch)] = i
        assert compiled(batch) == i


def starred(value):
    first, *rest = value
    return rest, first


def matched(value):
    match value:
        case (a, b):
            return b, a
        case [_, *rest]:
            return rest
        case 1 | "ab":
            return "known"


def raised(value):
    try:
        raise ValueError(value)
    except ValueError as error:
        error.args = value if type(value) is tuple else error.args
        return str(error), list(error.args)


@functools.cache
def cached(value):
    return repr(value)


TABLE = {1: "a", "ab": "b", (1, 2): "c", (2, 1): "d", (1, 2, 3): "e", ((1,), 0): "f", (1,): "g"}
MEMBERS, ROWS = set(TABLE), ["a", "b", "c"]
USES = [
    *(len, bool, str, repr, list, tuple, sorted, sum, max, set, hash, any, abs, int, bytes),
    *(starred, matched, raised, copy.copy, copy.deepcopy, dict.fromkeys, type),
    *(operator.itemgetter(0), operator.itemgetter(-1), operator.itemgetter(slice(1, None))),
    *(collections.Counter, collections.deque, lambda v: Sample(*v), lambda v: Sample._make(v)),
    lambda v: list(reversed(v)),
    lambda v: list(enumerate(v)),
    lambda v: list(zip(v, v, strict=True)),
    lambda v: list(itertools.product(v, repeat=2)),
    lambda v: [x for x in v if x],
    lambda v: (v + v, v * 2, 2 * v),
    lambda v: ((0,) + v, (*v, 0)),  # noqa: RUF005
    lambda v: (v == (1, 2), v != "ab", v == 1, [v] == [(1,)], v in (1, "ab", (1, 2))),
    lambda v: (v < (1, 2), (1, 2) <= v),  # noqa: SIM300
    lambda v: 1 in v,
    lambda v: v.count(1) + v.index(v[-1]),
    lambda v: {1: "a", "ab": "b", (1, 2): "c", b"ab": "d"}.get(v),
    lambda v: {v: 0},
    lambda v: (TABLE.get(v), TABLE.get((v, 0)), v in TABLE, v in MEMBERS),
    lambda v: cached(v),
    lambda v: ROWS[v],
    lambda v: f"{v} {v!r:>9} {[v]}",
    lambda v: "%s" % v,  # noqa: UP031
    lambda v: "%s %s" % v,  # noqa: UP031
    lambda v: "{0[0]}".format(v),  # noqa: UP030, UP032
    lambda v: "-".join(v),
    lambda v: "abc".startswith(v),
    lambda v: "abcd"[v],
    lambda v: list(range(*v)),
    lambda v: isinstance(1, v),
    lambda v: dict([v]),
    lambda v: not v,
    lambda v: (v.start, v.stop),
    lambda v: (v.startswith("a"), v.endswith(("b", "c")), "b" in v, v in "abd", v < "b"),
    lambda v: v in {"ab", "a", 1},
    lambda v: v | {0},
    lambda v: [type(x) for x in v],
]
FAMILIES = [
    [1, 2, 0, 1, 3],
    ["ab", "cd", "abc", "a", "", "ab"],
    [b"ab", b"cd", b"abc", b"a"],
    [(1, 2), (2, 1), (1, 2, 3), (1,), (), (1, 1), (1, 2), ("a", "b"), (0, 0, 0), (None, 2)],
    [("ab",), ("cd", "ab"), ("x", "y", "z"), ("ef", "cd"), ("a",)],
    [(int,), (str, bytes), (float,), (str, int), (bytes, str, float)],
    [((1,), 2), ((1, 2), 2), ((3, 4, 5), 1), ((0,), 2), ((), 0)],
    [range(2), range(1, 3), range(3), range(0), range(1, 2)],
    [slice(0, 1), slice(1, 2), slice(0, 3), slice(2), slice(1, 3)],
    list(map(frozenset, [[1], [1, 2], [8, 0], [0, 8], [], ["ab"]])),
    [([1],), ([1], [2]), ([3], [], [4]), ([5],)],
]


def outcome(function, batch):
    try:
        return picture(function(batch))
    except (TypeError, ValueError, IndexError, AttributeError, KeyError) as error:
        return type(error)


@pytest.mark.parametrize("index", range(len(USES)))
def test_any_use_is_guarded(index):
    generator, use, replays = random.Random(index), USES[index], 0
    for family in FAMILIES:
        put, take = generator.choice(list(CARRIERS.values()))

        def program(batch):
            value = take(batch)  # noqa: B023
            try:
                return use(value)
            except (TypeError, ValueError, IndexError, AttributeError) as error:
                return type(error)

        compiled = Compiled(program, history={})
        for value in (*family, *generator.sample(family, len(family))):
            assert outcome(compiled, put(value)) == outcome(program, put(value)), value
        replays += compiled.replays
    assert replays


@pytest.mark.parametrize(
    ("use", "make"),
    [
        (lambda v: (len(v), bool(v), v[0], v[-1], tuple(v)), KINDS["tuple"]),
        (lambda v: (v == "9.png", v != None, bool(v), v.endswith(".png")), KINDS["str"]),  # noqa: E711
        (lambda v: (v in ("a", "b"), v in {"a", "b"}, v in MEMBERS, v in TABLE), KINDS["str"]),
        (lambda v: v in [f"{i}.png" for i in range(15)], KINDS["str"]),
        (lambda v: (ROWS[v % 3], {v: 0}), KINDS["int"]),
        (lambda v: {v: 1, "loss": 2, f"{v}/mean": 3}, KINDS["str"]),
        (lambda v: dict(zip(v, "xy", strict=True)), lambda i: [f"a{i}", f"b{i}"]),
    ],
)
def test_a_use_guards_only_what_it_learns(use, make):
    compiled = Compiled(use, history={})
    for i in range(20):
        assert picture(compiled(make(i))) == picture(use(make(i)))
    assert len(compiled.entries) <= 4 and compiled.replays >= 16


def steps_on_a_dict(seed):
    """A random program, whose keys are equal in some calls only."""
    generator = random.Random(seed)
    steps = ["d[{}] = {}"] * 6 + ["seen.append(d.get({}))", "seen.append({} in d)"]
    steps += ["d.pop({}, None)", "d.setdefault({}, {})", "seen.append(len(d))", "view = d.items()"]
    steps += ["seen.append(list(view))"]
    lines = [
        generator.choice(steps).format(generator.choice(["a", "b", "'x'", "a + b"]), i)
        for i in range(generator.randint(2, 5))
    ]
    start = generator.choice(["d = old", "d = {}", "d = {'x': -1}"]) + "; seen = []; view = ()"
    namespace = {}
    exec("\n    ".join(["def program(old, a, b):", start, *lines, "return d, seen"]), namespace)
    return namespace["program"]


def test_stores_at_changing_keys():
    keys, generator, replays = ["x", "y", "z", "xy", "w"], random.Random(0), 0
    for seed in range(300):
        program = steps_on_a_dict(seed)
        compiled = Compiled(program, history={})
        for _ in range(12):
            old, a, b = {generator.choice(keys): -2}, *generator.choices(keys, k=2)
            assert picture(compiled(dict(old), a, b)) == picture(program(old, a, b)), seed
        replays += compiled.replays
    assert replays > 1000


def test_a_copy_of_zero_works_in_specialized_bytecode():
    def item(rows, index):
        return rows[index]

    rows, zeros = list(range(1000)), []
    for _ in range(100):
        item(rows, 1)
        [300 + i for i in range(9)]  # The copy may get the memory of these.
        zeros.append(own_copy(0))
    assert {item(rows, zero) for zero in zeros} == {0}


class Token(int):
    pass


def error_for(code):
    return type(OSError(code, "failed"))


def as_whole_number(value):
    try:
        return "%d" % value  # noqa: UP031
    except ValueError:
        return "unknown"


LARGE, SHARED = 10**6, []
SAMENESS = [
    lambda a, b: a is b,
    lambda a, b: id(a) == id(b),
    lambda a, b: list({id(x): x for x in (a, b)}.values()),
    lambda a, b: (a is LARGE, id(a) == id(1)),
    lambda a, b: (a in [b], a in (math.nan, None)),
    lambda a, b: [repr(x) for x in copy.deepcopy([a, b])],
]


@pytest.mark.parametrize("index", range(len(SAMENESS)))
def test_two_values_are_one_object_in_some_calls(index):
    use = SAMENESS[index]
    for values in [
        (2, 3, 1),
        (1000, LARGE, 2000),
        (0.5, 1.5, math.nan),
        ("ab", "cd", "ef"),
        ((SHARED, 1), (SHARED, 2), (SHARED, 3)),
    ]:
        pairs = list(itertools.product(values, repeat=2))
        for calls in (pairs, [pairs[0], pairs[4], *pairs], [pairs[1], pairs[3], *pairs]):
            compiled = Compiled(use, history={})
            for a, b in calls * 2:
                assert picture(compiled(a, b)) == picture(use(a, b)), (a, b)
            assert compiled.replays


@pytest.mark.parametrize(
    ("use", "values"),
    [
        (lambda v: vars(Token(v)), [1, 0]),
        (error_for, [errno.EIO, errno.EPERM, errno.ENOENT]),
        (as_whole_number, list(map(np.float64, [1, 2, math.nan]))),
        (lambda v: operator.attrgetter(v)(Sample(0, 1)), ["first", "value"]),
        (lambda v: operator.methodcaller(v)("aB"), ["lower", "upper", "title"]),
        (lambda v: v in (math.nan, None), [math.nan, float("nan"), 0.5]),
        (lambda v: list(v), [np.float64(1), np.int64(1), "ab"]),
    ],
)
def test_c_code_that_looks_into_its_argument(use, values):
    compiled = Compiled(use, history={})
    for value in values * 3:
        assert outcome(compiled, value) == outcome(use, value)
    assert compiled.replays


@pytest.mark.parametrize("use", [str, format, lambda s: f"{s}", lambda s: s + ""])
def test_a_string_that_needs_no_conversion_is_itself(use):
    compiled = Compiled(lambda s: (use(s) is s, use(s)), history={})
    for text in [f"name {i}" for i in range(6)]:
        is_same, result = compiled(text)
        assert is_same and result is text
    assert compiled.replays == 4


@pytest.mark.parametrize("make", [lambda: int("1000"), lambda: "-".join("ab"), lambda: (*"ab",)])
@pytest.mark.parametrize("starts_as_one", [False, True])
def test_the_ids_of_equal_values_that_never_change(make, starts_as_one):
    compiled, a, b = Compiled(lambda a, b: id(a) == id(b), history={}), make(), make()
    for is_one in [starts_as_one, not starts_as_one] * 2:
        assert compiled(a, a if is_one else b) == is_one
    assert compiled.replays


@pytest.mark.parametrize(
    "use",
    [
        *(str, float, lambda n: f"{n:.2f}", lambda n: f"n={n}", lambda n: n * 0.5, math.sqrt),
        *(lambda n: "%e" % n, lambda n: "{:g}".format(n + 1)),  # noqa: UP031, UP032
    ],
)
def test_a_huge_int_fails_inside_the_programs_try(use):
    def program(number):
        try:
            return use(number)
        except (OverflowError, ValueError) as error:
            return type(error)

    compiled = Compiled(program, history={})
    for number in (1, 2, 3, 10**400, 4, -(10**5000), 2**1024 - 1, 10**400 + 1, 5):
        assert compiled(number) == program(number)
    assert compiled.replays >= 3


def test_a_refused_call_goes_on_with_the_originals():
    def program(state, mode, name, default):
        state.mode = mode
        random.random()
        return mode is default, (lambda: name is default)()

    compiled, state = Compiled(program, history={}), Record(None)
    for mode in ("first", "second", "third"):
        assert compiled(state, mode, mode, mode) == (True, True) and state.mode is mode
    assert len(compiled.refusals) == 3


def test_two_captures_share_a_list():
    shared, machines = [2.5], [Interpreter(Host()), Interpreter(Host())]
    original = shared[0]
    for vm in machines:
        vm.numbers.history, vm.numbers.varies_at_once = {}, True
        vm.ledger.add_root(shared)
        vm.ledger.whole(shared)
    first, second = machines
    assert first.numbers.holds(shared[0]) and not second.numbers.varying
    for vm in machines:
        vm.stop()
    assert shared[0] is original
