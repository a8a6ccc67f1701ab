"""The README's examples."""

import pytest

from examples import ROOT, Reader
from fumehood import Store

pytestmark = pytest.mark.once


def test_the_examples_work(workspace, need, scripted_agents):
    need("make")
    (workspace / "Makefile").write_text("built:\n\techo yes > built\n")
    not_run = {
        "make demo": "one runs this suite; tests/test_demo.py runs the demo",
        "pipx install .": "they install from the clone; tests/test_packaging.py installs both ways",
    }
    Reader(workspace, not_run=not_run, env=scripted_agents).follow("README.md")
    assert (workspace / "started").read_text().startswith("claude")
    assert b"+yes" in Store().diff("last")["patch"]


def test_every_page_is_in_the_table():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in table] == []
