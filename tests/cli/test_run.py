"""`firstlight run` runs a script as Python does."""

import pytest
from public import firstlight_command, python, write

from firstlight.cli.main import main

COMPILES = """
    import os, sys
    assert "torch" not in sys.modules
    os.environ["OMP_NUM_THREADS"] = "1"
    from torch import compile
    import torch
    from neighbour import wave

    torch.manual_seed(0)
    function, module = compile(wave), torch.nn.Linear(3, 1)
    module.compile()
    for _ in range(3):
        print(f"{module(function(torch.randn(3))).item():.4f}", torch.get_num_threads())
    sys.exit(7)
"""


def test_it_routes_a_script_and_ends_with_a_summary(tmp_path):
    script = write(tmp_path / "script.py", COMPILES)
    write(tmp_path / "neighbour.py", "wave = lambda x: x.sin() * 2")
    expected = python(script, status=7, TORCHDYNAMO_DISABLE=1)
    done = firstlight_command("run", script, status=7)
    assert done.stdout == expected.stdout
    assert done.stderr.startswith("firstlight: calls 6, captures 2, replays 4, eager calls 0;")


def test_a_script_that_imports_firstlight_before_torch(tmp_path):
    source = "import firstlight; f = firstlight.compile(abs); import torch; x = torch.ones(1)\n"
    source += "g = torch.compile(abs); f(x), f(x), g(x), g(x)"
    done = firstlight_command("run", write(tmp_path / "s.py", source))
    assert "calls 4, captures 1, replays 3," in done.stderr


@pytest.mark.parametrize("form", [["script.py"], ["-m", "script"]])
@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("sys.exit()", 0), ("sys.exit(3)", 3), ("sys.exit('no data')", 1)],
)
def test_arguments_output_and_status_are_the_scripts(tmp_path, form, ending, status):
    source = f"import sys; print(__name__, sys.argv, sys.path[0]); {ending}"
    write(tmp_path / "script.py", source)
    args = [*form, "--", "-m", "--help", "--out", "two words"]
    expected = python(*args, cwd=tmp_path, status=status)
    done = firstlight_command("run", *args, cwd=tmp_path, status=status)
    assert done.stdout == expected.stdout
    assert done.stderr == expected.stderr + "firstlight: no compiled callable was called\n"


@pytest.mark.parametrize("source", ["def f():\n    1 / 0\nf()", "def (:"])
def test_a_traceback_is_pythons(tmp_path, source):
    script = write(tmp_path / "script.py", source)
    expected = python(script, status=1).stderr
    assert firstlight_command("run", script, status=1).stderr.startswith(expected)


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["run", "absent.py"], "cannot read the script 'absent.py'"),
        (["check", "."], "cannot read the script '.'"),
        (["profile", "absent.py"], "absent.py"),
        (["run", "-m", "absent.module"], "cannot find the module 'absent.module'"),
        (["run"], "name the script"),
        (["run", "--fast", "script.py"], "--fast"),
        (["profile", "--out", "script.py/folder", "script.py"], "is not a writable folder"),
        (["cache", "burn"], "burn"),
        (["walk"], "walk"),
        ([], "COMMAND"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, args, named):
    write(tmp_path / "script.py", "print('ran')")
    done = firstlight_command(*args, cwd=tmp_path, status=2)
    assert named in done.stderr and done.stderr.count("\n") == 1 and not done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


def test_help_lists_the_commands(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    assert {"run", "check", "profile", "cache", "demo"} <= set(capsys.readouterr().out.split())
