import itertools
import random
import re

import pytest

from fumehood.model import Action
from fumehood.policy import Policy
from fumehood.policy.matching import Rulebook
from fumehood.policy.patterns import UnreadableError, resource_pattern, value_pattern
from fumehood.policy.regex import Regex
from fumehood.policy.rule_types import Rule
from fumehood.protocols.attributes import inspect


def book(*rules, allow=()):
    services = {"api": {"url": "https://api.test"}}
    policy = Policy.from_dict({"services": services, "rules": rules, "network": {"allow": allow}})
    return Rulebook(policy.rules, policy.network.allow)


def rule(effect, action="http:*", **keys):
    return {"effect": effect, "action": action, **keys}


def outcome(effect, resource="api/x", attributes=None, unreadable=None, name="http:POST", keys=None):
    """Whether one rule matches, or "unreadable"."""
    action = Action(name, resource, attributes or {}, unreadable or {})
    code = book(rule(effect, **keys)).decide(action).code
    return code if code == "unreadable" else code != "no_rule"


def both(keys, **action):
    return outcome("allow", keys=keys, **action), outcome("deny", keys=keys, **action)


YES, NO, DENY_ONLY, BAD = (True, True), (False, False), (False, True), ("unreadable", "unreadable")


def test_deny_beats_ask_and_ask_beats_allow_in_any_order():
    rules = [Rule(name=effect, effect=effect, action=("http:*",)) for effect in ("deny", "ask", "allow")]
    for start, effect in enumerate(("deny", "ask", "allow")):
        for order in itertools.permutations(rules[start:]):
            verdict = Rulebook(order).decide(Action("http:GET", "api/x"))
            assert (verdict.effect, verdict.rule) == (effect, effect)
    assert Rulebook(()).decide(Action("http:GET", "api/x")).effect == "deny"


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("*", "http:GET", YES),
        ("http:P*", "http:PUT", YES),
        ("http:P*", "http:GET", NO),
        ("http:*", "http:BREW", YES),
        ("http:DELETE", "http:delete", DENY_ONLY),
        ("*", "other:thing", NO),
    ],
)
def test_a_final_star_matches_the_rest_of_an_action(pattern, name, expected):
    assert both({"action": pattern}, name=name) == expected


@pytest.mark.parametrize(
    ("pattern", "resource", "expected"),
    [
        ("api/*/c", "api/b/c", YES),
        ("api/*/c", "api/a/b/c", NO),
        ("api/**/c", "api/a/b/c", YES),
        ("api/**/c", "api/c", YES),
        ("api/a/**", "api/a", YES),
        ("api/a/**", "api/ab", NO),
        ("api/a.[b]", "api/axb", NO),
        ("api/admin", "api/ADMIN", DENY_ONLY),
        ("api/admin", "api/%41dmin", DENY_ONLY),
        ("api/admin", "api//admin;v=1/", DENY_ONLY),
        ("api/a/b", "api/a%2Fb", DENY_ONLY),
        ("api/priv/**", "api/%2570riv/x", DENY_ONLY),
        ("api/priv/**", "api/%252550riv%252Fx", DENY_ONLY),
        ("api/priv/**", "api/%2571riv/100%25", NO),
        ("api/*/c", "api/a%2Fb/c", YES),
        ("api/a%2fb", "api/a%2Fb", YES),
        ("api/a%2Fb", "api/a/b", DENY_ONLY),
        ("api/é b", "api/%C3%A9%20b", YES),
    ],
)
def test_resources_match_by_segment_and_deny_rules_take_every_reading(pattern, resource, expected):
    assert both({"resource": pattern}, resource=resource) == expected


@pytest.mark.parametrize(
    ("pattern", "place", "expected"),
    [
        ("A.test.", "a.TEST.:443", YES),
        ("a.test", "a.test:22", DENY_ONLY),
        ("a.test:*", "a.test:22", YES),
        ("*:25", "[2001:db8::1]:25", YES),
        ("*", "a.test:22", YES),
        ("*.a.test:443", "c.b.a.test:443", YES),
        ("*.a.test:443", "a.test:443", NO),
        ("*.a.test:443", "ba.test:443", NO),
        ("192.0.2.*:80", "[::ffff:192.0.2.7]:80", YES),
        ("192.0.2.*:80", "192.0.2.a.test:80", NO),
        ("[::1]:81", "127.0.0.1:81", YES),
    ],
)
def test_hosts_in_rules_are_canonical(pattern, place, expected):
    assert (
        both({"action": "net:connect", "resource": pattern}, name="net:connect", resource=place) == expected
    )


