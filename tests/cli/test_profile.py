"""`firstlight profile`, its three files in a browser, and kernels in torch's profiler."""

import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import torch
from public import assert_replays, firstlight_command, write

import firstlight

HOSTILE = "</svg><img src=x onerror=\"document.title='run'\">&\x01"
SCRIPT = f"""
    import os, torch

    def layer(x, weight):
        return (x @ weight).tanh().sum()  # </td><script>document.title = 'run'</script>

    def main():
        layer.__qualname__ = {HOSTILE!r}
        compiled, noisy = torch.compile(layer), torch.compile(lambda x: print(end=""))
        weight = torch.randn(16, 16, requires_grad=True)
        for rows in (4, 4, 4, 6, 6):
            compiled(torch.randn(rows, 16), weight).backward()
            noisy(weight)

    main()
    os.chdir("..")
    raise ValueError("the script fails at its end")
"""
PROBE = """<script>
document.querySelectorAll("details").forEach(details => details.open = true);
const width = element => element.getBoundingClientRect().width;
const cells = selector => [...document.querySelectorAll(selector)].map(cell => cell.innerText);
document.body.dataset.seen = JSON.stringify({
  title: document.title,
  text: document.body.innerText,
  injected: document.querySelectorAll("img, script").length - 1,
  overflows: document.documentElement.scrollWidth > innerWidth,
  rootShare: width(document.querySelector("svg rect")) / width(document.querySelector("svg")),
  phases: cells("#phases tbody td:nth-child(2)"),
  total: cells("#phases tfoot td:nth-child(2)")[0],
});
</script>"""
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("profile")
    write(root / "script.py", SCRIPT)
    options = {"cwd": root, "status": 1, "FIRSTLIGHT_CACHE_DIR": root / "cache"}
    done = firstlight_command("profile", "--out", "a/b", "script.py", **options)
    assert "the script fails at its end" in done.stderr
    return root / "a" / "b"


def test_the_trace_and_the_flame_graph_agree_on_the_whole(folder):
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    assert {"capture", "partition", "fuse", "llvm"} <= {event["name"] for event in events}
    whole = end = 0.0
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        assert event["ph"] == "X" and event["dur"] >= 0 and {"pid", "tid"} <= set(event)
        if event["ts"] >= end:
            whole, end = whole + event["dur"], event["ts"] + event["dur"]
        assert event["ts"] + event["dur"] <= end + 0.01, "spans must nest"

    titles = [t.text for t in ElementTree.parse(folder / "flame.svg").findall(".//{*}title")]
    milliseconds = float(re.fullmatch(r"all compiles: (.*) ms", titles[0])[1].replace(",", ""))
    assert milliseconds == pytest.approx(whole / 1000, abs=0.06)
    assert any(title.startswith(HOSTILE[:-1]) for title in titles)


def test_the_report_needs_no_network(folder):
    text = (folder / "report.html").read_text()
    assert set(re.findall(r"https?://[^\"]*", text)) == {"http://www.w3.org/2000/svg"}


def in_browser(path, tmp_path):
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--disable-quic"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *flags, f"--user-data-dir={tmp_path / 'browser'}", "--dump-dom"]
    done = subprocess.run([*command, path.as_uri()], capture_output=True, text=True, timeout=120)
    return done.stdout


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_the_page_and_the_picture_in_a_browser(folder, tmp_path):
    probed = write(tmp_path / "probed.html", (folder / "report.html").read_text() + PROBE)
    seen = json.loads(
        html.unescape(re.search('data-seen="(.*?)"', in_browser(probed, tmp_path))[1])
    )
    assert (seen["title"], seen["injected"], seen["overflows"]) == (
        "firstlight: script.py",
        0,
        False,
    )
    assert seen["rootShare"] == pytest.approx(1, abs=0.01)
    *phases, total = (float(text.replace(",", "")) for text in (*seen["phases"], seen["total"]))
    assert sum(phases) == pytest.approx(total, abs=0.005 * (len(phases) + 1))
    for fact in (
        HOSTILE[:-1],
        "# </td><script>document.title = 'run'</script>",
        "script.py:4",
        "captured because",
        "fix: Nothing is needed unless dynamic=False",
        "[OPAQUE_CALL]",
        "fix: Print or log",
        "of tensor work ran compiled",
    ):
        assert fact in seen["text"]
    assert re.search(r"kernel\d+\[.*tanh.*\]\tforward\t\d+\.\d+", seen["text"])

    picture = in_browser(folder / "flame.svg", tmp_path)
    assert "all compiles" in picture and "parsererror" not in picture and "<img" not in picture


def test_a_script_that_compiles_nothing_gets_a_profile_too(tmp_path):
    firstlight_command("profile", write(tmp_path / "script.py", "pass"), cwd=tmp_path)
    assert "Nothing was compiled" in (tmp_path / "firstlight-profile/report.html").read_text()


def gathered(x):
    return x.exp()[x.argmax(1)].cumsum(0) + (x < 1)


def test_explain_has_the_same_facts_for_a_terminal_and_a_notebook():
    compiled = firstlight.compile(gathered)
    assert_replays(compiled, gathered, (4, 4))
    explanation = firstlight.explain(compiled)
    for text in (repr(explanation), html.unescape(explanation._repr_html_())):
        assert "gathered: 1 graph" in text and "x.exp()[x.argmax(1)]" in text and "kernel0[" in text
    assert "(x < 1)" not in explanation._repr_html_()


def test_kernels_appear_by_name_in_torchs_profiler():
    compiled = firstlight.compile(gathered, fullgraph=True)
    assert_replays(compiled, gathered, (4, 4))
    with torch.profiler.profile() as profiler:
        assert_replays(compiled, gathered, (4, 4))
    names = {f"firstlight::{k.name}" for k in firstlight.explain(compiled).graphs[0].kernel_list}
    assert names and names == {e.name for e in profiler.events() if "firstlight" in e.name}


def test_a_bad_index_raises_under_the_profiler_too():
    compiled = firstlight.compile(lambda x, index: x.exp()[index])
    for _ in range(2):
        compiled(torch.randn(4), torch.tensor([1, 2]))
    with torch.profiler.profile(), pytest.raises(IndexError):
        compiled(torch.randn(4), torch.tensor([1, 4]))
