"""The harness judges and publishes what was measured, and nothing else."""

import importlib
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    for module in ("harness", "publish"):
        importlib.import_module(f"bench.{module}")
    return importlib.import_module("bench")


@pytest.fixture
def page(tmp_path):
    copy = tmp_path / "performance.md"
    copy.write_text((ROOT / "docs/performance.md").read_text())
    return copy


def groups_with(bench, peer, idle=True):
    contenders = {"fumehood": lambda: [2, 3, 40], "slow": lambda: 6, "peer": peer}
    comparison = bench.harness.Comparison("A <job>", contenders, {"slow": 1, "peer": 1}, 2, unit="ms")
    result = bench.harness.judge(comparison, *bench.harness.measure(comparison))
    return {name: {"machine": "here", "idle": idle, "comparisons": [result]} for name in bench.results.GROUPS}


def test_publishing_replaces_the_results_alone_and_marks_a_miss(bench, page):
    before = page.read_text()
    bench.publish.publish(groups_with(bench, lambda: 2), page)
    after = page.read_text()
    assert "| `launch` | A <job> | 3.00 / 40.0 ms | slow | 6.00 / 6.00 ms | 0.500 | 1 |\n" in after
    assert "| peer | 2.00 / 2.00 ms | 1.50 | 1, **missed** |\n" in after
    assert after.partition(bench.publish.END)[2] == before.partition(bench.publish.END)[2]
    assert "A <job>" in ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()


def test_figures_that_are_missing_failed_or_from_a_busy_machine_are_not_published(bench, page):
    before = page.read_text()
    for groups, cause in (
        (bench.results.load(page), "no figures"),
        (groups_with(bench, lambda: 1 / 0), "a contender failed"),
        (groups_with(bench, lambda: 2, idle=False), "busy"),
    ):
        with pytest.raises(SystemExit, match=cause):
            bench.publish.publish(groups, page)
    assert page.read_text() == before
