"""The benchmark harness runs, and writes its tables. No time is asserted."""

import json
import shutil

from public import ROOT, python


def test_it_measures_a_workload_and_rewrites_only_the_tables(tmp_path):
    for name in ("benchmarks", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.json"))
    shutil.copy(ROOT / "README.md", tmp_path)
    # The peer cannot even import in this time, which tests the timeout.
    options = ("--timeout", "0.01", "--no-warm")
    python(tmp_path / "benchmarks/run.py", "mlp_training", "experts", *options)

    results = json.loads((tmp_path / "benchmarks/results.json").read_text())
    figures = results["workloads"]["mlp_training"]
    assert figures["inductor"] == {"timeout": 0.01}
    assert 0 < figures["firstlight"]["error"] < 1e-4 and figures["firstlight"]["unfinished"] == 0
    changing = results["workloads"]["experts"]["firstlight"]
    assert changing["error"] < 1e-4 and changing["unfinished"] == 0 < changing["captures"] <= 6
    assert "firstlight" in (tmp_path / "docs/compile-time.svg").read_text()
    for page in ("README.md", "docs/performance.md"):
        old, new = ((root / page).read_text().split("measured -->") for root in (ROOT, tmp_path))
        assert new[::2] == old[::2]
        assert "MLP of 8 layers" in new[1] and results["machine"] in new[1]
        assert "8 experts" in new[1] and "BERT" not in new[1]
