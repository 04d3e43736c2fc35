"""The examples of the README and the API page run, and the docs name only what exists."""

import inspect
import re
from pathlib import Path

import pytest
from doc_examples import run_examples

from yolo_fast import ops

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_readme_example():
    variables = run_examples("../README.md")
    assert variables["pred"].grad.any()
    assert variables["counts"].all()


def test_api_examples():
    variables = run_examples("api.md")
    assert set(variables["terms"]) == {"box", "objectness", "class", "dropped"}
    assert len(variables["images"]) == 2
    assert variables["own_loss"] > 0
    assert variables["masks"].shape == (2, 10, 320, 416)


def test_api_page_gives_the_signatures():
    listed = dict(re.findall(r"^\| `(\w+)\((.*)\)` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
    assert set(listed) == set(ops.__all__)
    for name, text in listed.items():
        names = [part.split("=")[0] for part in text.split(", ") if not part.startswith("*")]
        assert names == list(inspect.signature(getattr(ops, name)).parameters)[: len(names)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^#):]+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
