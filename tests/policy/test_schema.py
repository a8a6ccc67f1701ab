import hashlib
import random
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from rich.pretty import pretty_repr

from fumehood.errors import PolicyError, UnsupportedError
from fumehood.policy import Policy
from fumehood.policy.schema import FORMAT

FULL = {
    "version": 1,
    "isolation": "namespaces",
    "filesystem": {"mode": "read-only", "read": ["~/a b"], "hide": ".env", "home": "agent", "watch": True},
    "env": {"pass": ["CI"], "set": {"A": "canary"}},
    "limits": {"timeout": "90s", "memory": "2G", "cpus": 2, "processes": "none", "output": 10},
    "audit": {"keep": "failures"},
    "network": {"mode": "unmanaged"},
}


def nested(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def refusal(data, kind=PolicyError):
    with pytest.raises(kind) as caught:
        Policy.from_dict(data)
    assert caught.value.remedy
    return caught.value


def test_an_empty_policy_is_the_defaults():
    policy = Policy.from_dict({})
    assert policy == Policy()
    assert (policy.filesystem.mode, policy.network.mode, policy.audit.keep) == (None, "disabled", 30 * 86400)


def test_values_are_normalised():
    policy = Policy.from_dict(FULL)
    assert (policy.filesystem.read, policy.filesystem.hide, policy.env.passed) == (
        ("~/a b",),
        (".env",),
        ("CI",),
    )
    assert msgspec.structs.astuple(policy.limits) == (90.0, None, 2**31, 2.0, "none", None, 10, None)


def test_merging_adds_to_lists_and_replaces_single_values():
    base = Policy.from_dict(FULL)
    merged = base.merged(
        {
            "filesystem": {"read": [Path("/b")]},
            "env": {"set": {"B": ""}},
            "limits": {"cpus": "1.5", "processes": "256"},
        }
    )
    assert (merged.filesystem.read, merged.filesystem.mode) == (("~/a b", "/b"), "read-only")
    assert merged.env.set == {"A": "canary", "B": ""}
    assert (merged.limits.cpus, merged.limits.processes, merged.limits.timeout) == (1.5, 256, 90)
    assert base == Policy.from_dict(FULL)


def test_the_digest_covers_only_what_differs_from_the_defaults():
    policy = Policy.from_dict({"version": 1, "limits": {"memory": "1M", "cpus": 2}, "audit": {"keep": "30d"}})
    canonical = b'{"limits":{"cpus":2.0,"memory":1048576}}'
    assert policy.digest() == "sha256:" + hashlib.sha256(canonical).hexdigest()
    assert Policy(sources=("/a",)).digest() == "sha256:" + hashlib.sha256(b"{}").hexdigest()


def test_every_setting_changes_the_digest():
    tables = {name: table for name, table in FULL.items() if isinstance(table, dict)}
    parts = [{}, *({name: {key: table[key]}} for name, table in tables.items() for key in table)]
    assert len({Policy.from_dict(part).digest() for part in parts}) == len(parts)


@pytest.mark.parametrize(
    ("key", "value", "hint"),
    [
        ("filesytem", {}, "'filesystem'"),
        ("limits.memroy", 1, "'memory'"),
        ("limits.MEMORY", 1, "'memory'"),
        ("env.passed", [], "'pass'"),
        ("network.alow", [], "'allow'"),
        ("filesystem.timeout", 1, "'limits.timeout' or 'approvals.timeout' or 'deciders.timeout'"),
        ("limits.isolation", "", "'isolation'"),
        ("mode", "", "'filesystem.mode' or 'network.mode'"),
        ("filesystem.mode", "readonly", "'read-only'"),
        ("audit.keep", "failure", "'failures'"),
        ("limits.memory", "non", "'none'"),
    ],
)
def test_a_slip_gets_the_nearest_valid_spelling(key, value, hint):
    message = refusal(nested(key, value)).message
    assert message.startswith(f"{key}: ")
    assert message.endswith(f"did you mean {hint}?")


@pytest.mark.parametrize(
    ("key", "values"),
    {
        "version": [0, True, "x", 2],
        "sources": [["/a"]],
        "limits": [[], "x", None],
        "filesystem.read": [[""], ["a\0b"], ["\udcff"], ["a" * 5000], [1], [["a"]], "a, b", {}, None],
        "filesystem.home": ["", "..", "a/b", "~", "a\n", "-a", True],
        "filesystem.watch": ["false", 1],
        "env.pass": [["AWS_*"], ["$CI"], [""]],
        "limits.timeout": ["none", 0],
        "limits.memory": [512],
        "limits.disk": [512, "lots", "-1GiB", True],
        "limits.scratch": ["none", 1],
        "limits.cpus": [0, 0.001, 1e9, True, float("nan"), "1,5"],
        "limits.processes": [0, 1.5, 10**400, True],
    }.items(),
)
def test_a_wrong_value_is_refused_by_key(key, values):
    for value in values:
        assert refusal(nested(key, value)).message.startswith(key)


def test_a_newer_version_is_named_before_its_unknown_keys():
    assert refusal({"novel": 1, "version": 2}).remedy == "upgrade Fumehood"


@pytest.mark.parametrize(
    "env",
    [
        {"pass": ["A=canary"]},
        {"set": "A=canary"},
        {"set": ["A=canary"]},
        {"set": {"A=canary": ""}},
        {"set": {"A": "canary\0"}},
        {"set": {"A": ["canary"]}},
        {"A": "canary"},
    ],
)
def test_errors_never_show_environment_values(env):
    assert "canary" not in repr(refusal({"env": env}))


def test_repr_never_shows_environment_values():
    policy = Policy.from_dict(FULL)
    assert "canary" not in repr(policy) + pretty_repr(policy)


def test_any_data_is_refused_cleanly_or_survives_the_trip_to_the_supervisor():
    rng = random.Random(3)
    keys = [f"{name}.{key}" for name, table in FORMAT.keys.items() for key in getattr(table, "keys", ["x"])]
    keys += [*FORMAT.keys, "\x1b[2J", "env.set.A"]
    values = [
        None,
        True,
        1,
        2.5,
        2**40,
        2**70,
        float("nan"),
        "none",
        "2G",
        "1m",
        "\x1b",
        "\udc80",
        b"",
        {},
        {1: 2},
    ]
    policy = Policy.from_dict(FULL)
    for _ in range(1500):
        value = rng.choice(values)
        try:
            policy = policy.merged(nested(rng.choice(keys), rng.choice([value, value, [value]])))
        except (PolicyError, UnsupportedError) as error:
            assert (error.message + error.remedy).isprintable()
        else:
            copy = msgspec.msgpack.decode(msgspec.msgpack.encode(policy), type=Policy)
            assert (copy, copy.digest()) == (policy, policy.digest())


def test_a_run_with_no_policy_file_loads_no_parser():
    code = (
        "import sys, fumehood.policy as p; p.Policy().merged({'limits': {'cpus': '2'}}); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-I", "-c", code], text=True).split()
    assert not {"tomllib", "difflib", "json", "ipaddress", "urllib.parse", "configparser"} & set(loaded)
