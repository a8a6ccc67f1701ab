"""Seeding a home that a workload has written."""

import json
import os
import tomllib

import pytest
import tomli_w

from fumehood.apps.agent.profile import SeedFile
from fumehood.apps.agent.seeding import Home

STATED = {"theme": "dark", "trusted": ["a"], "table": {"x": 1}}
OWN = {"theme": "light", "trusted": ["b"], "table": {"y": 2}, "own": True}


@pytest.mark.parametrize(
    ("kind", "write", "read"), [("json", json.dumps, json.loads), ("toml", tomli_w.dumps, tomllib.loads)]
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


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("json", '{"a": ' + "[" * 300 + "0," * 1000 + "0" + "]" * 300 + "}"),
        ("toml", f"[{'a' * 1000}]\n" + "".join(f"t{n} = {{}}\n" for n in range(400))),
    ],
    ids=["json", "toml"],
)
def test_a_small_file_is_not_written_back_as_a_huge_one(workspace, monkeypatch, kind, text):
    monkeypatch.setattr("fumehood.apps.agent.formats.MAX_DOCUMENT", 100_000)
    (file := workspace / "settings").write_text(text)
    (home := Home(str(workspace))).seed(SeedFile("settings", **{kind: STATED}))
    assert file.stat().st_size == len(text) and "left as it is" in home.notes[0]
