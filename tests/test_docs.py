"""The manual's examples run, its links lead somewhere, and it explains every logged key."""

import re
import shlex
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stro.agent.update import Update
from stro.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)


def test_the_tutorial_runs_from_top_to_bottom(tmp_path, monkeypatch):
    """The commands run in this process. Only the comparison is cut short."""
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    printed = []
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text(encoding="utf-8"), re.M | re.S):
        if saved := re.match(r"# Save as (\S+)", text):
            (tmp_path / saved[1]).write_text(text)
        elif language == "python":
            exec(compile(text, TUTORIAL.name, "exec"), {"__name__": "example"})
        else:
            for program, *words in map(shlex.split, text.splitlines()):
                brief = ["--seeds", "1", "--steps", "256", "--jobs", "1"] * (words[0] == "compare")
                result = CliRunner().invoke(app, [*words, *brief], catch_exceptions=False)
                assert (program, result.exit_code) == ("stro", 0), result.output
                printed.append(result.output)
    calm, unprepared, tuned = map(float, re.findall(r"return (\S+) ±", "".join(printed)))
    assert min(calm, tuned) > unprepared and "success rate" in printed[1] and (tmp_path / "study/report.html").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_logged_key_is_explained():
    page = (ROOT / "docs/algorithm.md").read_text(encoding="utf-8")
    assert [field.name for field in fields(Update) if f"`{field.name}`" not in page] == []
