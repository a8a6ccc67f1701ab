"""Each refusal stands beside the nearest file that is accepted."""

import json
import os
import stat
import subprocess
import sys

import pytest

from fumehood import Policy
from fumehood.apps.compose.file import load
from fumehood.apps.compose.host_access import READ, WRITE, HostAccess
from fumehood.apps.compose.separation import Separation
from fumehood.errors import PolicyError
from fumehood.planner.planner import make_plan


def part(workspace=None, policy=None, **filesystem):
    entry = {"command": "true", "policy": policy or {"filesystem": filesystem}}
    return entry | ({"workspace": workspace} if workspace else {})


def network(**keys):
    return part(policy={"network": keys})


def rule(**keys):
    return part(policy={"rules": [{"effect": "allow", "action": "net:connect", **keys}]})


def service(url, **keys):
    return part(policy={"services": {"api": {"url": url, **keys}}})


def with_secret(secret):
    return service("https://api.test", secret=secret, headers={"Authorization": "Bearer {secret}"})


def passing(variable):
    return part(policy={"env": {"pass": [variable]}})


AWS = part(policy={"services": {"aws": {"protocol": "aws"}}})
SERVER = network(publish=[8123])
PINNED = {"resolve": {"api.test": "127.0.0.1"}}
CASES = {
    # name: (one, the other as refused, the other as accepted, words of the refusal)
    "same workspace": (part("a"), part("a"), part("b"), "can see"),
    "read above": (part("a/sub"), part(read=["a"]), part(read=["a"], hide=["a/sub"]), "can see"),
    "read beneath": (part("a"), part(read=["a/sub"]), part(read=["b"]), "can see"),
    "one writes": (part(read=["a"]), part("a"), part("a", mode="read-only"), "can see"),
    "staged": (part(read=["a"]), part("a", mode="staged"), part("b", mode="staged"), "can see"),
    "protected": (part(read=["a/sub"]), part("a"), part("a", protect=["sub"]), "can see"),
    "by symlink": (part("a"), part("to-a"), part("b"), "can see"),
    "through its symlink": (part("a"), part("a/to-b"), part("b"), "can see"),
    "hard link": (part(write=["b/one"]), part(read=["b/two"]), part(read=["a/token"]), "can see"),
    "socket": (part(read=["c/socket"]), part(read=["c/socket"]), part(), "can see"),
    "home": (part(home="h"), part(home="h"), part(home="other"), "the home named h"),
    "unmanaged": (part(), network(mode="unmanaged"), network(allow=["api.test"]), "unmanaged"),
    "port": (SERVER, network(allow=["127.0.0.1:8123"]), network(allow=["localhost:8124"]), "port 8123"),
    "port twice": (SERVER, SERVER, network(publish=[8124]), "port 8123"),
    "port by name": (
        SERVER,
        network(allow=["api.test:8123"], **PINNED),
        network(allow=["api.test:8123"]),
        "port 8123",
    ),
    "port by rule": (SERVER, rule(resource="localhost:8123"), rule(resource="api.test:*"), "port 8123"),
    "port by open rule": (SERVER, rule(), rule(effect="deny"), "port 8123"),
    "port by service": (SERVER, service("http://localhost:8123"), service("http://localhost:8124"), "8123"),
    "compose file": (part(), part("."), part(".", protect=["compose.json"]), "rewrite the compose file"),
    "policy": (part(policy="a/p.toml"), part("a"), part("a", protect=["p.toml"]), "rewrite the policy"),
    "include": (part(policy={"include": ["a/p.toml"]}), part("a"), part("b"), "rewrite the policy"),
    "link to policy": (part(policy="a/to-c/p.toml"), part("a"), part("b"), "rewrite the policy"),
    "above policy": (
        part(policy="a/sub/deep/p.toml"),
        part("a", protect=["./p.toml"]),
        part("a", read=["sub/deep"]),
        "rewrite the policy",
    ),
    "linked policy": (part(policy="b/one"), part("a"), part(read=["a"]), "hard links"),
    "secret": (with_secret({"file": "a/token"}), part(read=["a"]), part(read=["a/sub"]), "a secret of"),
    "secret variable": (with_secret({"env": "KEY"}), passing("KEY"), passing("CI"), "KEY, a secret of"),
    "shared secret": (with_secret({"env": "KEY"}), passing("KEY"), with_secret({"env": "KEY"}), "KEY"),
    "AWS variable": (AWS, passing("AWS_SECRET_ACCESS_KEY"), passing("CI"), "a secret of"),
    "part of a key store": (AWS, part(read=["~/.aws/sso"]), part(read=["b"]), "a secret of"),
    "secret's program": (with_secret({"command": ["./a/token"]}), part("a"), part("b"), "trusts"),
}


