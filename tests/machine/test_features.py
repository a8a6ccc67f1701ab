import shlex
from errno import EACCES, EAGAIN, EINVAL, ENOENT, ENOSPC, ENOSYS, EOPNOTSUPP, EPERM
from pathlib import Path

import msgspec
import pytest

from fumehood.kernel import namespaces
from fumehood.machine import diagnosis
from fumehood.machine.diagnosis import APPARMOR, USERNS_CLONE, HostFacts, diagnose
from fumehood.machine.features import host_features, try_layers

HEALTHY = HostFacts(
    kernel="6.8.0-31-generic", machine="x86_64", interpreter="/opt/py/python3", landlock_abi=9
)
ALL_WORK = dict.fromkeys(["clone", "map_ids", "namespaces", "mount", "mount_proc", "seccomp", "watch"], 0)
UBUNTU = {"sysctls": {APPARMOR: "1", USERNS_CLONE: "1"}}
DOCKER = {**UBUNTU, "in_container": True, "under_seccomp": True, "proc_is_masked": True}


def facts(**changes):
    return msgspec.structs.replace(HEALTHY, **changes)


def features(outcomes=ALL_WORK, **changes):
    return {row["feature"]: row for row in host_features(facts(**changes), outcomes)}


@pytest.mark.parametrize(
    ("step", "errno", "changes", "cause", "remedy"),
    [
        ("map_ids", EACCES, UBUNTU, "AppArmor", '"/opt/py/python3" flags=(unconfined) { userns, }'),
        ("clone", EACCES, UBUNTU, "AppArmor", "apparmor_parser"),
        ("clone", EPERM, {**UBUNTU, "is_root": True}, "refuses user namespaces", "chroot"),
        ("mount", EACCES, UBUNTU, "mount: detail", "you can reach it"),
        ("clone", ENOSPC, {"sysctls": {"user.max_user_namespaces": "0"}}, "is 0", "max_user_namespaces="),
        ("clone", ENOSPC, {"sysctls": {"user.max_net_namespaces": "0"}}, "is 0", "max_net_namespaces="),
        ("clone", ENOSPC, {}, "no more namespaces", "end some sandboxes"),
        ("clone", EPERM, {"sysctls": {USERNS_CLONE: "0"}}, "userns_clone is 0", "userns_clone=1"),
        ("clone", EPERM, DOCKER, "Docker's default", "seccomp=FILE"),
        ("clone", EPERM, DOCKER, "Docker's default", "systempaths=unconfined"),
        ("mount", EACCES, DOCKER, "forbid mounts", "AppArmor"),
        ("mount_proc", EPERM, DOCKER, "masked", "systempaths=unconfined"),
        ("clone", EINVAL, {}, "lacks a kind of namespace", "CONFIG_USER_NS"),
        ("clone", EAGAIN, {}, "ran out", "ulimit"),
        ("pivot_root", EINVAL, {}, "cannot be swapped", "initramfs"),
        ("mount", ENOSYS, {"kernel": "5.4.0"}, "5.4.0 is too old", "5.19"),
        ("landlock", ENOSYS, {"kernel": "5.10-rc1", "landlock_abi": -ENOSYS}, "too old", "5.19"),
        ("landlock", EOPNOTSUPP, {"landlock_abi": 1}, "ABI 1", "5.19"),
        ("landlock", EOPNOTSUPP, {"landlock_abi": -EOPNOTSUPP}, "switched off", "lsm="),
        ("landlock", ENOSYS, {"landlock_abi": -ENOSYS}, "no Landlock", "CONFIG_SECURITY_LANDLOCK"),
        ("landlock", EPERM, {**DOCKER, "landlock_abi": -EPERM}, "hide Landlock", "landlock_"),
        ("seccomp", EINVAL, {}, "no seccomp filter", "CONFIG_SECCOMP_FILTER"),
        ("seccomp", ENOSYS, {"machine": "riscv64"}, "riscv64", "x86-64"),
        ("anything", ENOENT, {}, "anything: detail", "fumehood capabilities"),
    ],
)
def test_a_failed_step_names_its_cause_and_remedy(step, errno, changes, cause, remedy):
    error = diagnose(step, errno, "detail", facts(**changes))
    assert cause in error.message
    assert f"{step}: detail" in error.message
    assert remedy in error.remedy


def test_the_apparmor_remedy_quotes_the_interpreter_and_leaves_the_sysctl_alone():
    remedy = diagnose("map_ids", EPERM, "", facts(**UBUNTU, interpreter="/a b/it's $x*/python")).remedy
    words = shlex.split(remedy[remedy.index("printf") :])
    assert '"/a b/it\'s $x\\*/python"' in words[2]
    assert words[3:7] == ["|", "sudo", "tee", "/etc/apparmor.d/fumehood-a-b-it-s--x--python"]
    assert "sysctl" not in remedy


def test_every_layer_works_on_this_host_and_trying_them_changes_no_mount():
    before = Path("/proc/self/mountinfo").read_text()
    assert try_layers() == ALL_WORK
    assert Path("/proc/self/mountinfo").read_text() == before
    assert diagnosis.gather().landlock_abi >= 2


def test_a_step_that_really_fails_stops_its_chain_and_no_other(monkeypatch):
    monkeypatch.setitem(namespaces.FLAGS, "files", 0x200)  # CLONE_FS, which no new namespace goes with
    assert try_layers() == {"clone": EINVAL, "seccomp": 0, "watch": 0}


@pytest.mark.parametrize("outcomes", [{"clone": 0, "map_ids": EACCES, "seccomp": 0, "watch": 0}, {}])
def test_without_namespaces_nothing_that_needs_a_launch_is_supported(outcomes):
    for name in ("namespaces", "mounts", "mode.read-only", "network.disabled", "watch"):
        assert features(**UBUNTU)[name]["status"] == "supported"
        assert features(outcomes, **UBUNTU)[name]["status"] == "unsupported"
        assert features(outcomes, **UBUNTU)[name]["remedy"]


@pytest.mark.parametrize(
    ("abi", "lacking"),
    [
        (1, ["landlock", "landlock.truncate", "landlock.scopes", "landlock.unix_sockets"]),
        (5, ["landlock.scopes", "landlock.unix_sockets"]),
        (8, ["landlock.unix_sockets"]),
        (9, []),
    ],
)
def test_an_older_landlock_says_what_it_lacks(abi, lacking):
    rows = [row for name, row in features(landlock_abi=abi).items() if name.startswith("landlock")]
    assert [row["feature"] for row in rows if row["status"] == "unsupported"] == lacking


def test_what_is_untested_or_weaker_is_not_called_supported():
    assert features(machine="aarch64")["architecture"]["status"] == "experimental"
    assert features()["network.proxy"]["status"] == "supported"
    assert features()["isolation.landlock"]["status"] == "experimental"
    assert features(landlock_abi=2)["isolation.landlock"]["status"] == "unsupported"
