import json

from fumehood import Store


def test_explain_takes_runs_options_and_starts_nothing(cli, workspace):
    options = ["--no-tty", "--label", "a=b", "--events", "events", "--timeout", "90s"]
    done = cli("explain", *options, "--", "touch", "ran")
    assert (done.returncode, done.stderr) == (0, "")
    assert f"{workspace} (workspace-write)" in done.stdout
    assert list(workspace.iterdir()) == Store().list() == []


def test_the_plan_is_what_run_applies(cli, fh, workspace, outside):
    (workspace / ".env").write_text("hidden")
    options = ["--read", outside, "--hide", ".env", "--env", "A=b", "--timeout", "90s", "--json"]
    plan = json.loads(cli("explain", *options).stdout)
    result = json.loads(fh(*options, "--", "cat", "/proc/self/environ", "/proc/self/mounts").stdout)
    *variables, mounts = result["stdout"].split("\0")
    assert result["limits"] == plan["limits"]
    assert sorted(variable.partition("=")[0] for variable in variables) == plan["env_names"]
    planned = {mount["target"] for mount in plan["mounts"]}
    assert {str(outside), str(workspace), str(workspace / ".env")} <= planned
    assert planned <= {line.split()[1] for line in mounts.splitlines()}
    assert Store().show("last")["policy_hash"] == plan["policy_hash"]


def test_explain_names_variables_without_their_values(cli):
    for form in ([], ["--json"]):
        text = cli("explain", "--env", "TOKEN=fake-secret", *form).stdout
        assert "TOKEN" in text
        assert "fake-secret" not in text


def test_explain_refuses_what_run_refuses(cli, fh):
    explained, ran = cli("explain", "--read", "missing"), fh("--read", "missing", "--", "true")
    assert (explained.returncode, explained.stderr) == (125, ran.stderr)


def test_a_path_cannot_send_control_codes_to_the_terminal(cli, tmp_path):
    folder = tmp_path / "a\x1b[31mb"
    folder.mkdir()
    done = cli("explain", "--workspace", folder)
    assert "\x1b" not in done.stdout + done.stderr
    assert "[31mb" in done.stdout + done.stderr
