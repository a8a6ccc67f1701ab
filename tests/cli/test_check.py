import json
from contextlib import closing

import pytest
from servers import HttpServer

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
    assert [path.name for path in fumehood_home.iterdir()] == ["etc"]  # which the fixture made


@pytest.mark.parametrize(
    "args",
    [
        "http:* api/v1",
        "git:shove api/v1",
        "net:connect a.test",
        "http:GET api/v1?a=1",
        "http:GET api/v1 --at soon",
        "http:GET api/v1 --attributes []",
        'http:POST api/v1 --attributes {"jsn":{"n":9}}',
        pytest.param("http:GET api/v1 --attributes " + "[" * 9999, id="nested"),
    ],
)
def test_a_bad_question_is_an_error_with_a_remedy(check, args):
    done = check(*args.split())
    assert (done.returncode, done.stdout) == (125, "")
    assert "remedy:" in done.stderr


BUSINESS = """
budgets = [{ name = "money", action = "tool:*", resource = "pay", sum = "args.n", max = 5, scope = "shared" }]
rules = [
    { effect = "allow", action = "tool:call" },
    { name = "night", effect = "deny", action = "tool:call", during = { from = "02:00", to = "06:00" } },
    { name = "infra", effect = "ask", action = "file:*", resource = "infra/**" },
]
"""


@pytest.mark.parametrize(
    ("args", "status", "rule"),
    [
        ("tool:call a --at 2030-01-31T02:00", 1, "night"),
        ("tool:call a --at 2030-01-31T02:00+01:00", 0, "rules[0]"),
        ("tool:call a --at 2030-01-31T03:00+09:00", 1, "night"),  # by the machine's clock
        ('tool:call pay --at 2030-01-31 --attributes {"args.n":5}', 0, "rules[0]"),
        ('tool:call pay --at 2030-01-31 --attributes {"args.n":6}', 1, "money"),
        ("file:delete infra/main.tf", 3, "infra"),
        ("file:write README.md", 0, None),
    ],
)
def test_check_knows_hours_budgets_tools_and_files(cli, tmp_path, fumehood_home, args, status, rule):
    (tmp_path / "p.toml").write_text(BUSINESS)
    done = cli("check", "--policy", tmp_path / "p.toml", *args.split(), env={"TZ": "Asia/Tokyo"})
    assert (done.returncode, json.loads(done.stdout)["rule"]) == (status, rule)
    assert [path.name for path in fumehood_home.iterdir()] == ["etc"]  # which the fixture made


ALIKE = """
services.db = { protocol = "postgres", secret = { env = "UNSET" } }
services.cloud = { protocol = "aws" }
services.api = { url = "https://api.test" }
budgets = [{ action = "postgres:update", sum = "rows", max = 5, scope = "call" }]
rules = [
    { effect = "allow", action = ["postgres:*", "aws:*", "http:POST"] },
    { effect = "deny", action = "http:*", resource = "api/q", when = { "graphql.fields" = "ssn" } },
]
"""


@pytest.mark.parametrize(
    ("action", "resource", "attributes", "answer"),
    [
        ("postgres:update", "db/public.a", {}, "allowed"),
        ("postgres:update", "db/public.a", {"rows": 6}, "over_budget"),
        ("postgres:update", "db/public.a", {"row": 6}, "no attribute 'row'"),
        ("aws:sts:AssumeRole", "cloud/eu-west-1", {}, "mints_credentials"),
        ("aws:sts:AssumeRole", "cloud/eu-west-1", {"params": {"RoleAr": "a"}}, "params.RoleArn"),
        ("http:POST", "api/a", {"form._method": "delete"}, "no rule allows http:DELETE"),
        ("http:POST", "api/a", {"query._method": "delete"}, "method_override"),
        ("http:POST", "api/q", {"json.query": "{ me { ssn } }"}, "denied_by_rule"),
        ("http:POST", "api/q", {"json.query": "{ me { name } }"}, "allowed"),
    ],
)
def test_check_answers_as_the_gateway_would(cli, tmp_path, action, resource, attributes, answer):
    (tmp_path / "p.toml").write_text(ALIKE)
    done = cli(
        "check", "--policy", tmp_path / "p.toml", action, resource, "--attributes", json.dumps(attributes)
    )
    assert answer in done.stdout + done.stderr and (done.returncode == 0) == (answer == "allowed")


def test_check_consults_deciders(cli, tmp_path):
    routes = {"*": lambda request: (200, [], json.dumps({"result": b"harmless" in request.body}).encode())}
    with closing(HttpServer(host="127.0.0.1", routes=routes)) as opa:
        decider = f'deciders = [{{ engine = "opa", url = "{opa.url}/v1/data/agent/allow" }}]'
        (tmp_path / "p.toml").write_text(f'{decider}\nrules = [{{ effect = "allow", action = "tool:*" }}]')
        for tool, status in (("harmless", 0), ("other", 1)):
            assert cli("check", "--policy", tmp_path / "p.toml", "tool:call", tool).returncode == status
