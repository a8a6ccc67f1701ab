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


def test_replacing_a_read_only_part_of_the_workspace_ends_the_sandbox(workspace):
    (workspace / "fixed").write_text("old")
    with fumehood.Sandbox(fumehood.Policy.from_dict({"filesystem": {"read": ["fixed"]}}), workspace) as box:
        assert box.run("cat fixed").stdout == "old"
        (workspace / "new").write_text("new")
        (workspace / "new").rename(workspace / "fixed")
        with pytest.raises(fumehood.SetupError, match="replaced"):
            box.run("echo changed > fixed")
    assert (workspace / "fixed").read_text() == "new"
