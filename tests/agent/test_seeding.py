"""Seeding a home that a workload has written."""

import json
import os
import tomllib

import pytest

from fumehood.apps.agent.profile import SeedFile
from fumehood.apps.agent.seeding import Home
from fumehood.apps.agent.toml_files import as_toml

STATED = {"theme": "dark", "trusted": ["a"], "table": {"x": 1}}
OWN = {"theme": "light", "trusted": ["b"], "table": {"y": 2}, "own": True}


@pytest.mark.parametrize(
    ("kind", "write", "read"), [("json", json.dumps, json.loads), ("toml", as_toml, tomllib.loads)]
)
def test_the_agents_own_changes_stay_unless_a_key_is_forced(workspace, kind, write, read):
    home, file = Home(str(workspace)), workspace / "a/settings"
    home.seed(SeedFile("a/settings", **{kind: STATED}))
    assert read(file.read_text()) == STATED
    file.write_text(write(OWN))
    home.seed(SeedFile("a/settings", **{kind: STATED}))
    assert read(file.read_text()) == OWN | {"trusted": ["b", "a"], "table": {"x": 1, "y": 2}}
    inode = file.stat().st_ino
    home.seed(SeedFile("a/settings", **{kind: STATED}))
    assert file.stat().st_ino == inode
    home.seed(SeedFile("a/settings", **{kind: STATED}, force=True))
    assert read(file.read_text()) == STATED | {"own": True, "table": {"x": 1, "y": 2}}


@pytest.mark.parametrize(
    "plant", [os.symlink, os.link, lambda _, at: os.mkfifo(at), lambda _, at: os.mkdir(at)]
)
@pytest.mark.parametrize("path", ["planted", "planted/canary"])
def test_what_a_run_planted_is_not_followed(workspace, outside, plant, path):
    is_link_to_folder = "/" in path and plant is os.symlink
    plant(outside if is_link_to_folder else outside / "canary", workspace / "planted")
    home, file = Home(str(workspace)), SeedFile(path, text="seeded", force=True)
    if plant is not os.link:
        home.take_back(file, ["canary"], [])
    home.seed(file)
    assert (workspace / path).read_text() == "seeded"
    assert (outside / "canary").read_text() == "canary-content\n"


@pytest.mark.parametrize("text", ["{broken", "[]", "[" * 100_000], ids=len)
def test_a_file_that_cannot_be_parsed_is_never_lost(workspace, text):
    (file := workspace / "a.json").write_text(text)
    home = Home(str(workspace))
    home.seed(SeedFile("a.json", json=STATED))
    assert file.read_text() == text
    home.seed(SeedFile("a.json", json=STATED, force=True))
    assert json.loads(file.read_text()) == STATED
    assert [path.read_text() for path in workspace.glob("a.json.moved-*")] == [text]
    assert len(home.notes) == 2


def test_toml_is_written_back_with_every_value():
    data = tomllib.loads(
        r"""
        times = [1979-05-27T07:32:00Z, 1979-05-27T07:32:00.5, 1979-05-27, 07:32:00]
        numbers = [-1, 1e22, 1.0, -inf, true]
        "" = "\" \\ \n \u007f \U0001F600"
        empty = {}
        projects."/a b/c.d".trust = "yes"
        [[servers]]
        env = { "A B" = [{}, []] }
        """
    )
    assert tomllib.loads(as_toml(data)) == data