def test_allow_entries_are_rules_and_none_allows_nothing():
    def effects(rules):
        return [rules.decide(Action("net:connect", f"a.test:{port}")).effect for port in (80, 443, 22)]

    assert effects(book()) == ["deny"] * 3
    assert effects(book(allow=["a.test"])) == ["allow", "allow", "deny"]
    no_plain = rule("deny", "net:connect", resource="*:80")
    assert effects(book(no_plain, allow=["a.test"])) == ["deny", "allow", "deny"]


@pytest.mark.parametrize(
    ("condition", "value", "expected"),
    [
        ("a", "a", YES),
        ("a", "A", DENY_ONLY),
        (["anne", "bo*"], "bob", YES),
        (["anne", "bo*"], "carl", NO),
        *(("*@a.test", f"x{stop}y@a.test", DENY_ONLY) for stop in ",; \t\n\u2028@/"),
        ("**@a.test", "x, \ny@a.test", YES),
        (1, 1.0, YES),
        (True, False, NO),
        ([1, "a"], "b", NO),
        ({"min": 1, "max": 3}, 3, YES),
        ({"min": 1, "max": 3}, 0, NO),
        ({"max": 3}, 10**400, NO),
        ({"regex": "a|b+"}, "bb", YES),
        ({"regex": "a|b+"}, "ab", NO),
        ({"regex": "a$"}, "a\n", NO),
        ({"present": True}, None, YES),
        ({"present": False}, None, NO),
        ("a", ["a", "a"], YES),
        ("a", ["a", "b"], DENY_ONLY),
        ("**", [], NO),
        ({"present": True}, [], DENY_ONLY),
        ({"present": False}, [], NO),
        *(({"max": 3}, wrong, BAD) for wrong in ("1", True, None, {}, [1, "1"], [[1]], float("nan"))),
        (1, True, BAD),
        (True, 1, BAD),
        (True, "true", BAD),
        ("1", 1, BAD),
        ({"regex": ".*"}, 1, BAD),
        ({"regex": ".*"}, "a" * 4097, BAD),
    ],
)
def test_a_condition_on_a_json_value(condition, value, expected):
    keys = {"when": {"json.a.b": condition}}
    assert both(keys, attributes={"json": {"a": {"b": value}}}) == expected
    assert both(keys, attributes={"json.a.b": value}) == expected


@pytest.mark.parametrize("root", ["query", "form"])
@pytest.mark.parametrize(
    ("condition", "value", "expected"),
    [
        ({"max": 3}, "2.5", YES),
        ({"max": 3}, "10", NO),
        (3, "3", YES),
        (True, "true", YES),
        (True, "false", NO),
        (True, "1", BAD),
        ("a", ["a", "a"], BAD),
        *(({"max": 3}, odd, BAD) for odd in ("", " 1", "1\n", "+1", "01", "1e0", "1_0", "nan", "\u0661")),
    ],
)
def test_text_is_read_strictly_as_a_number_or_boolean(root, condition, value, expected):
    assert both({"when": {f"{root}.a.b": condition}}, attributes={root: {"a.b": value}}) == expected


@pytest.mark.parametrize(
    ("when", "attributes", "expected"),
    [
        ({"json.a": 1, "json.b": 2}, {"json": {"a": 1, "b": 2}}, YES),
        ({"json.a": 1, "json.b": 2}, {"json": {"a": 1, "b": 3}}, NO),
        ({"json.a": 1, "json.b": 2}, {"json": {"a": 0, "b": "2"}}, BAD),
        ({"json.a": "**"}, {}, NO),
        ({"json.a": {"max": 3}}, {}, NO),
        ({"json.a": {"present": False}}, {}, YES),
        ({"tainted": False}, {}, YES),
        ({"tainted": False}, {"tainted": True}, NO),
        ({"graphql.fields": ["a", "b"]}, {"graphql": {"fields": ["a", "c"]}}, DENY_ONLY),
        ({"json.a.b": 1}, {"json": {"a": [{"b": 1}, {"b": 1}]}}, YES),
        ({"json.a.b": 1}, {"json": {"a": [{"b": 1}, {}]}}, DENY_ONLY),
        ({"json.a.b": 1}, {"json": {"a": "b"}}, BAD),
        ({"json.a.b": 1}, {"json": {"a.b": 1}}, DENY_ONLY),
        ({"json.a.b": 1}, {"json": {"a.b": 1, "a": {"b": 2}}}, BAD),
        ({"json.a": 1}, {"json.a": 1, "json": {"a": 2}}, BAD),
        ({"json.a": 1}, {"json": {"a": 1, "A": 2}}, BAD),
        ({"json.a": {"present": False}}, {"json": {"A": 2}}, DENY_ONLY),
        ({"query.a": "1"}, {"query": {"a[]": "1"}}, DENY_ONLY),
    ],
)
def test_all_conditions_must_hold_however_the_keys_are_spelled(when, attributes, expected):
    assert both({"when": when}, attributes=attributes) == expected


