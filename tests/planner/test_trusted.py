import json

import pytest

from fumehood.errors import PolicyError
from fumehood.policy import Policy


def with_secret(secret, **filesystem):
    service = {"url": "https://api.test", "secret": secret}
    return Policy.from_dict({"services": {"api": service}, "filesystem": filesystem})


USES = {
    "ca_file": lambda path: Policy.from_dict({"network": {"ca_file": path}}),
    "secret": lambda path: with_secret({"file": path}),
    "oauth": lambda path: with_secret(
        {"oauth": {"token_url": "https://id.test", "client_id": "a", "refresh_token": {"file": path}}}
    ),
    "program": lambda path: with_secret({"command": [path]}),
    "argument": lambda path: with_secret({"command": ["sh", path]}),
    "option": lambda path: with_secret({"command": ["sh", f"--rcfile={path}"]}),
    "preset": lambda path: Policy(consulted=(path,)),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_trusted_file_that_the_workload_could_write_is_refused(plan, workspace, home, use):
    for folder in (workspace, home):
        (folder / "file").write_text("x")
    (workspace / "link").symlink_to(home / "file")
    assert plan(policy=use(f"{home}/file")).access(home / "file") is None
    for name in ("file", "link"):
        policy = use(f"{workspace}/{name}")
        with pytest.raises(PolicyError, match="could write"):
            plan(policy=policy)
        protected = plan(policy=policy.merged({"filesystem": {"protect": [name]}}))
        assert protected.access((workspace / name).resolve()) != "write"


def test_a_program_that_the_workload_could_shadow_is_refused(plan, workspace, monkeypatch):
    policy = with_secret({"command": ["sh"]})
    monkeypatch.setenv("PATH", f"/usr/bin:/bin:{workspace}/bin")
    assert plan(policy=policy).plan.network == "proxy"
    monkeypatch.setenv("PATH", f"{workspace}/bin:/usr/bin:/bin")
    with pytest.raises(PolicyError, match="could write"):
        plan(policy=policy)


@pytest.mark.parametrize("flags", [{}, {"network": {"mode": "disabled"}}])
def test_a_secret_file_and_its_hard_links_are_hidden(plan, workspace, home, flags):
    (home / "data").mkdir()
    (token := home / "data/token").write_text("canary")
    (workspace / "twin").hardlink_to(token)
    planned = plan(policy=with_secret({"file": str(token)}, read=["~/data"]).merged(flags))
    assert [planned.access(path) for path in (token.parent, token, workspace / "twin")] == [
        "read",
        None,
        None,
    ]
    assert planned.files["/etc/resolv.conf"].startswith(b"nameserver 127.0.0.1\n")


def test_an_included_policy_is_protected(plan, workspace):
    (workspace / "base.toml").write_text("")
    planned = plan(policy=Policy.from_dict({"include": [f"{workspace}/base.toml"]}))
    assert planned.access(workspace / "base.toml") == "read"


def test_explain_shows_hosts_services_and_rules_with_no_secret(cli, home):
    (file := home / "p.toml").write_text('include = ["preset:openai"]')
    flags = ("--policy", file, "--allow", "A.test", "--resolve", "a.test=10.0.0.1", "--publish", "3000")
    shown = cli("explain", *flags, env={"OPENAI_API_KEY": "canary"}).stdout
    assert all(word in shown for word in ("a.test", "env OPENAI_API_KEY", "openai/v1/responses", "3000"))
    assert "canary" not in shown
    data = json.loads(cli("explain", "--json", *flags, env={"OPENAI_API_KEY": None}).stdout)
    assert (data["network"], data["allow"], data["resolve"]) == ("proxy", ["a.test"], {"a.test": "10.0.0.1"})


def test_data_that_a_secrets_command_names_is_hidden_and_its_code_is_not(plan, home):
    (folder := home / "data").mkdir()
    texts = {"script": "cat $1", "helper": "#!/bin/sh\n", "pick.jq": ".", "value": "canary", "conf": "canary"}
    for name, text in texts.items():
        (folder / name).write_text(text)
    *paths, last = (str(folder / name) for name in texts)
    planned = plan(policy=with_secret({"command": ["sh", "-e", *paths, f"--config={last}"]}, read=["~/data"]))
    assert [planned.access(folder / name) for name in texts] == ["read", "read", "read", None, None]
