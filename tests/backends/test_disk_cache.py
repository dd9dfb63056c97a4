"""The disk cache saves building, and whatever happens to it, results stay right."""

import concurrent.futures
import errno
import gc
import json
import os
import pathlib
import struct

import pytest
import torch
from public import assert_replays, counting, python, write

import firstlight
from firstlight.backends import disk_cache
from firstlight.backends.cpu import jit
from firstlight.cli.main import main

PROGRAM = """
    import json, torch, firstlight
    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
    compiled = firstlight.compile(layer, fullgraph=True)
    for _ in range(3):
        x = torch.randn(5, 2, 16, requires_grad=True)
        ours, eager = [torch.autograd.grad(f(x).sin().sum(), x)[0] for f in (compiled, layer)]
        assert torch.allclose(ours, eager, atol=1e-5)
    print(json.dumps(vars(firstlight.stats())))
"""


def fn(x):
    return (x * 0.4375).erf()


def built_and_loaded():
    """Compiles `fn` as if for the first time in this process."""
    firstlight.reset()
    gc.collect()
    with counting() as counts:
        assert_replays(firstlight.compile(fn, fullgraph=True), fn)
    return counts.kernels_built, counts.kernels_loaded


def files():
    return [path for path in disk_cache.directory().rglob("*") if path.is_file()]


def test_processes_share_it_at_once_and_a_later_one_builds_nothing(tmp_path):
    program = write(tmp_path / "program.py", PROGRAM)

    def run(seed):
        return json.loads(python(program, PYTHONHASHSEED=seed).stdout)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        first = list(pool.map(run, range(8)))
    later = run(8)
    assert any(stats["kernels_built"] for stats in first)
    assert later["kernels_built"] == 0 and later["kernels_loaded"] > 0
    assert {stats["replays"] for stats in (*first, later)} == {later["replays"]} != {0}
    assert not [path for path in files() if path.suffix], "a temporary file was left"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
        lambda data: data + b"\0",
    ],
    ids=["empty", "truncated", "one bit", "longer"],
)
def test_a_damaged_entry_is_rebuilt(damage):
    assert (built_and_loaded(), built_and_loaded()) == ((1, 0), (0, 1))
    for path in files():
        path.write_bytes(damage(path.read_bytes()))
    assert (built_and_loaded(), built_and_loaded()) == ((1, 0), (0, 1))


def test_an_entry_under_another_name_is_not_loaded():
    keys = disk_cache.key_of("one"), disk_cache.key_of("other")
    for key in keys:
        disk_cache.store(key, key.encode())
    one, other = (disk_cache.directory() / key[0] / key for key in keys)
    other.write_bytes(one.read_bytes())
    assert [disk_cache.load(key) for key in keys] == [keys[0].encode(), None]


def test_code_for_another_cpu_or_llvm_is_not_loaded(monkeypatch):
    assert built_and_loaded() == (1, 0)
    host = jit.host_target()
    monkeypatch.setattr(jit, "host_target", lambda: host._replace(cpu="generic"))
    assert built_and_loaded() == (1, 0)
    monkeypatch.setattr("llvmlite.binding.llvm_version_info", (1, 0, 0))
    assert (built_and_loaded(), built_and_loaded()) == ((1, 0), (0, 1))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_writes_costs_only_the_rebuild(monkeypatch, code):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pathlib.Path, "write_bytes", write_half)
    assert (built_and_loaded(), built_and_loaded(), files()) == ((1, 0), (1, 0), [])


def test_a_file_in_the_place_of_the_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("FIRSTLIGHT_CACHE_DIR", str(write(tmp_path / "file", "mine")))
    assert built_and_loaded() == (1, 0)
    assert (tmp_path / "file").read_text() == "mine"


def test_it_is_private_and_not_trusted_once_others_can_write_to_it():
    built_and_loaded()
    assert disk_cache.directory().stat().st_mode & 0o777 == 0o700
    disk_cache.directory().chmod(0o777)
    with pytest.warns(firstlight.FallbackWarning, match="other users can write"):
        assert built_and_loaded() == (1, 0)


def test_it_is_bounded_and_keeps_what_was_used_last(monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 16 * 3500)
    keys = [f"a{number}" for number in range(4)]
    for age, key in enumerate(keys[:3]):
        disk_cache.store(key, bytes(1000))
        os.utime(disk_cache.directory() / "a" / key, (age, age))
    disk_cache.load(keys[0])
    disk_cache.store(keys[3], bytes(1000))
    assert [disk_cache.load(key) is not None for key in keys] == [True, False, True, True]


def test_info_and_clear(capsys):
    assert main(["cache", "info"]) == main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.count(" 0 entries") == 2
    disk_cache.store("a1", bytes(1 << 20))
    neighbour = write(disk_cache.directory().parent / "notes.txt", "not ours")
    main(["cache", "info"])
    assert f"{disk_cache.directory()}: 1 entry, 1.00 MiB" in capsys.readouterr().out
    main(["cache", "clear"])
    assert files() == [] and neighbour.exists()


