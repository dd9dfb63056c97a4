"""The manual's examples run, and its tables, links and paths keep up with the code."""

import dataclasses
import inspect
import re
import shlex
import time
import tomllib

import pytest
import torch
from public import ROOT, firstlight_command, python, write

import firstlight
from firstlight.diagnostics import Reason

DOCS = ROOT / "docs"
SOURCE = ROOT / "src" / "firstlight"
INTERNALS = [DOCS / "contributing.md", *sorted(DOCS.glob("internals/*.md"))]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
# These look like paths of the project, but are the reader's own files, or a model's name.
NOT_IN_THE_REPOSITORY = ("train.py", "script.py", ".venv/", "~/", "sentence-transformers/")
RUNNABLE = ["api", "from-torch-compile", "troubleshooting", "contributing", "training", "sizes"]
RUNNABLE += ["serving"]
ROWS = re.findall(r"(?m)^\| `[A-Z_]+` \|.*", (DOCS / "troubleshooting.md").read_text())
REASONS = {row.split("|")[1].strip(" `"): row.split("|")[3].strip(" `") for row in ROWS}


def blocks(page, language):
    found = re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())
    assert found
    return "".join(found)


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def quoted(page):
    """What a page has in backticks, and its shell commands."""
    commands = re.findall(r"(?s)```sh\n(.*?)```", page.read_text())
    return [*re.findall(r"`([^`]+)`", prose(page)), *commands]


def python_in(*folders):
    return "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))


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
    source = python_in(SOURCE)
    names = {
        *firstlight.__all__,
        *dataclasses.asdict(firstlight.stats()),
        *list(inspect.signature(firstlight.compile).parameters)[1:-1],
        *re.findall(r'\blog\("(\w+)"', source),
        *re.findall(r'"(FIRSTLIGHT_\w+)"', source),
    }
    assert names <= set(re.findall(r"`(\w+)", (DOCS / "api.md").read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page_with_the_internals_last():
    rows = re.findall(r"(?m)^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text())
    listed = [ROOT / path for path in rows]
    assert sorted(listed) == sorted(PAGES[1:])
    assert set(listed[-len(INTERNALS) :]) == set(INTERNALS)


def test_the_paths_and_modules_that_the_manual_names_exist():
    text = "\n".join(span for page in PAGES for span in quoted(page))
    paths = {
        word for word in text.split() if re.fullmatch(r"[\w.~-]+(/[\w./-]*|\.py|\.toml)", word)
    }
    paths |= {
        f"tests/{name.replace('.', '/')}.py" for name in re.findall(r"-m (?!torch)(\w+\.\S+)", text)
    }
    paths |= {f"tests/sweeps/{name}.py" for name in re.findall(r"scripts/sweep ([a-z_]+)", text)}
    missing = {path for path in paths if not ((ROOT / path).exists() or (SOURCE / path).exists())}
    assert "runtime/dispatch.py" in paths
    assert {path for path in missing if not path.startswith(NOT_IN_THE_REPOSITORY)} == set()


def test_the_names_in_the_internals_are_in_the_code_or_in_torch():
    names = {span for page in INTERNALS for span in quoted(page) if span.isidentifier()}
    assert "Backend" in names
    words = re.findall(r"\w+", python_in(SOURCE, ROOT / "tests"))
    assert names - {*words, *dir(torch), *dir(torch.nn)} == set()


def test_the_architecture_has_every_layer_in_the_order_of_the_import_contract():
    headings = re.findall(r"(?m)^## .*", (DOCS / "internals/architecture.md").read_text())
    sections = re.findall(r"`(\w+)", "".join(headings))
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    contract = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    depths = {name: i for i, layer in enumerate(contract) for name in re.findall(r"\w+", layer)}
    assert sorted(sections) == sorted(depths)
    assert sections == sorted(sections, key=depths.get)
