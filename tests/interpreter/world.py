"""State of every kind that a program can read or write, and ways to disturb it.

Test programs run with this module's globals, and get a fresh `World` as `w`.
"""

# ruff: noqa: F401
import abc
import bisect
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import fractions
import functools
import heapq
import inspect
import itertools
import logging
import math
import operator
import os
import re
import sys
import threading
import types
import typing
import weakref

GAIN = 2
ROW = (1, 2, 3)
VARIABLE = contextvars.ContextVar("variable", default=1)
Pair = collections.namedtuple("Pair", "left right")


class Color(enum.Enum):
    RED = 1
    BLUE = 2


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Mode(enum.StrEnum):
    SUM = "sum"
    MEAN = "mean"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Doubled:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"

    def __get__(self, obj, owner=None):
        return self if obj is None else 2 * getattr(obj, self.name, 0)

    def __set__(self, obj, value):
        setattr(obj, self.name, value)


class Base:
    factor = 3
    twice = Doubled()

    def __init__(self, value):
        self.value = value

    def scaled(self, by=1, *, plus=0):
        return self.value * self.factor * by + plus

    @property
    def size(self):
        return self.value + 1

    @size.setter
    def size(self, size):
        self.value = size - 1

    @functools.cached_property
    def square(self):
        return self.value**2

    @classmethod
    def make(cls, value):
        return cls(value * cls.factor)

    @staticmethod
    def gained(value):
        return value * GAIN


class Child(Base):
    def scaled(self, by=1, *, plus=0):
        return super().scaled(by, plus=plus) + 100


class Slotted:
    __slots__ = ("first", "second")

    def __init__(self, first):
        self.first = first


class Lazy:
    def __init__(self, table):
        self.table = table

    def __getattr__(self, name):
        try:
            return self.table[name]
        except KeyError:
            raise AttributeError(name) from None


@functools.total_ordering
class Money:
    def __init__(self, amount):
        self.amount = amount

    def __add__(self, other):
        return Money(self.amount + other.amount) if isinstance(other, Money) else NotImplemented

    def __radd__(self, other):
        return Money(other + self.amount)

    def __eq__(self, other):
        return isinstance(other, Money) and self.amount == other.amount

    def __lt__(self, other):
        return self.amount < other.amount

    def __hash__(self):
        return hash(self.amount)

    def __bool__(self):
        return self.amount != 0

    def __index__(self):
        return self.amount

    def __repr__(self):
        return f"${self.amount}"


class Countdown:
    def __init__(self, start):
        self.left = start

    def __iter__(self):
        return self

    def __next__(self):
        if self.left <= 0:
            raise StopIteration("done")
        self.left -= 1
        return self.left


class Table(collections.abc.MutableMapping):
    def __init__(self, data):
        self.data = data

    def __getitem__(self, key):
        return self.data[key]

    def __setitem__(self, key, value):
        self.data[key] = value

    def __delitem__(self, key):
        del self.data[key]

    def __iter__(self):
        return iter(self.data)

    def __len__(self):
        return len(self.data)


@typing.runtime_checkable
class Valued(typing.Protocol):
    value: int


class Loose(list):
    def __eq__(self, other):
        return GAIN == 2


@dataclasses.dataclass
class Point:
    x: int
    y: int = 0
    tags: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, order=True)
class Key:
    name: str


class OwnError(ValueError):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


@contextlib.contextmanager
def changed(obj, value):
    before, obj.value = obj.value, value
    try:
        yield before
    finally:
        obj.value = before


def counting(limit):
    total = 0
    for number in range(limit):
        total += (yield number) or 0
    return total


def leak(value, slope=2, *, floor=0):
    return max(value * slope, floor)


@functools.cache
def cached(value):
    return value * 7


@functools.singledispatch
def kind_of(value):
    return "other"


kind_of.register(int, lambda value: "int")
for sample in (1, 1.0, True):
    kind_of(sample)


def counter(count):
    def bump():
        nonlocal count
        count += 1
        return count

    return bump


