"""Runs the distributed scenarios in two real processes, over gloo on loopback."""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest
from capture.distributed.scenarios import RANKS, SCENARIOS
from public import ROOT, python

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    """Return each rank's verdict on each scenario, and its output."""
    folder = tmp_path_factory.mktemp("ranks")
    path = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = os.environ | LOOPBACK | {"PYTHONPATH": path, "FIRSTLIGHT_CACHE_DIR": str(folder)}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(RANKS):
            log = stack.enter_context(open(folder / f"{rank}.log", "w"))
            command = [sys.executable, "-m", "capture.distributed.scenarios", folder, str(rank)]
            ranks.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
            stack.callback(ranks[-1].kill)
        for process in ranks:
            process.wait(400)
    logs = "".join((folder / f"{rank}.log").read_text() for rank in range(RANKS))
    assert all((folder / f"{rank}.json").exists() for rank in range(RANKS)), logs
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)], logs


@pytest.mark.parametrize("name", SCENARIOS)
def test_each_rank_gets_eagers_results_from_graphs(name, verdicts):
    by_rank, logs = verdicts
    for found in by_rank:
        assert found.get(name) == "as eager", found.get(name, logs)


def test_torchrun_starts_the_example():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    example = ROOT / "examples" / "data_parallel.py"
    done = python(*launcher, "--nproc-per-node=2", example, **LOOPBACK)
    reports = re.findall(r"loss ([\d.]+) -> ([\d.]+), (\d+) replays, 0 eager calls", done.stdout)
    assert len(reports) == 2, done.stdout
    assert all(float(last) < float(first) / 2 and int(n) > 100 for first, last, n in reports)
