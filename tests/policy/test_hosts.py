import random

import pytest

from fumehood.errors import PolicyError
from fumehood.policy import Policy
from fumehood.policy.destinations import names_outright
from fumehood.policy.network import allow_entry
from fumehood.protocols.hosts import canonical_host, is_ip, join_host_port, split_host_port


@pytest.mark.parametrize(
    ("given", "host", "address"),
    [
        ("EXAMPLE.test.", "example.test", False),
        ("Bücher.test", "xn--bcher-kva.test", False),
        ("_srv.1a", "_srv.1a", False),
        ("192.0.2.1.", "192.0.2.1", True),
        ("[2001:DB8:0:0::1]", "2001:db8::1", True),
        ("::ffff:c000:201", "192.0.2.1", True),
    ],
)
def test_each_host_has_one_form(given, host, address):
    assert canonical_host(given) == host
    assert is_ip(host) is address


ODD = "0x7f.1 2130706433 127.1 010.0.0.1 a.0x1f 1.2.3.256 a..b .a a.. a/b a@b *.a fe80::1%lo [a] faß.test"


@pytest.mark.parametrize("host", [*ODD.split(), "", "a b", "a\n", "a\0", "a" * 64, "a." * 128, "\udc80"])
def test_a_host_that_could_be_read_two_ways_is_refused(host):
    with pytest.raises(ValueError, match=r"name|address"):
        canonical_host(host)


@pytest.mark.parametrize("place", [("a.test", 80), ("a.test", None), ("::2", 22), ("::2", None)])
def test_joining_and_splitting_undo_each_other(place):
    assert split_host_port(join_host_port(*place)) == place


@pytest.mark.parametrize(
    ("given", "entry"),
    [
        ("*.Example.TEST.:0443", "*.example.test:443"),
        ("*.bücher.test", "*.xn--bcher-kva.test"),
        ("127.0.0.1:81", "localhost:81"),
        ("[::1]:81", "localhost:81"),
        ("2001:db8::1", "[2001:db8::1]"),
    ],
)
def test_an_allow_entry_is_made_canonical(given, entry):
    assert allow_entry(given) == entry


@pytest.mark.parametrize(
    "entry",
    [
        *[
            "*",
            "a.*.b",
            "*a.b",
            "a:",
            "a:0",
            "a:65536",
            "a:*",
            "*.1.2.3.4",
            "10.0.0.0/8",
            "[::1",
            "http://u:hunter2@a",
        ],
        "",
        80,
    ],
)
def test_a_bad_allow_entry_gets_a_remedy(entry):
    with pytest.raises(PolicyError) as caught:
        allow_entry(entry)
    assert caught.value.remedy
    assert "hunter2" not in caught.value.message


def test_any_text_is_refused_or_reaches_a_fixed_point():
    chance, accepted = random.Random(1), 0
    for _ in range(5000):
        given = "".join(chance.choices([*"aZ01.:[]*-é。 ", "::", "0x", "xn--"], k=chance.randrange(8)))
        try:
            entry = allow_entry(given)
        except PolicyError:
            continue
        accepted += 1
        assert allow_entry(entry) == entry
    assert accepted > 100


@pytest.mark.parametrize(
    ("other", "resource"),
    [("tool:call", "Send Mail"), ("file:write", "my notes.txt"), ("file:write", "localhost:81/notes")],
)
def test_a_rule_on_hosts_and_other_things_still_names_its_hosts_outright(other, resource):
    rule = {"effect": "allow", "action": ["net:connect", other], "resource": ["localhost:80", resource]}
    policy = Policy.from_dict({"rules": [rule]})
    assert names_outright(policy, "localhost", 80)
    assert not names_outright(policy, "localhost", 81)
