"""Reading a secret, and putting it into a request."""

import asyncio
import base64
import json
import os
import subprocess
from urllib.parse import parse_qsl, quote, quote_plus

import pytest
import uvloop
from gateways import gateway_for
from hypothesis import given
from hypothesis import strategies as st

from fumehood import Policy
from fumehood.broker import sources
from fumehood.broker.secrets import Credential, forms, without
from fumehood.errors import SetupError
from fumehood.policy.protocols.http import HttpSettings
from fumehood.policy.services import Secret
from fumehood.supervisor.gateway import sources as commands

VALUE = 'fake/7Qm+2x"Vb9=Lr4'
BEARER = {"Authorization": "Bearer {secret}"}


def credential(secret=None, environ=None, **settings):
    service = HttpSettings(
        "https://api.test", secret=secret or Secret(env="T"), **settings or {"headers": BEARER}
    )
    environ = {"T": VALUE, "PATH": os.defpath, **(environ or {})}
    return Credential("api", service, gateway_for(Policy(services={"api": service}), environ))


def applied(made, target=b"/", headers=()):
    return uvloop.run(made.apply(target, list(headers)))


def sent(made):
    return dict(applied(made)[1])[b"Authorization"].decode().removeprefix("Bearer ")


def refusal(made):
    with pytest.raises(SetupError) as caught:
        uvloop.run(made.load())
    assert "services.api.secret" in caught.value.message
    assert caught.value.remedy
    assert "fake" not in repr(caught.value)
    return caught.value.message


def basic(login):
    return b"Authorization", b"Basic " + base64.b64encode(login.encode())


def shell(script, folder):
    return Secret(command=("sh", "-c", script), folder=str(folder))


def test_a_variable_comes_from_the_callers_environment_alone(monkeypatch):
    monkeypatch.setenv("OTHER", "fake-of-this-process")
    assert sent(credential()) == VALUE
    assert "OTHER is not set" in refusal(credential(Secret(env="OTHER")))


@pytest.mark.parametrize("content", ["{}", "{}\n", "{}\r\n", "\ufeff{}\n\n"])
def test_a_file_may_have_a_byte_order_mark_and_a_line_ending(tmp_path, content):
    (tmp_path / "token").write_text(content.format(VALUE))
    assert sent(credential(Secret(file=str(tmp_path / "token")))) == VALUE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"fake\r\nX-Other: 1", "several lines"),
        (b"fake\0", "control character"),
        ("fake".encode("utf-16"), "control character"),
        (b"fake" * 5000, "longer than"),
    ],
    ids=["empty", "blank", "lines", "nul", "utf-16", "long"],
)
def test_a_secret_that_cannot_go_into_a_header_is_refused(tmp_path, content, cause):
    (tmp_path / "token").write_bytes(content)
    assert cause in refusal(credential(Secret(file=str(tmp_path / "token"))))


def test_a_missing_file_a_folder_and_a_pipe_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "No such file" in refusal(credential(Secret(file=str(tmp_path / "absent"))))
    for path in (tmp_path, tmp_path / "pipe"):
        assert "not an ordinary file" in refusal(credential(Secret(file=str(path))))


def test_a_command_runs_in_its_folder_with_the_callers_environment_and_no_input(tmp_path):
    (tmp_path / "part").write_text("-here")
    assert sent(credential(shell('cat; printf %s "$T"; cat part', tmp_path))) == VALUE + "-here"


def test_a_command_gets_no_shell(tmp_path):
    assert sent(credential(Secret(command=("echo", "$T;*"), folder=str(tmp_path)))) == "$T;*"


@pytest.mark.parametrize(
    ("script", "cause"),
    [("echo $T; echo $T >&2; exit 3", "status 3"), ("true", "is empty"), ("yes fake", "longer than")],
)
def test_a_commands_failure_never_shows_its_output(tmp_path, capfd, script, cause):
    assert cause in refusal(credential(shell(script, tmp_path)))
    assert capfd.readouterr() == ("", "")


def test_a_missing_program_is_refused(tmp_path):
    assert "not found" in refusal(credential(Secret(command=("no-such-program",), folder=str(tmp_path))))


def test_a_slow_command_is_killed_and_reaped(tmp_path, monkeypatch):
    started, pidfd_open = [], commands.pidfd_open
    monkeypatch.setattr(commands, "pidfd_open", lambda pid: started.append(pid) or pidfd_open(pid))
    monkeypatch.setattr(commands, "COMMAND_SECONDS", 0.1)
    assert "did not finish" in refusal(credential(shell("exec sleep 600", tmp_path)))
    (pid,) = started
    assert not os.path.exists(f"/proc/{pid}")


def test_cancelling_reaps_the_command_and_no_other_child(tmp_path, eventually):
    async def cancel():
        task = asyncio.create_task(credential(shell("echo $$ >p; mv p pid; exec sleep 60", tmp_path)).load())
        while not (tmp_path / "pid").exists():
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    with subprocess.Popen(["sh", "-c", "exit 7"]) as other:
        uvloop.run(cancel())
    assert other.returncode == 7
    assert eventually(lambda: not os.path.exists(f"/proc/{int((tmp_path / 'pid').read_text())}"))


