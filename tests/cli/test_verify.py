"""`verify` with a sandbox in place of a file."""

import shutil

import pytest

import fumehood

pytestmark = pytest.mark.once


def test_a_sandbox_comes_before_a_file_of_its_name(cli, workspace):
    assert "no sandbox has a log" in cli("verify", "last").stderr
    other = fumehood.run("true")
    with fumehood.Sandbox(name="dev") as box:
        running = cli("verify", "dev")
        assert running.returncode == 1 and f"fumehood stop {box.id}" in running.stderr
    shutil.copy(other.audit_log, workspace / "last")
    for given in ("last", "dev", box.id[:9]):
        assert box.id in cli("verify", given).stdout
    assert other.sandbox_id in cli("verify", "./last").stdout
    shutil.copy(other.audit_log, fumehood.Store().audit_log(box.id))
    swapped = cli("verify", box.id)
    assert swapped.returncode == 1 and f"it is the log of {other.sandbox_id}" in swapped.stderr
