import os
import tempfile
from pathlib import Path

import msgspec
import pytest

import fumehood
from fumehood.errors import PolicyError
from fumehood.planner import masks, patterns
from fumehood.policy import Policy


def test_a_whole_folder_is_hidden_without_listing_it(plan, workspace, touch, monkeypatch):
    touch(workspace, "data/a", "data/b/c")
    monkeypatch.setattr(patterns, "MAX_SEARCHED", 0)
    planned = plan(hide=["data/**", "absent"])
    assert {path for path in planned.of_kind("hide") if path.is_relative_to(workspace)} == {
        workspace / "data"
    }


def test_patterns_expand_and_every_folder_above_is_pinned(plan, workspace, touch):
    touch(workspace, "a/x/f", "a/y/f", "a/y/g", ".env", "b/c/.env", "[id].tsx")
    planned = plan(protect=["a/*/f", "[id].tsx"], hide=["**/.env"])
    assert planned.of_kind("protect") == {workspace / name for name in ("a/x/f", "a/y/f", "[id].tsx")}
    assert planned.of_kind("pin") == {workspace / name for name in ("a", "a/x", "a/y", "b", "b/c")}
    assert [planned.access(workspace / name) for name in (".env", "b/c/.env", "a/y/g")] == [
        None,
        None,
        "write",
    ]


@pytest.mark.parametrize("entry", ["absent", "a/*/absent", "absent/**"])
def test_protecting_nothing_is_refused(plan, entry):
    with pytest.raises(PolicyError, match="does not exist"):
        plan(protect=[entry])


def test_masks_win_over_grants_beneath_them(plan, outside, touch):
    touch(outside, "a/in/f", "b/in/f")
    planned = plan(
        write=[f"{outside}/a/in", f"{outside}/b/in"], hide=[f"{outside}/a"], protect=[f"{outside}/b"]
    )
    assert (planned.access(outside / "a/in"), planned.access(outside / "b/in")) == (None, "read")


def test_a_symlink_is_pinned_and_its_target_protected(plan, workspace, touch):
    touch(workspace, "real/f")
    (workspace / "link").symlink_to("real/f")
    planned = plan(protect=["link"])
    assert planned.of_kind("pin") == {workspace / "link", workspace / "real"}
    assert planned.access(workspace / "real/f") == "read"


@pytest.mark.parametrize(("target", "closed"), [("absent", "."), ("sub/absent/deeper", "sub")])
def test_the_target_of_a_dangling_symlink_cannot_be_created(plan, workspace, touch, target, closed):
    touch(workspace, "sub/f", "src/f")
    (workspace / "link").symlink_to(target)
    planned = plan(protect=["link"])
    assert (planned.access(workspace / closed), planned.access(workspace / "src/f")) == ("read", "write")
    assert "points to nothing" in planned.plan.notes[0]


def test_hard_links_get_the_same_mask(plan, workspace, touch):
    touch(workspace, ".env", "sub/other")
    os.link(workspace / ".env", workspace / "sub/copy")
    planned = plan(hide=[".env"])
    assert (planned.access(workspace / "sub/copy"), planned.access(workspace / "sub/other")) == (
        None,
        "write",
    )


def test_too_many_masks_are_refused(plan, workspace, touch, monkeypatch):
    monkeypatch.setattr(masks, "MAX_MASKS", 100)
    touch(workspace, *(f"{n}.key" for n in range(masks.MAX_MASKS + 1)))
    with pytest.raises(PolicyError, match="more than"):
        plan(hide=["*.key"])


def test_the_policy_in_use_is_protected(plan, workspace, touch):
    source = touch(workspace, "conf/agent.toml") / "conf/agent.toml"
    assert plan(policy=msgspec.structs.replace(Policy(), sources=(str(source),))).access(source) == "read"
    assert plan().access(source) == "write"


@pytest.mark.unprivileged_only
def test_a_closed_folder_cannot_dodge_a_pattern(plan, workspace, touch):
    touch(workspace, "sub/.env")
    (workspace / "sub").chmod(0)
    try:
        with pytest.raises(PolicyError, match="cannot look"):
            plan(hide=["**/.env"])
    finally:
        (workspace / "sub").chmod(0o755)


@pytest.mark.parametrize("scratch", ["/tmp", "/var/tmp"])
def test_a_pipe_in_a_read_grant_beneath_a_scratch_folder_is_hidden(plan, scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        os.mkfifo(pipe := Path(folder).resolve() / "pipe")
        assert plan(write=[folder]).access(pipe) == "write"
        assert pipe in plan(read=[folder]).of_kind("hide")


@pytest.mark.parametrize("scratch", ["/tmp", "/var/tmp", "/dev/shm"])
def test_a_pipe_granted_read_only_by_name_beneath_a_scratch_folder_is_refused(plan, scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        os.mkfifo(pipe := f"{os.path.realpath(folder)}/pipe")
        Path(file := f"{folder}/file").touch()
        assert plan(read=[file]).access(file) == "read"
        assert plan(read=[pipe], hide=[pipe]).access(pipe) is None
        for read in ([pipe], [folder, pipe]):
            with pytest.raises(PolicyError, match=f"named pipe beneath '{scratch}'") as refusal:
                plan(read=read)
            assert "--write" in refusal.value.remedy


@pytest.mark.parametrize("key", ["read", "protect"])
def test_a_pipe_in_the_workspace_cannot_be_written_unless_the_policy_allows_it(workspace, key):
    os.mkfifo(workspace / "pipe")
    with open(os.open(workspace / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:

        def written(**files):
            fumehood.run("echo sent 1<>pipe", Policy.from_dict({"filesystem": files}), workspace=workspace)
            return reader.read()

        assert written(write=["pipe"]) == b"sent\n"
        with pytest.raises(PolicyError, match=f"filesystem.{key} .* named pipe"):
            written(**{key: ["pipe"]})
        assert not reader.read()
        assert not written(mode="staged", **{key: ["pipe"]})  # the stage has a pipe of its own


def test_a_pipe_granted_read_only_by_name_is_accepted_where_landlock_enforces_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        for key, expected in (("read", b""), ("write", b"sent\n")):
            policy = Policy.from_dict({"isolation": "landlock", "filesystem": {key: [str(pipe)]}})
            fumehood.run(f"echo sent > {pipe}", policy)
            assert reader.read() == expected


@pytest.mark.parametrize("mode", ["read-only", "workspace-write", "staged"])
def test_a_workspace_stays_untrusted_when_all_of_it_is_protected(plan, workspace, mode):
    assert plan(mode=mode, protect=["."]).plan.untrusted() == (str(workspace),)