def test_a_command_may_leave_an_agent_that_holds_its_output(tmp_path):
    script = "(until [ -e stop ]; do sleep 0.05; done) & echo $T"
    try:
        assert sent(credential(shell(script, tmp_path))) == VALUE
    finally:
        (tmp_path / "stop").touch()


def test_the_program_is_found_once(tmp_path):
    made = credential(Secret(command=("echo", "real"), folder="/"), {"PATH": f"{tmp_path}:{os.defpath}"})
    assert sent(made) == "real"
    (tmp_path / "echo").write_text("#!/bin/sh\necho planted\n")
    (tmp_path / "echo").chmod(0o755)
    made.rejected()
    assert sent(made) == "real"


def test_a_rejection_reads_the_source_again_but_not_without_pause(tmp_path, monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr(sources, "now", lambda: clock[0])
    made = credential(shell("echo >>runs; echo fake-token-$(wc -l <runs)", tmp_path))
    assert [sent(made), sent(made)] == ["fake-token-1"] * 2
    for _ in range(3):
        made.rejected()
        assert sent(made) == "fake-token-2"
    clock[0] += 2
    assert sent(made) == "fake-token-3"
    assert {b"fake-token-1", b"fake-token-3"} <= set(made.needles)


def test_headers_replace_the_clients_in_any_spelling():
    theirs = [(b"x-api-KEY", b"a"), (b"X_Api_Key", b"b"), (b"Accept", b"*/*")]
    made = credential(headers={"X-Api-Key": "{secret}"})
    assert applied(made, headers=theirs)[1] == [(b"Accept", b"*/*"), (b"X-Api-Key", VALUE.encode())]


@pytest.mark.parametrize(
    ("target", "kept"),
    [
        (b"/a", b"/a?"),
        (b"/a?key=mine", b"/a?"),
        (b"/a%2fb?x=%2f+&%6BEY=1&key&y", b"/a%2fb?x=%2f+&y&"),
        (b"/a?x=1;key=2;monkey=key", b"/a?x=1;monkey=key&"),
    ],
)
def test_a_query_parameter_replaces_the_clients_and_leaves_the_rest(target, kept):
    made = credential(query={"key": "{secret}"})
    assert applied(made, target)[0] == kept + b"key=" + quote(VALUE, "").encode()


@given(st.lists(st.sampled_from(["key", "KEY", "%6b", "ey", "=", "&", ";", "a", "%"])).map("".join))
def test_no_spelling_of_a_replaced_parameter_survives(query):
    left = without(query.encode(), {b"key"}).decode()
    for separator in "&;":
        assert "key" not in [name.lower() for name, _ in parse_qsl(left, True, separator=separator)]
    assert without(query.encode(), {b"other"}) == query.encode()


def test_a_basic_template_decides_the_user():
    made = credential(basic="bot:{secret}")
    assert applied(made, headers=[basic(f"other:{made.stand_in}")])[1] == [basic(f"bot:{VALUE}")]


@pytest.mark.parametrize("login", ["me:{}", "{}:", "{}:x-oauth-basic"])
def test_the_stand_in_in_basic_auth_logs_in(login):
    made = credential()
    [header] = applied(made, headers=[basic(login.format(made.stand_in))])[1]
    assert header == basic(login.format(VALUE))
    assert header[1].removeprefix(b"Basic ") in made.needles


def test_the_stand_in_anywhere_else_is_left_alone():
    made = credential()
    word = made.stand_in.encode()
    for theirs in (basic(f"me:x{made.stand_in}"), basic("me:own"), (b"Authorization", b"Basic \xff!")):
        assert applied(made, b"/%b?a=%b" % (word, word), [(b"X-Note", word), theirs]) == (
            b"/%b?a=%b" % (word, word),
            [(b"X-Note", word), (b"Authorization", f"Bearer {VALUE}".encode())],
        )


def test_each_stand_in_is_new():
    one, other = (credential(headers=BEARER, expose=("A", "B")) for _ in range(2))
    assert one.exposed == {"A": one.stand_in, "B": one.stand_in}
    assert one.stand_in != other.stand_in


def test_a_service_without_a_secret_has_no_needles():
    made = Credential(
        "api", HttpSettings("https://api.test", headers={"X-Version": "2"}), gateway_for(Policy())
    )
    assert applied(made) == (b"/", [(b"X-Version", b"2")])
    assert made.needles == ()


@given(st.text(min_size=8, max_size=40), st.binary(max_size=7), st.binary(max_size=7))
def test_needles_find_the_usual_encodings(secret, before, after):
    around = before + secret.encode() + after
    echoes = [around, base64.b64encode(around), base64.urlsafe_b64encode(around)]
    echoes += [encode(secret).encode() for encode in (quote, quote_plus, json.dumps)]
    needles = forms(secret.encode())
    assert all(any(needle in echo for needle in needles) for echo in echoes)


def test_no_repr_shows_the_secret():
    made = credential()
    uvloop.run(made.load())
    assert "fake" not in repr([made, made.source, made.service])
