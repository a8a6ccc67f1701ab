"""A secret that is one field of a login which another program keeps."""

import base64
import json
import os
import threading
import time

import pytest
import uvloop
from gateways import gateway_for

from fumehood import FumehoodError, Policy
from fumehood.broker import sources
from fumehood.broker.secrets import Credential
from fumehood.supervisor.gateway.sources import Sources

SOON = int(time.time()) + 3600


def policy_with(**secret):
    return Policy.from_dict({"services": {"api": {"url": "https://api.test", "secret": secret}}})


def credential(**secret):
    policy = policy_with(**secret)
    return Credential("api", policy.services["api"], gateway_for(policy, {"PATH": os.defpath}))


def sent(made):
    return dict(uvloop.run(made.apply(b"/", []))[1])[b"Authorization"].decode().removeprefix("Bearer ")


def jwt(**claims):
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.c2ln"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "auth.json"


def test_only_the_field_reaches_the_broker(file):
    file.write_text(
        json.dumps({"a": {"token": "fake-access", "refresh": "fake-refresh"}, "pad": "x" * 99_999})
    )
    policy = policy_with(file=str(file), field="a.token")
    with open(Sources(policy, dict).open("services.api.secret", threading.Event()), "rb") as pipe:
        assert pipe.read() == b"inf\nfake-access"


@pytest.mark.parametrize(
    ("expires", "future", "past"),
    [
        ("at", SOON, 5),
        ("at", SOON * 1000, (SOON - 7200) * 1000),
        ("at", "2999-01-01T00:00:00Z", "2001-01-01 00:00"),
        ("at.exp", jwt(exp=SOON), jwt(exp=5)),
    ],
    ids=["seconds", "milliseconds", "iso", "jwt"],
)
def test_an_expired_token_is_not_sent_and_a_renewed_one_is(file, monkeypatch, expires, future, past):
    monkeypatch.setattr(sources, "PAUSE_SECONDS", 0)
    file.write_text(json.dumps({"token": "fake-old", "at": past}))
    made = credential(file=str(file), field="token", expires=expires, renew="sign in again")
    with pytest.raises(FumehoodError, match="has expired") as caught:
        sent(made)
    assert caught.value.remedy == "sign in again"
    file.write_text(json.dumps({"token": "fake-new", "at": future}))
    assert sent(made) == "fake-new"


def test_a_renewal_is_noticed_without_a_401_and_a_half_written_file_is_passed_over(file, monkeypatch):
    monkeypatch.setattr(sources, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(sources, "REREAD_SECONDS", 0)
    made = credential(file=str(file), field="token")
    for text, token in (
        ('{"token": "fake-1"}', "fake-1"),
        ('{"tok', "fake-1"),
        ('{"token": "fake-2"}', "fake-2"),
    ):
        file.write_text(text)
        assert sent(made) == token
    assert {b"fake-1", b"fake-2"} <= set(made.needles)


def test_a_command_may_print_the_json(file):
    file.write_text('{"a.b": [{"token": "fake-1"}]}')
    assert sent(credential(command=["cat", str(file)], field=["a.b", "0", "token"])) == "fake-1"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("fake-plain", "does not hold JSON"),
        ('{"token": {"refresh": "fake-1"}}', "has no text at `field`"),
        ('{"token": "fake-1", "at": "soon"}', "has no time at `expires`"),
        ('{"token": "fake-1\\nx"}', "has several lines"),
        (json.dumps({"token": "fake" * 50_000}), "is longer than"),
    ],
    ids=len,
)
def test_a_bad_file_is_refused_without_its_content(file, text, problem):
    file.write_text(text)
    with pytest.raises(FumehoodError, match=problem) as caught:
        sent(credential(file=str(file), field="token", expires="at"))
    assert "fake" not in repr(caught.value)


@pytest.mark.parametrize(
    "secret",
    [
        {"env": "A", "field": "a"},
        {"file": "/a", "expires": "a"},
        {"file": "/a", "field": "a..b"},
        {
            "oauth": {
                "token_url": "https://a.test",
                "client_id": "a",
                "refresh_token": {"file": "/a", "field": "a"},
            }
        },
    ],
)
def test_keys_that_do_not_go_together_are_refused(secret):
    with pytest.raises(FumehoodError, match=r"services\.api\.secret"):
        policy_with(**secret)
