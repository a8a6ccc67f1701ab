"""The examples of docs/sandboxes.md."""

import pytest

from examples import Reader
from fumehood import Store

pytestmark = pytest.mark.once


def test_the_examples_work(workspace):
    try:
        Reader(workspace).follow("docs/sandboxes.md")
        assert {row["name"]: row["status"] for row in Store().list()} == dict.fromkeys(
            ("dev", "job", "shared"), "finished"
        )
    finally:
        for row in Store().list():
            Store().cancel(row["id"])
