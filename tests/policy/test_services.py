import random

import msgspec
import pytest

from fumehood.errors import PolicyError
from fumehood.policy import Policy
from fumehood.policy.services import Endpoint, parse_url

API = {"url": "https://api.test", "secret": {"env": "TOKEN"}}
RULE = {"name": "r", "effect": "allow", "action": "net:connect", "resource": "a.test:22"}
OAUTH = {"token_url": "https://id.test/token", "client_id": "me", "client_secret": {"file": "/s"}}
NEEDS_PROXY = [
    {"network": {"allow": ["a.test"]}},
    {"network": {"publish": [3000]}},
    {"services": {"api": API}},
    {"rules": [RULE]},
]


def with_service(extra=None, **keys):
    return Policy.from_dict({"services": {"api": API | keys}, **(extra or {})})


@pytest.mark.parametrize("data", NEEDS_PROXY)
def test_the_proxy_mode_is_implied_and_no_stated_mode_is_overruled(data):
    assert Policy.from_dict(data).network.mode == "proxy"
    for mode in ("disabled", "unmanaged"):
        with pytest.raises(PolicyError, match="needs the proxy"):
            Policy.from_dict({"network": {"mode": mode}}).merged(data)
        with pytest.raises(PolicyError, match="needs the proxy"):
            Policy.from_dict(data).merged({"network": {"mode": mode, "allow": ["b.test"]}})
    with pytest.raises(PolicyError, match="needs the proxy"):
        Policy.from_dict(data).merged({"network": {"mode": "unmanaged"}})


@pytest.mark.parametrize("data", NEEDS_PROXY)
def test_disabling_on_top_drops_all_that_reaches_the_network(data):
    off = {"network": {"mode": "disabled"}}
    assert Policy.from_dict(data).merged(off) == Policy.from_dict(off)


def test_a_policy_without_network_keeps_its_digest():
    empty = "sha256:44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a"  # of {}
    assert Policy().digest() == Policy.from_dict({"network": {"mode": "disabled"}}).digest() == empty
    assert with_service().digest() != with_service(secret={"env": "OTHER"}).digest()


def test_network_values_are_made_canonical():
    given = {"resolve": {"A.Test.": "[::ffff:10.0.0.1]"}, "publish": ["80", 80], "private": "B.test"}
    network = Policy.from_dict({"network": given}).network
    assert (network.resolve, network.publish, network.private) == ({"a.test": "10.0.0.1"}, (80,), ("b.test",))


@pytest.mark.parametrize(
    "network",
    [
        {"resolve": {"a.test": "b.test"}},
        {"resolve": {"a.test:443": "10.0.0.1"}},
        {"resolve": {"localhost": "10.0.0.1"}},
        {"private": ["a*.test"]},
        {"publish": [0]},
        {"publish": [True]},
        {"publish": ["80:8080"]},
        {"mode": "unmanaged", "resolve": {"a.test": "10.0.0.1"}},
    ],
)
def test_a_wrong_network_value_is_refused(network):
    with pytest.raises(PolicyError, match=r"^network\."):
        Policy.from_dict({"network": network})


def test_a_url_gives_its_endpoint():
    assert parse_url("HTTPS://Api.Test./v1/") == Endpoint("api.test", 443, True, "/v1", "api.test")
    assert parse_url("http://[::1]:81") == Endpoint("localhost", 81, False, "", "::1")


def test_any_text_is_a_url_or_a_policy_error():
    chance, pieces = random.Random(1), [*"a.:/@[]%?#\\ é\n1", "::1", "..", "%2e", "b.test"]
    for _ in range(3000):
        try:
            to = parse_url("https://" + "".join(chance.choices(pieces, k=chance.randrange(7))))
        except PolicyError:
            continue
        assert to.host and not to.path.endswith("/") and ".." not in to.path.split("/")


@pytest.mark.parametrize(
    "keys",
    [
        {"url": "https://me:canary@api.test"},
        {"url": "https://api.test/?key=canary"},
        {"url": "https://api.test/#canary"},
        {"url": "https://api.test/a/%2E./canary"},
        {"url": "canary"},
        {"url": "http://api.test"},
        {"url": "http://127.evil.test"},
        {"secret": "canary"},
        {"secret": {}},
        {"secret": {"env": "canary-1"}},
        {"secret": {"env": "A", "file": "b"}},
        {"secret": {"command": "echo canary"}},
        {"secret": {"oauth": OAUTH | {"token_url": "http://id.test"}}},
        {"secret": {"oauth": OAUTH | {"client_secret": "canary"}}},
        {"secret": {"oauth": {"token_url": "https://id.test", "client_id": "me"}}},
        {"headers": {"Host": "{secret}"}},
        {"headers": {"Content_Length": "{secret}"}},
        {"headers": {"Authorization: canary": "{secret}"}},
        {"headers": {"A": "{secret}\r\ncanary"}},
        {"headers": {"A": "{secret} {token} canary"}},
        {"headers": {"A": "${secret}"}},
        {"headers": {"A": "canary"}},
        {"basic": "{secret}"},
        {"basic": "a:{secret}", "headers": {"authorization": "canary"}},
    ],
)
def test_a_wrong_service_is_refused_without_showing_values(keys):
    with pytest.raises(PolicyError, match=r"^services\.api") as caught:
        with_service(**keys)
    assert "canary" not in repr(caught.value)
    assert caught.value.remedy


def test_a_secret_goes_unencrypted_only_to_loopback():
    assert with_service(url="http://127.0.0.1:81").services
    assert with_service({"network": {"resolve": {"api.test": "::1"}}}, url="http://api.test").services
    with pytest.raises(PolicyError, match="unencrypted"):
        with_service({"network": {"resolve": {"api.test": "::1"}}}, url="http://api.test").merged(
            {"network": {"resolve": {"api.test": "10.0.0.1"}}}
        )


def test_a_secret_is_a_bearer_token_unless_told_otherwise():
    assert with_service().services["api"].headers == {"Authorization": "Bearer {secret}"}
    assert with_service(query={"key": "{secret}"}).services["api"].headers == {}


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"env": {"pass": ["TOKEN"]}}, "inside the sandbox"),
        ({"env": {"set": {"KEY": "1"}}}, "env.set also sets"),
        ({"services": {"b": API | {"url": "https://b.test", "expose": "KEY"}}}, "also sets KEY"),
        ({"services": {"b": {"url": "https://API.test:443/"}}}, "same URL"),
        ({"services": {"b": {"url": "http://api.test:443/b"}}}, "another scheme"),
        ({"services": {"b": {"url": "https://b.test", "query": {"k": "{secret}"}}}}, "no secret"),
        ({"services": {"b/c": API}}, "cannot name"),
    ],
)
def test_keys_that_clash_are_refused(more, words):
    with pytest.raises(PolicyError, match=words):
        with_service(expose="KEY").merged(more)


def test_a_policy_reaches_the_supervisor_unchanged():
    policy = with_service({"rules": [RULE]}, secret={"oauth": OAUTH})
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(policy), type=Policy) == policy
