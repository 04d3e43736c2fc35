"""The docs' tables and charts are those of the committed results, and a run changes only its own cases."""

import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def publish(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("publish")


@pytest.fixture
def case(publish):
    def make(name, file="a.py", **seconds):
        figures = {contender: {"seconds": time} for contender, time in seconds.items()}
        return publish.results.Case(name, "cpu", figures, False, file, "a CPU", {"torch": "2"}, "2026-01-02")

    return make


def test_the_docs_are_in_step_with_the_results(publish):
    assert publish.publish(ROOT, publish.results.load(), write=False) == [], "run benchmarks/publish.py"


def test_every_result_is_in_a_table(publish):
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    for case in publish.results.load():
        assert f"| {case.name.partition(', ')[2]} |" in text


def test_a_page_gets_its_table_mean_and_chart(publish, case, tmp_path):
    pytest.importorskip("matplotlib")
    cases = [
        case("op, small", yolo_fast=1e-5, floor=5e-6, a=2e-5, b=9e-5),
        case("op, medium", yolo_fast=1e-3, a=0.5, b=8e-3),
        case("op, large", yolo_fast=2.0, a=2000.0),  # the faster peer did not run, so no mean may count it
    ]
    requests = ["table: op; columns: b", "mean: op", "chart: op; file: op.svg; title: Op", "table: other"]
    page = tmp_path / "README.md"
    page.write_text("".join(f"<!-- {request} -->\nold\n<!-- end -->\nkept\n" for request in requests))
    assert publish.publish(tmp_path, cases, write=True) == [tmp_path / "op.svg", page]

    text = page.read_text()
    assert "| small | 10 us | 5.0 us | 2.0x a | 9.0x |\n| medium | 1.00 ms |  | 8.0x b | 8.0x |" in text
    assert "a CPU; torch 2; 2026-01-02" in text
    assert "2 cases where all 2 peers ran, the fastest takes 4.0x our time" in text
    assert (text.count("kept"), text.count("old"), text.count("Not measured.")) == (4, 0, 1)
    assert publish.publish(tmp_path, cases, write=False) == []
    cases[0].figures["a"]["seconds"] *= 2
    assert publish.publish(tmp_path, cases, write=False) == [tmp_path / "op.svg", page]
    assert page.read_text() == text


def test_a_run_replaces_only_whole_cases_of_its_own(publish, case, tmp_path):
    results = publish.results
    old = [case(name, yolo_fast=1, peer=2) for name in ("x", "y")]
    old.append(case("z", "b.py", yolo_fast=1, peer=2))
    faster, without_peer = case("x", yolo_fast=0.5, peer=2), case("y", yolo_fast=0.5)
    assert results.merge(old, [faster, without_peer], set()) == ([faster, *old[1:]], [without_peer])
    merged, _ = results.merge(old, [faster], {("a.py", "cpu")})
    results.save(merged, tmp_path / "results.jsonl")
    assert results.load(tmp_path / "results.jsonl") == [faster, old[2]]
