import msgspec
import pytest

from fumehood.errors import PolicyError
from fumehood.policy import Policy

SERVICES = {"api": {"url": "https://api.test"}}


def load(**keys):
    rule = {"name": "one", "effect": "allow", "action": "http:POST", **keys}
    return Policy.from_dict({"services": SERVICES, "rules": [rule]})


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"action": "http:gett"}, "did you mean 'http:GET'"),
        ({"action": "*:GET"}, "no known action"),
        ({"action": "htp:*"}, "no known action"),
        ({"action": []}, "empty"),
        ({"effect": "permit"}, "unknown value"),
        ({"name": "a\x1b"}, "printable"),
        ({"resource": []}, "empty"),
        ({"resource": "apo/**"}, "no service"),
        ({"resource": "API/**"}, "no service"),
        ({"resource": "/v1/**"}, "no service"),
        ({"resource": "api/a?b=1"}, "no request"),
        ({"resource": "api/../a"}, "no request"),
        ({"action": "net:connect", "resource": "https://a.test/b"}, "not a host"),
        ({"action": "net:connect", "resource": "localhost:*"}, "one by one"),
        ({"action": "net:connect", "when": {"json.a": 1}}, "no attribute"),
        ({"action": "net:connect", "only": []}, "no fields"),
        ({"when": {"jsn.a": 1}}, "no attribute"),
        ({"when": {"json.*": 1}}, "no attribute"),
        ({"when": {"graphql.name": "a"}}, "no attribute"),
        ({"when": {"json": {"title": "a"}}}, "unknown key"),
        ({"when": {"json.a": []}}, "empty"),
        ({"when": {"json.a": {}}}, "empty"),
        ({"when": {"json.a": [[1]]}}, "expected"),
        ({"when": {"json.a": {"max": "3"}}}, "expected a number"),
        ({"when": {"json.a": {"max": float("nan")}}}, "out of range"),
        ({"when": {"json.a": {"min": 2, "max": 1}}}, "more than max"),
        ({"when": {"json.a": {"present": False, "max": 1}}}, "absent"),
        ({"when": {"json.a": {"regex": "("}}}, "bad regex"),
        ({"when": {"json.a": {"regex": r"(a)\1"}}}, "not supported"),
        ({"when": {"json.a": {"regex": "(" * 999 + ")" * 999}}}, "bad regex"),
        ({"when": {"json.a": 1}, "only": ["json.b"]}, "forbids"),
        ({"only": ["graphql.fields"]}, "not a field"),
        ({"only": ["title"]}, "no attribute"),
        ({"action": "*", "resource": "apo/**"}, "no service"),
        ({"action": "file:read"}, "do not decide"),
        ({"action": "tool:call", "resource": ""}, "no tool"),
        ({"action": "tool:call", "when": {"json.a": 1}}, "no attribute"),
        *(({"action": "file:*", "resource": path}, "no file") for path in ("/a", "/", "a/../b", "~/a")),
    ],
)
def test_a_rule_that_is_wrong_or_could_never_match_is_refused(keys, words):
    with pytest.raises(PolicyError, match=words) as caught:
        load(**keys)
    assert caught.value.remedy


@pytest.mark.parametrize("keys", [{"action": "git:push"}, {"action": "mcp:*"}])
def test_a_rule_needs_a_service_that_speaks_its_protocol(keys):
    with pytest.raises(PolicyError, match="matches no service"):
        load(**keys)


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ({"effect": "ALLOW", "action": "http:delete"}, {"action": "http:DELETE"}),
        ({"action": ["HTTP:p*", "Tool:Call"]}, {"action": ["http:P*", "tool:call"]}),
        (
            {"action": "net:connect", "resource": ["https://a.test/", "http://[::2]", "https://b.test:8"]},
            {"action": "net:connect", "resource": ["a.test:443", "[::2]:80", "b.test:8"]},
        ),
        (
            {"effect": "deny", "action": "net:connect", "resource": "https://a.test"},
            {"effect": "deny", "action": "net:connect", "resource": "a.test"},
        ),
        (
            {"action": "file:*", "resource": ["./infra/**", "docs/"]},
            {"action": "file:*", "resource": ["infra/**", "docs/**"]},
        ),
    ],
)
def test_a_rule_may_be_typed_in_the_usual_other_ways(typed, plain):
    assert load(**typed) == load(**plain)


def test_a_url_is_its_host_and_one_port_is_a_list():
    network = Policy.from_dict({"network": {"allow": "https://A.test", "publish": 8080}}).network
    assert (network.allow, network.publish) == (("a.test:443",), (8080,))


def test_an_included_file_cannot_choose_the_weaker_level_in_capitals(tmp_path):
    (tmp_path / "a.toml").write_text('isolation = "Landlock"')
    with pytest.raises(PolicyError, match="weaker"):
        Policy.from_dict({"include": [str(tmp_path / "a.toml")]})


def test_names_are_unique_but_may_be_left_out():
    rule = {"effect": "allow", "action": "net:connect"}
    assert len(Policy.from_dict({"rules": [rule, rule]}).rules) == 2
    with pytest.raises(PolicyError, match="another rule"):
        Policy.from_dict({"rules": [{**rule, "name": "a"}] * 2})


def test_an_http_rule_needs_a_service():
    with pytest.raises(PolicyError, match="no service"):
        Policy.from_dict({"rules": [{"effect": "allow", "action": "http:GET"}]})


def test_rules_keep_their_types_on_the_way_to_the_supervisor():
    policy = load(when={"json.a": [1, True, 1.5, "1"], "json.b": {"max": 3}}, only=["json.*"])
    copy = msgspec.msgpack.decode(msgspec.msgpack.encode(policy), type=Policy)
    assert repr(copy.rules) == repr(policy.rules)


def deny(url, action, resource):
    rule = {"effect": "deny", "action": action, "resource": resource}
    return Policy.from_dict({"services": {"api": {"url": url}}, "rules": [rule]})


@pytest.mark.parametrize("path", ["admin/**", "v1", "*", "v1/ab/**", "x**"])
def test_a_resource_without_the_base_path_is_refused(path):
    with pytest.raises(PolicyError, match="no request") as caught:
        deny("https://api.test/v1/a", "http:*", f"api/{path}")
    assert f"api/v1/a/{path}" in caught.value.remedy


@pytest.mark.parametrize("resource", ["**", "api/**/x", "api/v**x", "*/*/a/x", "api/V1/%61", "api/v1/a/x/**"])
def test_a_resource_that_can_reach_the_base_path_loads(resource):
    assert deny("https://api.test/v1/a", "http:*", resource).rules


@pytest.mark.parametrize("place", ["api.test:443", "API.test.", "api.test"])
def test_a_connection_rule_cannot_deny_a_service(place):
    with pytest.raises(PolicyError, match="do not apply") as caught:
        deny("https://api.test", "net:connect", place)
    assert 'action = "http:*" and resource = "api/**"' in caught.value.remedy
    assert deny("https://api.test", "net:connect", ["api.test:22", "api.test:*", "*.test:443"]).rules