def test_what_cannot_be_read_denies_only_where_a_rule_needs_it():
    rules = book(rule("allow"), rule("deny", resource="api/x", when={"json.a": 1}))
    assert rules.decide(Action("http:PUT", "api/x", {}, {"json": "bad"})).effect == "deny"
    assert rules.decide(Action("http:PUT", "api/y", {}, {"json": "bad"})).effect == "allow"
    assert rules.decide(Action("http:PUT", "api/x", {}, {"query": "bad"})).effect == "allow"


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, True),
        ({"json": {"a": {"any": 1}, "b": [{"c": 1}]}, "query": {"page": "1"}}, True),
        ({"json": {"a": 1, "z": None}}, False),
        ({"json": {"z": {}}}, False),
        ({"json": {"b": {"z": 1}}}, False),
        ({"json": {"b": 1}}, False),
        ({"json": {"b.c": 1}}, False),
        ({"json": {"a.z": 1}}, False),
        ({"json": [{"z": 1}]}, False),
        ({"json": "text"}, False),
        ({"query": {"a": "1"}}, False),
        ({"form": {"a": "1"}}, False),
        ({"query": {"page": ["1", "2"]}}, "unreadable"),
    ],
)
def test_only_admits_no_other_field_in_any_root(attributes, expected):
    keys = {"only": ["json.a", "json.b.c", "query.page"]}
    assert outcome("allow", attributes=attributes, keys=keys) == expected


@pytest.mark.parametrize(
    ("kind", "body", "allowed", "denied"),
    [
        (b"application/json", b"", True, False),
        (b"application/json", b"{}", True, False),
        (b"application/json", b'{"a": 1}', True, False),
        (b"application/json", b'{"z": 1}', False, True),
        (b"application/json", b'{"z": 1', False, True),
        (b"application/x-www-form-urlencoded", b"b=1", True, True),
        (b"application/x-www-form-urlencoded", b"z=1", False, True),
        (b"application/x-www-form-urlencoded", b'{"z": 1}', False, True),
        (b"text/plain", b"z=1", False, True),
        (b"multipart/form-data; boundary=x", b"--x--", False, True),
    ],
)
def test_no_kind_of_body_gets_round_only_or_a_deny_rule(kind, body, allowed, denied):
    action = Action("http:POST", "api/x", *inspect(b"/x", [(b"Content-Type", kind)], body))
    only = book(rule("allow", only=["json.a", "form.b"]))
    deny = book(rule("allow"), rule("deny", when={"json.z": 1}))
    assert (only.decide(action, inspected=True).effect == "allow") is allowed
    assert (deny.decide(action, inspected=True).effect == "deny") is denied


def plainly(pattern, star, folders):
    words = {"*": f"{star}*", "**": ".*", "/**": "(/.*)?"}
    parts = re.split(r"(/\*\*(?=/|$)|\*\*?)" if folders else r"(\*\*?)", pattern)
    return "".join(words.get(part) or re.escape(part) for part in parts)


def test_patterns_and_their_index_agree_with_a_plain_translation():
    chance = random.Random(3)
    drawn = {"api/" + "".join(chance.choices("ab/**", k=chance.randrange(7))) for _ in range(200)}
    sources = sorted(source for source in drawn if "***" not in source)
    rules = Rulebook(
        tuple(Rule(name=s, effect="allow", action=("http:GET",), resource=(s,)) for s in sources)
    )
    for _ in range(150):
        path = "api" + "".join(chance.choices("ab//@", k=chance.randrange(7)))
        expected = {s for s in sources if re.fullmatch(plainly(s, "[^/]", True), path)}
        assert {found.name for found in rules.covering(Action("http:GET", path))} == expected
        for s in sources:
            assert value_pattern(s, False).matches(path) == bool(
                re.fullmatch(plainly(s, "[^/@]", False), path)
            )
            assert value_pattern(s, True).matches(path) == bool(re.fullmatch(plainly(s, ".", False), path))


