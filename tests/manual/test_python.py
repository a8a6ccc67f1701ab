"""The examples of docs/python.md."""

import pytest

from examples import Reader
from fumehood import Store

pytestmark = pytest.mark.once


def test_the_examples_work(workspace):
    (workspace / "notes.txt").write_text("mine\n")
    why = "Ray may run only where it can reach nothing: tests/integrations/test_fleet.py runs this one"
    Reader(workspace, not_run={"import ray": why}).follow("docs/python.md")
    assert (workspace / "notes.txt").read_text() == "mine\n"
    assert {row["status"] for row in Store().list()} == {"finished"}
