"""The page on files, followed in a repository."""

import pytest
from repositories import git

from examples import Reader
from fumehood import Store

pytestmark = pytest.mark.once


def test_the_examples_hide_hold_undo_and_stage(repo, fumehood_home):
    start = git(repo, "rev-parse", "HEAD")
    Reader(repo).follow("docs/files.md")
    assert git(repo, "rev-parse", "HEAD") == start  # the run removed the history, and undo brought it back
    assert {path.name for path in repo.iterdir()} == {
        ".env",
        ".git",
        "README.md",
        "greeting.txt",
        "steps.txt",
    }
    assert (repo / "steps.txt").read_text() == "one\ntwo\n"
    assert "s3cr3t-value" in (repo / ".env").read_text()
    assert [path.read_text() for path in fumehood_home.glob("discarded/*/.envrc")] == ["use nix\n"]
    assert not any(run["staged"] for run in Store().list())