@pytest.mark.parametrize("case", CASES)
def test_compartments_that_could_meet_or_escape_are_refused(
    case, write, workspace, outside, fumehood_home, monkeypatch
):
    monkeypatch.setenv("HOME", str(outside))
    (outside / ".aws/sso").mkdir(parents=True)
    (workspace / "a/sub/deep").mkdir(parents=True)
    for name in ("a/p.toml", "a/sub/deep/p.toml", "c/p.toml", "a/token", "b/one"):
        (workspace / name).touch()
    for link, target in (("to-a", "a"), ("a/to-b", "../b"), ("a/to-c", "../c")):
        (workspace / link).symlink_to(target)
    os.link(workspace / "b/one", workspace / "b/two")
    os.mknod(workspace / "c/socket", stat.S_IFSOCK | 0o600)
    one, refused, accepted, words = CASES[case]
    Separation(load(str(write({"one": one, "other": accepted}))), str(fumehood_home))
    for parts in ({"one": one, "other": refused}, {"other": refused, "one": one}):
        with pytest.raises(PolicyError, match=words) as refusal:
            Separation(load(str(write(parts))), str(fumehood_home))
        assert refusal.value.remedy


def test_a_local_mcp_server_counts_as_part_of_its_compartment(write, workspace, fumehood_home):
    (workspace / "server.toml").write_text(f"filesystem.write = {json.dumps([str(workspace / 'a')])}")
    server = {"protocol": "mcp", "command": ["cat"], "sandbox": "server.toml"}
    agent = part(policy={"services": {"tools": server}})
    Separation(load(str(write({"agent": agent, "other": part("b")}))), str(fumehood_home))
    with pytest.raises(PolicyError, match="agent can write"):
        Separation(load(str(write({"agent": agent, "other": part(read=["a"])}))), str(fumehood_home))


def test_a_refused_file_runs_nothing(compose, workspace):
    run = compose({name: {"command": "touch ran", "workspace": "a"} for name in "ab"})
    assert (run.status, run.exit_code, os.listdir(workspace / "a")) == ("refused", 125, [])


@pytest.mark.parametrize(("folder", "status"), [("a", 125), ("b", 0)])
def test_output_may_not_go_where_a_compartment_reads(folder, status, write, workspace):
    argv = [sys.executable, "-m", "fumehood", "compose", "--check", write({"a": part("a"), "b": part()})]
    with (workspace / folder / "log").open("w") as log:
        assert subprocess.run(argv, stdout=log, stderr=log, check=False).returncode == status


@pytest.mark.parametrize(("folder", "status"), [("a", 125), ("b", 0)])
def test_output_may_not_go_to_a_fifo_that_a_compartment_reads(folder, status, write, workspace):
    argv = [sys.executable, "-m", "fumehood", "compose", "--check", write({"a": part("a"), "b": part()})]
    os.mkfifo(workspace / folder / "log")
    with (workspace / folder / "log").open("r+b", buffering=0) as log:
        assert subprocess.run(argv, stdout=log, check=False).returncode == status


def test_a_path_that_cannot_be_examined_is_refused_with_a_summary(compose, workspace):
    (workspace / "loop").symlink_to("loop")
    run = compose({"one": with_secret({"file": "loop/token"}), "other": part()})
    assert run.status == "refused" and "loop/token" in run.error


def test_a_fifo_granted_for_reading_counts_as_written(workspace, outside, fumehood_home):
    """It becomes one after planning, as the planner refuses a FIFO beneath /tmp, where this test runs."""
    path = outside / "canary"
    plan = make_plan(
        Policy.from_dict({"filesystem": {"read": [str(path)]}}), str(workspace), str(fumehood_home)
    )
    assert HostAccess(plan).access(str(path)) == READ
    path.unlink()
    os.mkfifo(path)
    assert HostAccess(plan).access(str(path)) == WRITE
