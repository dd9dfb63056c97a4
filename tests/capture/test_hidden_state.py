"""State that C code or the import system keeps: caches, failed imports, hashes and counters."""

import dataclasses
import functools
import importlib
import re
import sys
import threading

import pytest
import torch
from outcomes import kernel_replays, reasons

import firstlight

pytestmark = pytest.mark.filterwarnings("error::firstlight.FallbackWarning")


@dataclasses.dataclass(frozen=True)
class Config:
    width: int


@pytest.mark.parametrize("maxsize", [None, 3])
@pytest.mark.parametrize("typed", [False, True])
def test_lru_cache_runs_counts_and_evicts_as_in_eager(maxsize, typed):
    def run(compile):
        runs, config = [], Config(2)

        @functools.lru_cache(maxsize, typed)
        def scale(*args, **kwargs):
            runs.append((args, kwargs, torch.is_grad_enabled()))
            return torch.tensor(float(len(runs)))

        def program(x):
            with torch.no_grad():
                return x * scale(1) + scale(config, by=1.0) * scale(1)

        f, seen = compile(program), []
        for others in ([], [], [], [()], [], [("a",), (1.0,)], [], []):
            seen += [[scale(*args).item() for args in others], scale.cache_info()]
            seen += [f(torch.full((2,), float(len(seen)))).tolist(), scale.cache_info()]
        return f, seen, runs

    compiled, *actual = run(firstlight.compile)
    assert actual == [*run(lambda f: f)[1:]]
    assert kernel_replays(compiled) >= 6
    assert not reasons(compiled)


def test_cache_that_is_cleared_before_each_call_sees_the_calls_writes():
    state = {"scale": 0}
    table = functools.lru_cache(lambda: state["scale"])

    @firstlight.compile
    def f(x):
        state["scale"] += 1
        return (x + 1) * table()

    for call in range(1, 25):
        table.cache_clear()
        before = kernel_replays(f)
        assert f(torch.tensor([float(call)])).item() == (call + 1) * call
    assert kernel_replays(f) > before
    assert reasons(f) == {"OPAQUE_CALL": "an lru_cache keeps losing this result"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "made_up_package").mkdir()
    (tmp_path / "made_up_package" / "__init__.py").touch()
    importlib.invalidate_caches()
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("made_up")]:
        del sys.modules[name]


def plain_import():
    import made_up_plugin

    return made_up_plugin


def from_package():
    from made_up_package import plugin

    return plugin


@pytest.mark.parametrize(
    ("load", "file"),
    [
        (plain_import, "made_up_plugin.py"),
        (from_package, "made_up_package/plugin.py"),
        (
            lambda: importlib.import_module(".plugin", "made_up_package"),
            "made_up_package/plugin.py",
        ),
    ],
)
def test_failed_import_replays_until_the_module_appears(folder, load, file):
    @firstlight.compile(fullgraph=True)
    def f(x):
        try:
            return x * load().SCALE
        except ImportError:
            return x + 1

    assert [f(torch.tensor([n + 1.0])).item() for n in range(3)] == [2, 3, 4]
    assert kernel_replays(f) == 2
    (folder / file).write_text("SCALE = 10")
    importlib.invalidate_caches()
    assert [f(torch.tensor([n + 1.0])).item() for n in range(3)] == [10, 20, 30]
    assert kernel_replays(f) == 4


def test_module_that_fails_runs_again_on_each_import(folder):
    (folder / "made_up_plugin.py").write_text(
        "import made_up_package\nmade_up_package.tries += 1\nimport made_up_dependency"
    )
    package = importlib.import_module("made_up_package")
    package.tries = 0

    @firstlight.compile
    def f(x):
        try:
            return x * plain_import().SCALE
        except ImportError:
            pass
        return x + 1

    assert [f(torch.tensor([n + 1.0])).item() for n in range(5)] == [2, 3, 4, 5, 6]
    assert package.tries == 5
    assert kernel_replays(f) > 0
    assert reasons(f) == {"OPAQUE_CALL": "an import raised ModuleNotFoundError"}


def batch():
    return [torch.randn(2) for _ in range(12)]


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize(
    "make",
    [
        set,
        frozenset,
        lambda tensors: {(t, 1) for t in tensors},
        lambda tensors: set(tensors[:8]) | set(tensors[4:]),
    ],
)
def test_set_of_tensors_has_eagers_order(make):
    def program(tensors):
        return torch.stack([(m[0] if type(m) is tuple else m) * 2 for m in make(tensors)])

    compiled, batches = firstlight.compile(program), [batch() for _ in range(3)]
    for tensors in batches:
        for _ in range(2):
            tensors[0].add_(1)
            assert torch.equal(compiled(tensors), program(tensors))
    assert kernel_replays(compiled) == 3


