"""What a command that succeeded is told, and that the names inside follow the remedy."""

import grp
import os

import pytest

import fumehood
from fumehood import Policy, Sandbox
from fumehood.api.hints.signs import has_signs

NAMES = "id -un; id -gn; echo $USER $LOGNAME"


def told(result):
    assert result.exit_code == 0, result.stderr
    return [warning for warning in result.warnings if "; remedy: " in warning]


def env(**table):
    return Policy.from_dict({"env": table})


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("USER", "casey")
    return folder


def test_the_account_follows_a_passed_user():
    group = next((one.gr_name for one in grp.getgrall() if one.gr_gid == os.getegid()), "casey")
    assert fumehood.run(NAMES).stdout.split() == ["sandbox"] * 4
    passed = fumehood.run(NAMES, policy=env(**{"pass": ["USER"]}))
    assert passed.stdout.split() == ["casey", group, "casey", "casey"]
    stated = fumehood.run(NAMES, policy=env(set={"USER": "robin", "LOGNAME": "other"}))
    assert stated.stdout.split() == ["robin", "robin", "robin", "other"]


@pytest.mark.parametrize("name", ["a:x:0:0", "a\nb", "two words", "+", "-x", "a" * 200])
def test_a_user_that_is_no_name_stays_out_of_the_accounts(name):
    result = fumehood.run("cat /etc/passwd /etc/group", policy=env(set={"USER": name}))
    assert result.stdout == fumehood.run("cat /etc/passwd /etc/group").stdout != ""
    assert any("USER is not a valid name" in warning for warning in result.warnings)


def test_only_the_real_host_name_is_taken():
    real, script = os.uname().nodename, 'uname -n; getent hosts "$(uname -n)" > /dev/null'
    for value, name in ((real, real), ("0.0.0.0", "fumehood")):
        result = fumehood.run(script, policy=env(set={"HOSTNAME": value}))
        assert (result.stdout, result.exit_code) == (name + "\n", 0)
        assert [f"--env HOSTNAME={real}" in hint for hint in told(result)] == [True] * (name != real)


def test_a_recorded_user_name_is_told_once():
    archive = "touch file; tar -c file | tar -tv"
    with Sandbox() as box:
        (hint,) = told(box.run(archive))
        assert "add --env USER" in hint and not told(box.run(archive))
    result = fumehood.run(archive, policy=env(**{"pass": ["USER"]}))
    assert " casey/" in result.stdout and not told(result)


def test_settings_that_a_program_went_without_are_named(home, workspace):
    (workspace / "pip").write_text("#!/bin/sh\ncat ~/.pip/pip.conf 2> /dev/null || true\n")
    (workspace / "pip").chmod(0o755)
    assert not told(fumehood.run("./pip", workspace=workspace))
    (settings := home / ".pip/pip.conf").parent.mkdir()
    settings.write_text("[global]\n")
    (hint,) = told(fumehood.run("./pip", workspace=workspace))
    assert hint.startswith("pip ran without your settings") and f"--read {settings}" in hint
    granted = Policy.from_dict({"filesystem": {"read": [str(settings)]}})
    result = fumehood.run("./pip", workspace=workspace, policy=granted)
    assert result.stdout == "[global]\n" and not told(result)


def test_only_a_root_caller_is_told_that_proc_is_read_only():
    hints = told(fumehood.run("echo name > /proc/self/comm || true"))
    assert ["start it as an ordinary user" in hint for hint in hints] == [True] * (os.geteuid() == 0)


def test_the_same_words_in_other_uses_bring_no_hint():
    text = """nobody knows; {"mode": "sandbox"} my-sandbox@1.0 @fumehood/client fumehood"""
    assert not told(fumehood.run(["echo", text]))


def test_most_commands_are_not_searched(home):
    npm = [b"sh", b"-c", b"cd web&&/usr/bin/npm test"]
    assert not has_signs(npm, b"3 passed in /home/sandbox\n", os.environ, ())
    (home / ".npmrc").touch()
    assert has_signs(npm, b"", os.environ, ()) and not has_signs([b"make"], b"", os.environ, ())


def test_an_interactive_shell_is_not_told_of_the_names_in_its_prompt():
    with Sandbox() as box:
        shell = box.start(["sh"], terminal=(24, 80), stdin=True)
        shell.stdin.write(b"echo sandbox@fumehood; exit\n")
        assert not told(shell.wait())
        assert told(box.start(["sh", "-c", "echo sandbox@fumehood"], terminal=(24, 80)).wait())
