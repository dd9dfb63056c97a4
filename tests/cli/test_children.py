"""`firstlight run` reaches the Python processes that a script starts."""

import os
import tempfile
import venv

import pytest
from public import firstlight_command, python, write

WORK = """
    import multiprocessing, os, subprocess, sys

    def work(_=None):
        import torch

        wave = torch.compile(lambda x: x.sin() * 2)
        for _ in range(3):
            x = torch.randn(9)
            torch.testing.assert_close(wave(x), x.sin() * 2)

    def start(method):
        child = multiprocessing.get_context(method).Process(target=work)
        child.start()
        child.join()
        assert child.exitcode == 0

    def pool(method):
        with multiprocessing.get_context(method).Pool(1) as workers:  # which it then kills
            workers.map(work, [0])

    def grandchild():
        code = "import subprocess, sys; subprocess.run([sys.executable, 'script.py', 'work()'])"
        subprocess.run([sys.executable, "-c", code], check=True)

    if __name__ == "__main__":
        exec(sys.argv[1])
"""


def last_line(tmp_path, *args):
    write(tmp_path / "script.py", WORK)
    with tempfile.TemporaryDirectory() as temporary:  # The path of a socket must be short.
        done = firstlight_command("run", *args, cwd=tmp_path, TMPDIR=temporary)
        assert not [name for name in os.listdir(temporary) if "torch" not in name]
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize("code", ["start('forkserver')", "pool('spawn')", "grandchild()"])
def test_a_child_is_routed_and_counted(tmp_path, code):
    line = last_line(tmp_path, "script.py", code)
    assert "calls 3, captures 1, replays 2, eager calls 0; kernels built 1," in line


def test_a_fork_counts_only_its_own_work(tmp_path):
    assert "calls 6, " in last_line(tmp_path, "script.py", "work(); pool('fork')")


def test_torchrun(tmp_path):
    args = "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=0"
    line = last_line(tmp_path, "-m", "torch.distributed.run", *args, "script.py", "work()")
    assert "calls 6, captures 2, replays 4," in line


SHOW = """
    import subprocess, sys

    code = "import sys; print(sys.path, getattr(sys, 'customized', 0)); "
    code += "[print(name) for name in sorted(sys.modules)]"
    subprocess.run([sys.argv[1], "-c", code], check=True)
"""


@pytest.mark.parametrize("is_customized", [False, True])
@pytest.mark.parametrize("is_ours", [False, True])
def test_a_child_without_torch_starts_as_usual(tmp_path, is_customized, is_ours):
    (site := tmp_path / "site").mkdir()
    if is_customized:
        write(site / "sitecustomize.py", "import sys; sys.customized = sys.modules[__name__]")
    child = python("-c", "import sys; print(end=sys.executable)").stdout
    if not is_ours:
        venv.create(tmp_path / "other", symlinks=True)
        child = tmp_path / "other" / "bin" / "python"
    path = os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))
    args = write(tmp_path / "script.py", SHOW), child
    expected = python(*args, PYTHONPATH=path).stdout.splitlines()
    done = firstlight_command("run", *args, PYTHONPATH=path)
    added = {"firstlight_imports", "__future__"} - set(expected) if is_ours else set()
    assert [line for line in done.stdout.splitlines() if line not in added] == expected
    assert done.stderr == "firstlight: no compiled callable was called\n"
