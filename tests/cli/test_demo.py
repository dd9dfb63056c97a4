import re

from public import python

from firstlight.cli import demo
from firstlight.cli.main import main


def test_it_compiles_checks_and_times_a_model(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert demo.MODEL in output and "3 of 3 new inputs replayed" in output
    assert re.search(r"compile +\d+\.\d+ s", output) and re.search(r"speed .*\dx", output)


def test_with_no_network_it_says_so_and_uses_its_own_model(tmp_path):
    output = python("-m", "firstlight", "demo", HF_HOME=tmp_path, HF_HUB_OFFLINE=1).stdout
    assert "cannot be downloaded" in output and "built-in transformer" in output
    assert "3 of 3 new inputs replayed" in output


def test_it_fails_if_nothing_was_compiled(monkeypatch, capsys):
    monkeypatch.setenv("FIRSTLIGHT_DISABLE", "1")
    assert main(["demo", "--built-in"]) == 1
    assert "FAILED" in capsys.readouterr().out
