"""The benchmark command stores its results, and the manual shows those."""

import json
import pkgutil
import shutil
import sys

import pytest

from benchmarks import __main__ as command
from benchmarks import manual


@pytest.mark.parametrize("page", sorted(manual.DOCS.glob("*.md")), ids=lambda page: page.name)
def test_the_manuals_tables_are_the_stored_results(page):
    text = page.read_text(encoding="utf-8")
    assert text == manual.updated(text), "Run: python -m benchmarks manual"


@pytest.mark.slow
def test_each_benchmark_can_be_loaded_and_has_a_result():
    for name, place in command.BENCHMARKS.items():
        assert callable(pkgutil.resolve_name(f"benchmarks.{place}"))
        assert manual.stored(name)["rows"]


def measure(session):
    session.columns = {"Case": "", "Time": ".2f"}
    session.add("fast", 1.004)
    session.add("slow", 2.5, meets_target=False)


def test_a_run_stores_its_machine_rewrites_the_manual_and_fails_on_a_miss(monkeypatch, tmp_path):
    monkeypatch.setattr(manual, "RESULTS", shutil.copytree(manual.RESULTS, tmp_path / "results"))
    monkeypatch.setattr(manual, "DOCS", tmp_path)
    monkeypatch.setattr("benchmarks.startup.budgets", measure)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "startup", "--device", "cpu"])
    (page := tmp_path / "page.md").write_text("A\n<!-- result startup -->\nold\n<!-- end -->\nB")
    with pytest.raises(SystemExit, match="missed a target: slow"):
        command.main()
    machine = json.loads((tmp_path / "results" / "startup.json").read_text())["machine"]
    assert machine["cores"] >= 1
    text = page.read_text()
    assert "| Case | Time |\n|---|---|\n| fast | 1.00 |\n| slow | 2.50 |\n" in text
    assert machine["torch"] in text
    assert "old" not in text
    assert text.endswith("B")
    assert (tmp_path / "memory-and-time.png").exists()