def test_a_log_of_the_assembly_does_not_depend_on_it(monkeypatch, capsys):
    built_and_loaded()
    monkeypatch.setenv("FIRSTLIGHT_LOG", "asm")
    built_and_loaded()
    assert "kernel0:" in capsys.readouterr().err


def test_no_home_costs_only_the_cache(monkeypatch, capsys, tmp_path):
    for name in ("HOME", "XDG_CACHE_HOME", "FIRSTLIGHT_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert (built_and_loaded(), built_and_loaded()) == ((1, 0), (1, 0))
    assert not list(tmp_path.iterdir())
    assert main(["cache", "info"]) == main(["cache", "clear"]) == 2
    assert capsys.readouterr().err.count("no home folder") == 2


def test_a_relative_place_in_a_working_folder_that_is_gone(monkeypatch, tmp_path):
    monkeypatch.setenv("FIRSTLIGHT_CACHE_DIR", "cache")
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert built_and_loaded() == (1, 0)


SECRET = 73519.25


class Holder:
    number = 0.0


@firstlight.disable
def keep_natively(x):
    Holder.number = x.max().item()


def across_a_graph_break(x):
    number = x.max().item()
    print(end="")
    return x / number


def stored_at_a_graph_break(x):
    keep_natively(x)
    return x / Holder.number


def stored_for_the_next_call(x):
    result = torch.nn.functional.leaky_relu(x.neg(), Holder.number)
    Holder.number = x.max().item()
    return result


def has_secret_on_disk():
    stored = b"".join(path.read_bytes() for path in files())
    forms = [struct.pack(code, sign * SECRET) for code in "fd" for sign in (1, -1)]
    forms += [struct.pack("i", sign * int(SECRET)) for sign in (1, -1)]
    return any(form in stored for form in forms)


def train(program, calls):
    compiled, Holder.number = firstlight.compile(program), 0.0
    for other in range(calls):
        x = torch.tensor([SECRET, other], requires_grad=True)
        compiled(x).sum().backward()
    return firstlight.explain(compiled).graphs[-1]


def test_a_constant_of_the_code_is_on_disk():
    train(lambda x: x / SECRET, calls=2)
    assert has_secret_on_disk()


READERS = {
    "item": lambda x: x / x.max().item(),
    "item as an option": lambda x: torch.nn.functional.leaky_relu(-x, x.max().item()),
    "item in a new tensor": lambda x: x / torch.tensor(x.max().item()),
    "item as a fill": lambda x: x / torch.full((2,), x.max().item()),
    "int": lambda x: x * (x.long() - int(x.max())),
    "tolist": lambda x: x / x[:1].tolist()[0],
    "tensors in a list": lambda x: x / torch.tensor([x.detach().max()]),
    "numpy": lambda x: x / float(x.detach().numpy().max()),
    "across a graph break": across_a_graph_break,
    "stored at a graph break": stored_at_a_graph_break,
    "stored for the next call": stored_for_the_next_call,
}


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize("reader", READERS)
def test_no_number_from_a_tensor_is_on_disk(reader):
    firstlight.reset()
    gc.collect()
    graph = train(READERS[reader], calls=4)
    assert graph.kernels and graph.replays
    assert not has_secret_on_disk()


def test_nor_is_one_that_a_call_which_could_not_capture_has_kept():
    def calibrated(x):
        if not scales:
            scales.append(x.max().item())
        return torch.nn.functional.leaky_relu(-x, scales[0])

    scales, compiled = [], firstlight.compile(calibrated)
    with torch.compiler.set_stance("eager_on_recompile"):
        compiled(torch.tensor([SECRET]))
    assert_replays(compiled, calibrated)
    assert not has_secret_on_disk()


def test_nor_is_one_that_a_first_step_keeps_as_state():
    def step():
        for tensor in tensors:
            if tensor not in state:
                state[tensor] = {"scale": tensor.max().item()}
            tensor.div_(state[tensor]["scale"])

    tensors, state = [torch.full((3,), SECRET) for _ in range(40)], {}
    compiled = firstlight.compile(step)
    with counting() as counts:
        compiled(), compiled(), compiled()
    assert counts.kernels_built and counts.replays == 1
    assert not has_secret_on_disk()


@pytest.mark.parametrize(
    "program",
    [lambda x: x.erf() if (x < 9).all() else x, lambda x: x.erf() * x.sum().item()],
    ids=["a branch", "a float that varies"],
)
def test_a_call_that_keeps_no_number_from_a_tensor_starts_warm(program):
    for is_warm in (False, True):
        firstlight.reset()
        gc.collect()
        with counting() as counts:
            assert_replays(firstlight.compile(program, fullgraph=True), program)
        assert (bool(counts.kernels_built), bool(counts.kernels_loaded)) == (not is_warm, is_warm)
