import os

import pytest

from fumehood.kernel import cgroup


@pytest.fixture
def find_own(tmp_path, monkeypatch):
    """`cgroup.own()` on a host with the given cgroup list and (root, folder, type, options) mounts."""
    (tmp_path / "self").mkdir()
    monkeypatch.setattr(cgroup, "PROC", str(tmp_path))

    def find(membership, *mounts):
        lines = [
            f"1 0 0:1 {root} {at} rw shared:1 - {kind} x {options}\n" for root, at, kind, options in mounts
        ]
        (tmp_path / "self/mountinfo").write_text("".join(lines))
        (tmp_path / "self/cgroup").write_text(membership)
        return cgroup.own()

    return find


def test_own_cgroups_on_this_host_really_hold_this_process():
    for group in cgroup.own().values():
        assert str(os.getpid()) in group.read("cgroup.procs").split()
    assert cgroup.membership() == cgroup.membership(os.getpid())


def test_controllers_mounted_together_share_a_folder(find_own):
    own = find_own(
        "2:cpu,cpuacct:/a:b\n", ("/", "/cg/cpu", "cgroup", "rw,cpu,cpuacct"), ("/", "/", "ext4", "rw")
    )
    assert {name: group.folder for name, group in own.items()} == {
        "cpu": "/cg/cpu/a:b",
        "cpuacct": "/cg/cpu/a:b",
    }


def test_a_container_mount_of_a_subtree_is_followed(find_own):
    group = find_own("4:memory:/docker/c/job\n", ("/docker/c", "/cg", "cgroup", "rw,memory"))["memory"]
    assert (group.version, group.path, group.lineage()) == (1, "/docker/c/job", ["/cg/job", "/cg"])


def test_escapes_in_mount_points_are_undone(find_own):
    assert (
        find_own("0::/é\n", ("/", r"/my\040cg\134", "cgroup2", "rw"))[cgroup.UNIFIED].folder == "/my cg\\/é"
    )


@pytest.mark.parametrize(("path", "root"), [("/../other", "/"), ("/docker/cc", "/docker/c")])
def test_a_cgroup_that_no_mount_shows_is_not_guessed(find_own, path, root):
    assert find_own(f"0::{path}\n", (root, "/cg", "cgroup2", "rw")) == {}


def test_writing_never_creates_a_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        cgroup.Cgroup(2, str(tmp_path), str(tmp_path), "/").write("memory.max", 1)
    assert not os.listdir(tmp_path)