@pytest.mark.parametrize("kind", [set, frozenset])
def test_returned_set_is_filled_in_eagers_order(kind):
    compiled = firstlight.compile(lambda tensors: (tensors[0] * 2, kind(tensors)))
    for tensors in [batch() for _ in range(20)]:
        assert [*map(id, compiled(tensors)[1])] == [*map(id, kind(tensors))]
    assert kernel_replays(compiled) == 19


def test_order_of_a_set_of_new_tensors_is_found_natively():
    @firstlight.compile
    def f(x):
        members = {x + 1, x + 2, x + 3}
        return members, list(members)

    for _ in range(6):
        members, order = f(torch.randn(2))
        assert [*map(id, members)] == [*map(id, order)]
    assert "addresses of new objects" in reasons(f)["OPAQUE_OBJECT"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_hash_with_effects_runs_as_often_as_in_eager(is_nested):
    class Key:
        hashes = 0

        def __hash__(self):
            Key.hashes += 1
            return 1

        @property
        def scale(self):
            return table[self]

    key = Key()
    table = {key: 3}
    f = firstlight.compile(lambda x: (x + 1) * (key.scale if is_nested else table[key]))
    for call in range(5):
        Key.hashes = 0
        assert (f(torch.tensor([float(call)])).item(), Key.hashes) == (3 * call + 3, 1)
    assert kernel_replays(f) > 0
    assert reasons(f) == {"HIDDEN_CALLBACK": "a key's __hash__ or __eq__ has effects"}


@pytest.mark.parametrize("is_cache", [False, True])
def test_equality_with_effects_runs_as_often_as_in_eager(is_cache):
    log = []

    class Key(tuple):
        __hash__ = tuple.__hash__

        def __eq__(self, other):
            log.append("compared")
            return True

    find = functools.cache(lambda key: 3) if is_cache else {Key(): 3}.get
    key, _ = Key(), find(Key())
    f = firstlight.compile(lambda x: (x + 1) * find(key))
    for call in range(5):
        log.clear()
        assert (f(torch.tensor([float(call)])).item(), log) == (3 * call + 3, ["compared"])
    assert kernel_replays(f) > 0
    assert reasons(f) == {"HIDDEN_CALLBACK": "a key's __hash__ or __eq__ has effects"}


def test_hash_that_is_cached_on_first_use_replays():
    class Key:
        cached = None

        def __hash__(self):
            if self.cached is None:
                self.cached = 7
            return self.cached

    f = firstlight.compile(lambda x: x * len({Key(): 1, Key(): 2}), fullgraph=True)
    assert [f(torch.tensor([n + 1.0])).item() for n in range(3)] == [2, 4, 6]
    assert kernel_replays(f) == 2


def test_bound_methods_of_c_types():
    class Quiet(list):
        def append(self, item):
            raise AssertionError("the list's own method was asked for")

    pattern, items = re.compile("a+"), Quiet()
    stored = [pattern.match, pattern.search, pattern.fullmatch, pattern.findall, "a".__eq__]

    @firstlight.compile(fullgraph=True)
    def f(x, text):
        return x * sum(bool(m(text)) for m in stored), pattern.split, super(Quiet, items).append

    for n in range(3):
        y, split, append = f(torch.tensor([float(n)]), "aab")
        append(n)
        assert (y.item(), split("bab")) == (3 * n, ["b", "b"])
    assert (items, kernel_replays(f)) == ([0, 1, 2], 2)


def test_result_holds_the_very_constants_that_it_was_given():
    f = firstlight.compile(lambda x, text, pair, box: (x + 1, text, pair, pair[0], [*box]))
    for _ in range(3):
        text, pair, box = "ab".upper(), ("cd".upper(), 1), [float("0.5"), int("1000")]
        result = f(torch.randn(2), text, pair, box)
        assert [*map(id, (*result[1:4], *result[4]))] == [*map(id, (text, pair, pair[0], *box))]
    assert kernel_replays(f) == 2


def test_threads_lose_no_update_of_a_modules_counters():
    class Served(torch.nn.Linear):
        calls, total = 0, 0.0

        def forward(self, x):
            y = super().forward(x).tanh()
            largest = x.max().item()
            self.calls += 1
            self.total += largest
            return y, self.calls

    model, tickets = Served(128, 128).requires_grad_(False), []
    compiled = firstlight.compile(model)

    def serve(calls):
        tickets.extend([compiled(torch.full((128, 128), n % 2 + 1.0))[1] for n in range(calls)])

    serve(4)
    before, threads = (
        kernel_replays(compiled),
        [threading.Thread(target=serve, args=(50,)) for _ in range(4)],
    )
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (model.calls, model.total, sorted(tickets)) == (204, 306.0, [*range(1, 205)])
    assert kernel_replays(compiled) > before + 100
