import json

import pytest

POLICY = """
network.allow = ["a.test"]

[services.api]
url = "https://api.test/v1"
secret = { env = "A_TOKEN_THAT_IS_NOT_SET" }
headers = { Authorization = "Bearer {secret}" }

[[rules]]
name = "read"
effect = "allow"
action = "http:GET"

[[rules]]
name = "small"
effect = "allow"
action = "http:POST"
when = { "json.n" = { max = 3 } }
"""


@pytest.fixture
def check(cli, tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY)
    return lambda *args: cli("check", "--policy", tmp_path / "policy.toml", *args)


@pytest.mark.parametrize(
    ("args", "status", "rule", "code"),
    [
        ("net:connect A.test.:443", 0, "network.allow", "allowed"),
        ("net:connect a.test:22", 1, None, "no_rule"),
        ("http:GET api/v1/x --at 2030-01-31T02:30:00Z", 0, "read", "allowed"),
        ("http:GET api/v1/%2e%2e/x", 1, None, "ambiguous_path"),
        ("http:GET api/v2/x", 1, None, "outside_service"),
        ("http:GET other/v1", 1, None, "no_service"),
        ('http:POST api/v1 --attributes {"json.n":3}', 0, "small", "allowed"),
        ('http:POST api/v1 --attributes {"json":{"n":9,"n":3}}', 1, "small", "unreadable"),
    ],
)
def test_check_decides_with_no_secret_and_no_record(check, fumehood_home, args, status, rule, code):
    done = check(*args.split())
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["rule"], answer["code"]) == (status, rule, code)
    assert answer["effect"] == ("deny" if status else "allow")
    assert not list(fumehood_home.iterdir())


@pytest.mark.parametrize(
    "args",
    [
        "http:* api/v1",
        "git:push api/v1",
        "net:connect a.test",
        "http:GET api/v1?a=1",
        "http:GET api/v1 --at soon",
        "http:GET api/v1 --attributes []",
        pytest.param("http:GET api/v1 --attributes " + "[" * 9999, id="nested"),
    ],
)
def test_a_bad_question_is_an_error_with_a_remedy(check, args):
    done = check(*args.split())
    assert (done.returncode, done.stdout) == (125, "")
    assert "remedy:" in done.stderr
