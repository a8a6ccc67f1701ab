"""The examples of docs/concepts.md."""

import shutil

import pytest

from examples import ROOT, Reader
from fumehood import Policy

pytestmark = pytest.mark.once


def test_the_examples_work(workspace, tmp_path, need):
    need("curl")
    (cities := tmp_path / "cities.csv").write_text("Oslo\n")
    (home := tmp_path / "home").mkdir()
    shutil.copy(ROOT / "examples/srt/srt-settings.json", home / ".srt-settings.json")
    env = {"HOME": str(home), "PIP_INDEX_URL": "https://index.example.test/simple"}
    Reader(workspace, env=env).follow("docs/concepts.md")
    learned = Policy.load(workspace / "more.toml")
    assert list(learned.filesystem.read) == [str(cities)] and learned.limits.timeout == 600
    assert Policy.load(workspace / "converted.toml").network.allow
