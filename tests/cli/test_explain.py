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


def test_explain_shows_the_business_rules_and_no_argument_of_notify(cli, tmp_path):
    (tmp_path / "p.toml").write_text("""
        principal = "user:anne"
        approvals = { timeout = "90s", notify = ["/bin/echo", "hook-secret"] }
        rules = [{ effect = "ask", action = "tool:*", during = { from = "2:00", to = "6:00" } }]
        budgets = [{ name = "money", action = "tool:*", sum = "args.amount", max = 9.5, window = "1h" }]
        deciders = [{ engine = "opa", url = "https://opa.test/v1/data/agent/allow" }]
    """)
    text, data = (cli("explain", "--policy", tmp_path / "p.toml", *flag).stdout for flag in ([], ["--json"]))
    for words in ("user:anne", "1m30s", "02:00-06:00 by", "9.5 args.amount in 1h", "opa.test", "/bin/echo"):
        assert words in text
    assert json.loads(data)["rules"][0]["during"]["from"] == "02:00"
    assert "hook-secret" not in text + data


def test_a_notifier_that_the_workload_could_write_is_refused(cli, workspace):
    (workspace / "p.toml").write_text('approvals.notify = ["./tell"]')
    (workspace / "tell").touch(0o755)
    assert "approvals.notify: the program" in cli("explain", "--policy", "p.toml").stderr
    assert cli("explain", "--policy", "p.toml", "--protect", "tell").returncode == 0


def test_explain_says_whether_run_takes_a_checkpoint(cli, fh):
    for flags, is_taken in (([], True), (["--no-checkpoint"], False), (["--mode", "read-only"], False)):
        assert f"Checkpoint   {'yes' if is_taken else 'no'}" in cli("explain", *flags).stdout
        fh(*flags, "--", "true")
        planned = json.loads(cli("explain", *flags, "--json").stdout)["checkpoint"]
        assert planned == Store().show("last")["checkpoint"] == is_taken
