"""What Fumehood itself reads or writes outside stays out of the workload's hands."""

import os
import shutil

import pytest

import fumehood


def test_an_installation_in_the_workspace_is_read_only_unless_named(fh, workspace):
    package = workspace / "fumehood"
    shutil.copytree(os.path.dirname(fumehood.__file__), package)
    command, env = ("--", "touch", "fumehood/planted.py"), {"PYTHONPATH": workspace}
    refused = fh(*command, env=env)
    assert not (package / "planted.py").exists()
    assert f"--write {package}" in refused.stderr
    assert fh("--write", package, *command, env=env).returncode == 0
    assert (package / "planted.py").exists()


def test_an_events_file_cannot_be_rewritten_or_redirected(workspace, outside):
    with fumehood.Sandbox(workspace=workspace, events=workspace / "events") as box:
        assert box.run("echo forged >> events").exit_code != 0
        assert box.run(["ln", "-s", outside / "canary", "planted"]).exit_code == 0
    assert "\nforged" not in (workspace / "events").read_text()
    with pytest.raises(fumehood.PolicyError, match="symlink"):
        fumehood.Sandbox(workspace=workspace, events=workspace / "planted")
    assert (outside / "canary").read_text() == "canary-content\n"


def test_a_read_only_part_of_the_workspace_stays_so_when_the_host_replaces_it(workspace):
    (workspace / "fixed").write_text("old")
    with fumehood.Sandbox(fumehood.Policy.from_dict({"filesystem": {"read": ["fixed"]}}), workspace) as box:
        assert box.run("cat fixed").stdout == "old"
        (workspace / "new").write_text("new")
        (workspace / "new").rename(workspace / "fixed")
        result = box.run("cat fixed; echo changed > fixed")
    assert (result.stdout, result.exit_code) == ("new", 2)
    assert (workspace / "fixed").read_text() == "new"


def test_a_secrets_command_ignores_what_an_earlier_run_left_in_a_read_only_workspace(
    workspace, outside, monkeypatch
):
    fumehood.run(f"mkdir bin; echo 'touch {outside}/ran' > bin/true; chmod +x bin/true", workspace=workspace)
    monkeypatch.setenv("PATH", f"{workspace}/bin:{os.environ['PATH']}")
    secret = {"command": ["/bin/sh", "-c", "env true; echo fake-secret"]}
    service = {"protocol": "http", "url": "https://api.test", "secret": secret, "expose": "TOKEN"}
    policy = fumehood.Policy.from_dict({"filesystem": {"mode": "read-only"}, "services": {"api": service}})
    assert fumehood.run(["/bin/true"], policy, workspace).exit_code == 0
    assert not (outside / "ran").exists()
    assert (
        fumehood.run(["/bin/true"], fumehood.Policy.from_dict({"services": {"api": service}})).exit_code == 0
    )
    assert (outside / "ran").exists()  # with no workspace, that folder is the caller's own business