class World:
    def __init__(self):
        global GAIN
        GAIN, Base.factor = 2, 3
        leak.__defaults__, leak.__kwdefaults__ = (2,), {"floor": 0}
        for name in {"factor", "gained", "value"} & set(vars(Child)):
            delattr(Child, name)
        os.environ["WORLD"] = "on"
        VARIABLE.set(1)
        globals().pop("abs", None)
        self.n, self.m, self.x, self.text, self.flag = 2, 5, 0.5, "a,b", True
        self.items, self.others, self.nested = [3, 1, 2], [4, 5], [[1], [2, 3]]
        self.table, self.spare = {"a": 1, "b": 2}, {"a": 3}
        self.members, self.pair, self.row = {1, 2}, Pair(1, [2]), ROW
        self.ordered = collections.OrderedDict(a=1, b=2)
        self.groups = collections.defaultdict(list, a=[1])
        self.queue = collections.deque([1, 2], maxlen=3)
        self.obj, self.peer, self.slotted = Child(1), Child(2), Slotted(1)
        self.lazy, self.mapping = Lazy({"a": 1}), Table({"a": 1})
        self.money, self.point, self.key = Money(1), Point(1, 2), Key("a")
        self.color, self.level, self.mode = Color.RED, Level.LOW, Mode.SUM
        self.by_object, self.loose = {self.obj: 1}, Loose([1])
        self.by_key = {Key("a"): 1}
        self.space, self.countdown = types.SimpleNamespace(a=1), Countdown(2)
        self.bump, self.function = counter(0), functools.partial(leak, slope=3)
        self.method, self.reference = self.obj.scaled, weakref.ref(self.peer)
        self.log = []

    def state(self):
        return self, GAIN, Base.factor, vars(Child).get("factor"), VARIABLE.get(), leak


# Each is one statement. Many make two objects one, or a value equal to the old but not the same.
DISTURBANCES = """
w.n = 3
w.n = 0
w.n = 2.0
w.n = -1
w.m = 2
w.x = -0.0
w.x = math.nan
w.flag = 1
w.flag = False
w.text = "b"
w.items.append(9)
w.items.reverse()
w.items[0] = 7
w.items[1] = True
w.items.clear()
w.items = tuple(w.items)
w.others = w.items
w.others = [3, 1, 2]
w.nested[0] = w.items
w.nested[1].append(4)
w.table["a"] = 8
w.table["c"] = 3
w.table["a"] = w.table.pop("a")
del w.table["a"]
w.table.clear()
w.spare = w.table
w.spare = vars(w.obj)
w.table = w.groups
w.members.add(3)
w.members.discard(1)
w.pair = Pair(2, [2])
w.pair = (1, [2])
w.pair.right.append(1)
w.row = (1, 2)
w.row = tuple([1, 2, 3])
w.row = (1.0, 2, 3)
w.ordered.move_to_end("a")
w.ordered["a"] = 5
w.groups["b"].append(2)
w.groups.default_factory = collections.deque
w.queue.append(3)
w.queue = collections.deque([1, 2], maxlen=2)
w.obj.value = 4
w.obj.factor = 5
w.obj.extra = 1
w.obj.twice = 3
w.obj.square = 9
w.obj.scaled = lambda *a, **k: 0
w.obj.__class__ = Base
w.obj = Child(1)
w.peer = w.obj
w.peer = Child(2)
w.peer.value = 1
w.peer.__dict__ = vars(w.obj)
del w.obj.value
w.slotted.first = 2
w.slotted.second = 2
del w.slotted.first
w.lazy.table["a"] = 2
w.lazy.table["b"] = 2
w.lazy.a = 3
w.mapping.data["b"] = 2
w.mapping.data = w.table
w.money.amount = 0
w.money.amount = 2
w.point.x = 0
w.point.tags.append(1)
w.key = Key("b")
w.by_key = {Key("b"): 1}
w.color = Color.BLUE
w.level = Level.HIGH
w.mode = Mode.MEAN
w.by_object[w.peer] = 2
w.space.a = 2
w.countdown.left = 3
w.bump()
w.function = functools.partial(leak, slope=4)
w.function.keywords["slope"] = 5
w.method = w.peer.scaled
w.log.append(0)
w.log = w.items
globals()["GAIN"] = 3
globals()["abs"] = str
Base.factor = 4
Child.factor = 5
Child.gained = staticmethod(str)
Child.value = property(lambda self: 6, lambda self, value: None)
leak.__defaults__ = (5,)
leak.__kwdefaults__["floor"] = 50
os.environ["WORLD"] = "off"
del os.environ["WORLD"]
VARIABLE.set(2)
""".strip().splitlines()
