import os
import time
from pathlib import Path

import pytest

from fumehood.errors import PolicyError
from fumehood.ipc.plan import HOME, Mount
from fumehood.planner.layout import Layout
from fumehood.policy import Policy


@pytest.mark.parametrize(
    ("mode", "access"), [("workspace-write", "write"), ("read-only", "read"), ("ephemeral", None)]
)
def test_the_mode_decides_access_to_the_workspace(plan, workspace, outside, mode, access):
    planned = plan(mode=mode)
    assert planned.access(workspace) == access
    assert planned.access(outside) is None
    assert planned.plan.workspace == (str(workspace) if access else "/workspace")


def test_the_system_is_there_without_the_secrets_of_etc(plan):
    planned = plan(None)
    assert planned.access("/usr/bin/env") == "read"
    for name in ("shadow", "passwd", "ssh", "ssl/private", "pip.conf", "npmrc", "maven/settings.xml"):
        assert planned.access(f"/etc/{name}") is None
    assert planned.plan.uid != 0
    assert planned.files["/etc/passwd"].startswith(f"sandbox:x:{planned.plan.uid}:".encode())


def test_only_named_variables_get_in(plan, monkeypatch):
    monkeypatch.setenv("FAKE_TOKEN", "x")
    monkeypatch.setenv("WANTED", "y")
    env = plan(policy=Policy.from_dict({"env": {"pass": ["WANTED", "ABSENT"], "set": {"LANG": "C"}}})).env
    assert (env["WANTED"], env["LANG"], env["HOME"]) == ("y", "C", HOME)
    assert not {"FAKE_TOKEN", "ABSENT"} & set(env)
    assert "WANTED" not in plan().env


@pytest.mark.parametrize(
    "path", ["/", "/usr", "/etc", "/proc", "/dev", "/usr/bin", "{home}", "{home}/..", "{state}"]
)
def test_a_workspace_that_exposes_too_much_is_refused(plan, home, fumehood_home, path):
    with pytest.raises(PolicyError, match="refused"):
        plan(path.format(home=home, state=fumehood_home))


@pytest.mark.parametrize("path", ["/", "/etc", "/proc/self", "/sys", "/dev", "/dev/null", "{state}"])
def test_a_grant_that_exposes_too_much_is_refused(plan, fumehood_home, path):
    with pytest.raises(PolicyError, match="refused"):
        plan(read=[path.format(state=fumehood_home)])


def test_a_missing_path_gets_the_nearest_spelling(plan, home):
    (home / "datasets").mkdir()
    with pytest.raises(PolicyError) as refusal:
        plan(read=["~/datsets"])
    assert str(home / "datasets") in refusal.value.remedy


def test_a_path_that_is_not_utf8_is_refused(plan, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    with pytest.raises(PolicyError, match="UTF-8"):
        plan(folder)


def test_a_grant_works_under_the_spelling_that_was_given(plan, home, outside):
    (home / "data").symlink_to(outside)
    planned = plan(read=["~/data"])
    assert planned.access(outside) == "read"
    assert planned.links[str(home / "data")] == planned.links[f"{HOME}/data"] == str(outside)


def test_a_symlink_in_the_workspace_cannot_redirect_a_grant(plan, workspace, outside):
    (workspace / "data").symlink_to(outside)
    for mode in ("workspace-write", "read-only", "ephemeral"):
        with pytest.raises(PolicyError, match="earlier run"):
            plan(mode=mode, read=["data"])
    assert plan(read=[str(outside)]).access(outside) == "read"


def test_a_deep_grant_in_a_scratch_folder_gets_a_frame(plan, workspace):
    expected = {Path(*workspace.parts[:3])} if workspace.is_relative_to("/tmp") else set()
    assert plan().of_kind("frame") >= expected


def test_the_state_folder_is_hidden_inside_a_grant(plan, workspace):
    state = workspace / "a/state"
    state.mkdir(parents=True)
    planned = plan(state=state, home="agent")
    assert planned.access(state / "homes") is None
    assert workspace / "a" in planned.of_kind("pin")
    assert [m.source for m in planned.plan.mounts if m.target == HOME] == [str(state / "homes/agent")]


def test_a_cached_plan_follows_the_host(plan, workspace, outside):
    (workspace / "data").mkdir()
    time.sleep(0.05)  # a plan is cached only once the files behind it have settled
    first = plan(read=["data"], hide=["*.key"])
    assert plan(read=["data"], hide=["*.key"]).plan.mounts is first.plan.mounts
    (workspace / "new.key").touch()
    assert plan(read=["data"], hide=["*.key"]).access(workspace / "new.key") is None
    (workspace / "data").rmdir()
    (workspace / "data").symlink_to(outside)
    with pytest.raises(PolicyError):
        plan(read=["data"], hide=["*.key"])


def test_a_symlinked_home_root_leaves_room_for_the_sandboxs_home():
    layout = Layout()
    layout.mounts = {HOME: Mount("scratch", HOME), "/var/home/a/ws": Mount("write", "/var/home/a/ws")}
    layout.links = {"/home": "/var/home"}
    assert layout.finish()[1] == (("/home/a", "/var/home/a"),)