def test_regex_agrees_with_the_standard_library():
    chance, tried = random.Random(4), 0
    pieces = [*"ab.()()|*+?^$", "[^a]", r"\b", r"\w", "{2}", "{1,2}", "(?i:A)"]
    pieces += [
        r"\d",
        r"\Z",
        r"[\s\]]",
        "{,2}",
        "{",
        "(?x: a #b\n)",
        r"(?a:\w)",
        r"\u00e9",
        "(?m:$)",
        "(?#(a)",
    ]
    for _ in range(2000):
        source = "".join(chance.choices(pieces, k=chance.randrange(8)))
        try:
            regex = Regex(source)
        except ValueError:
            continue
        tried += 1
        for _ in range(10):
            value = "".join(chance.choices("aaab \n\u00e9\u0662", k=chance.randrange(5)))
            try:
                assert regex.matches(value) == bool(re.fullmatch(source, value)), (source, value)
            except ValueError:  # which denies
                assert ("$" in source and value.endswith("\n")) or (r"\b" in source and "(?a" in source)
    assert tried > 300


@pytest.mark.parametrize("source", ["a{1500,2500}", "(a{50}){30,50}", "a{1500,}", ".{0,9999}"])
def test_a_regex_may_repeat_more_often_than_re2_does(source):
    regex = Regex(source)
    assert regex.matches("a" * 2500) and regex.matches("a" * 1500)
    assert regex.matches("a" * 2501) == source.endswith((",}", "9}"))
    assert regex.matches("a" * 29) == source.startswith(".")


def test_a_regex_judges_long_text_in_any_alphabet():
    chinese = "".join(chr(0x4E00 + 3 * n) for n in range(280))
    assert [Regex(".{1,280}").matches(chinese + more) for more in ("", "a")] == [True, False]
    assert Regex(".{0,4000}").matches("a" * 4000)
    word = Regex(r".*\bdrop\b.*")
    assert [word.matches(text) for text in ("caf\u00e9 drop", "caf\u00e9drop")] == [True, False]


def test_many_deny_rules_do_not_deny_an_unrelated_path():
    rules = book(rule("allow"), *(rule("deny", resource=f"api/**/secret{n}/*") for n in range(500)))
    paths = ["api/" + "Some/long%20path;v=1/" * 40, "api/a/secret500/b", "api/a/b/secret499/c"]
    codes = [rules.decide(Action("http:GET", path)).code for path in paths]
    assert codes == ["allowed", "allowed", "denied_by_rule"]


def test_text_that_would_make_backtracking_endless_gets_an_answer():
    assert not resource_pattern("**a*a**a*a**a*a**b*", False).matches("a" * 100_000)
    assert not Regex("(a+)+b").matches("a" * 4096)
    with pytest.raises(UnreadableError, match="too long"):
        Regex("((a?){9999}){9999}").matches("a")


@pytest.mark.parametrize(
    ("keys", "item", "count"),
    [
        ({"when": {"json.a": {"regex": "([a-z]+-?)+"}}}, "a-" * 1000, 1500),
        ({"when": {"json.a": "*a*b*"}}, "ab" * 4000, 1500),
        ({"when": {"json.a": 1}}, 1, 190_000),
        ({"when": {"json.a.b": 1}}, {"b": 1}, 60_000),
        ({"only": ["json.a.b"]}, {}, 190_000),
    ],
    ids=range(5),
)
def test_the_items_of_a_list_share_one_budget_and_each_decision_has_its_own(keys, item, count):
    rules = book(rule("allow", **keys))
    codes = [rules.decide(Action("http:PUT", "api/x", {"json": {"a": [item] * n}})).code for n in (count, 3)]
    assert codes == ["unreadable", "allowed"]


def test_rules_share_the_budget():
    one = rule("allow", when={"json.a": 1})
    action = Action("http:PUT", "api/x", {"json": {"a": [1] * 5000}})
    assert [book(*[one] * n).decide(action).code for n in (1, 20)] == ["allowed", "unreadable"]


def test_a_pattern_with_several_stars_has_an_input_limit():
    keys = {"when": {"json.a": "*a*b*"}}
    assert both(keys, attributes={"json.a": "ab" * 100_000}) == YES
    assert both(keys, attributes={"json.a": "ab" * 4_000_000}) == BAD
