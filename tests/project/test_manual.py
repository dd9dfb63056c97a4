"""The manual's examples run, and its tables and links keep up with the code."""

import dataclasses
import inspect
import re
import shlex
import time

import pytest
import torch
from public import ROOT, firstlight_command, python, write

import firstlight
from firstlight.diagnostics import Reason

DOCS = ROOT / "docs"
RUNNABLE = ["api", "from-torch-compile", "troubleshooting", "contributing", "training", "sizes"]
ROWS = re.findall(r"(?m)^\| `[A-Z_]+` \|.*", (DOCS / "troubleshooting.md").read_text())
REASONS = {row.split("|")[1].strip(" `"): row.split("|")[3].strip(" `") for row in ROWS}


def blocks(page, language):
    found = re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())
    assert found
    return "".join(found)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *[DOCS / f"{name}.md" for name in RUNNABLE]], ids=lambda p: p.stem
)
def test_the_python_of_a_page_runs_from_top_to_bottom(page, tmp_path):
    done = python(write(tmp_path / "page.py", blocks(page, "python")))
    assert "FallbackWarning" not in done.stderr


@pytest.mark.parametrize("line", blocks(DOCS / "commands.md", "sh").splitlines())
def test_a_command(line, tmp_path):
    write(tmp_path / "train.py", blocks(DOCS / "commands.md", "python"))
    program, *args = shlex.split(line)
    done = firstlight_command(*args, cwd=tmp_path)
    assert program == "firstlight"
    assert "train" not in line or re.search("replays( checked)? 8", done.stderr)


def test_every_reason_code_is_listed():
    assert list(REASONS) == [reason.name for reason in Reason]


@pytest.mark.parametrize(("code", "example"), [row for row in REASONS.items() if row[1]])
def test_the_example_of_a_reason_code_gives_it(code, example):
    function = eval(f"lambda x: ({example})", {"torch": torch, "time": time})
    with torch.enable_grad(), pytest.raises(firstlight.CaptureError) as caught:
        firstlight.compile(function, fullgraph=True)(torch.ones(3))
    assert caught.value.reason == code


def test_every_public_name_and_log_topic_is_in_the_reference():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    names = {
        *firstlight.__all__,
        *dataclasses.asdict(firstlight.stats()),
        *list(inspect.signature(firstlight.compile).parameters)[1:-1],
        *re.findall(r'\blog\("(\w+)"', source),
        *re.findall(r'"(FIRSTLIGHT_\w+)"', source),
    }
    assert names <= set(re.findall(r"`(\w+)", (DOCS / "api.md").read_text()))


@pytest.mark.parametrize("page", [ROOT / "README.md", *DOCS.glob("*.md")], ids=lambda p: p.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
