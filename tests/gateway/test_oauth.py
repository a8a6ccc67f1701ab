"""Access tokens from a token endpoint on loopback."""

import asyncio
import base64
import json
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest
import uvloop
from certificates import CA
from gateways import gateway_for
from policies import document

import fumehood
from fumehood.broker import logins, oauth, sources
from fumehood.broker.secrets import Credential
from fumehood.errors import SetupError

ENVIRON = {"CLIENT": "fake-client/secret", "REFRESH": "fake-refresh-0"}
CLIENT, REFRESH = {"client_secret": {"env": "CLIENT"}}, {"refresh_token": {"env": "REFRESH"}}


def form(request):
    return dict(parse_qsl(request.body.decode()))


def grant(request, **fields):
    number = len(request.server.requests)
    answer = {"access_token": f"fake-access-{number}", "refresh_token": f"fake-refresh-{number}"}
    return 200, [], json.dumps({**answer, "expires_in": 3600, **fields}).encode()


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(sources, "now", lambda: now[0])
    return now


@pytest.fixture
def endpoint(serve, policy_for):
    def start(route=grant, keys=CLIENT, **options):
        server = serve(host="login.test", routes={"*": route}, **options)
        secret = {"oauth": {"token_url": f"{server.url}/token/", "client_id": "my app", **keys}}
        policy = policy_for(
            serve(), settings={"secret": secret}, network={"resolve": {"login.test": "127.0.0.1"}}
        )
        return server, Credential("api", policy.services["api"], gateway_for(policy, ENVIRON))

    return start


async def token(credential):
    return dict((await credential.apply(b"/", []))[1])[b"Authorization"].decode().removeprefix("Bearer ")


def test_client_credentials_get_a_token(endpoint):
    server, credential = endpoint(keys={**CLIENT, "scope": "read write"})
    assert uvloop.run(token(credential)) == "fake-access-1"
    [request] = server.requests
    assert (request.method, request.target, request.headers["host"]) == ("POST", "/token/", server.authority)
    assert form(request) == {"grant_type": "client_credentials", "scope": "read write"}
    assert base64.b64decode(request.headers["authorization"][6:]) == b"my+app:fake-client%2Fsecret"


def test_an_endpoint_that_reads_only_the_form_works(endpoint):
    server, credential = endpoint(lambda r: grant(r) if "client_secret" in form(r) else (401, [], b""))
    assert uvloop.run(token(credential)) == "fake-access-2"
    assert "authorization" not in server.requests[1].headers


@pytest.mark.parametrize("lasts", [3600, "3600"])
def test_a_token_is_renewed_once_before_it_expires_with_the_rotated_refresh_token(endpoint, clock, lasts):
    server, credential = endpoint(lambda request: grant(request, expires_in=lasts), CLIENT | REFRESH)

    async def after(seconds):
        clock[0] += seconds
        return set(await asyncio.gather(*(token(credential) for _ in range(10))))

    async def story():
        return [await after(seconds) for seconds in (0, 3000, 570)]

    assert uvloop.run(story()) == [{"fake-access-1"}, {"fake-access-1"}, {"fake-access-2"}]
    assert [form(r)["refresh_token"] for r in server.requests] == ["fake-refresh-0", "fake-refresh-1"]
    known = ("fake-access-1", "fake-access-2", "fake-refresh-2", *ENVIRON.values())
    assert {text.encode() for text in known} <= set(credential.needles)


def test_a_failed_renewal_keeps_the_token_until_it_expires_and_no_longer(endpoint, clock):
    server, credential = endpoint()
    uvloop.run(credential.load())
    server.routes["*"] = lambda request: (503, [], b"")
    clock[0] += 3570
    assert [uvloop.run(token(credential)) for _ in range(3)] == ["fake-access-1"] * 3
    assert len(server.requests) == 2
    clock[0] += 60
    with pytest.raises(SetupError, match="status 503"):
        uvloop.run(token(credential))
    server.routes["*"] = grant
    clock[0] += 2
    assert uvloop.run(token(credential)) == "fake-access-4"


def test_a_cancelled_request_does_not_lose_a_rotated_refresh_token(endpoint):
    go = threading.Event()
    server, credential = endpoint(lambda request: go.wait(10) and grant(request), REFRESH)

    async def story():
        first = asyncio.create_task(token(credential))
        while not server.requests:
            await asyncio.sleep(0.01)
        first.cancel()
        go.set()
        await token(credential)
        credential.rejected()
        await token(credential)

    uvloop.run(story())
    used = [form(request)["refresh_token"] for request in server.requests]
    assert used[:2] == ["fake-refresh-0", "fake-refresh-1"]


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (400, b'{"error": "invalid_grant", "error_description": "fake-refresh-0"}', "400, invalid_grant"),
        (400, b'{"error": "fake-refresh-0"}', "status 400"),
        (200, b"<html>fake-refresh-0", "no access token"),
        (200, b'{"access_token": ["fake"]}', "no access token"),
        (200, b'{"error": ' + b"[" * 100_000, "no access token"),
        (200, b'{"access_token": "fake\\r\\nX: 1"}', "control character"),
        (200, b"fake" * 100_000, "longer than"),
    ],
    ids=["refused", "echo", "html", "type", "deep", "lines", "long"],
)
def test_a_bad_answer_is_an_error_that_does_not_repeat_it(endpoint, status, body, cause):
    _, credential = endpoint(lambda request: (status, [], body), REFRESH)
    with pytest.raises(SetupError, match=cause) as caught:
        uvloop.run(credential.load())
    assert caught.value.remedy
    assert "fake" not in repr(caught.value)


def test_a_redirect_is_not_followed(endpoint):
    server, credential = endpoint(lambda request: (307, [("Location", "/elsewhere")], b""))
    with pytest.raises(SetupError, match="status 307"):
        uvloop.run(credential.load())
    assert server.targets == ["/token/"]


def test_an_untrusted_endpoint_is_told_nothing(endpoint, tmp_path):
    server, credential = endpoint(context=CA(tmp_path).server_context("login.test"))
    with pytest.raises(SetupError, match="certificate"):
        uvloop.run(credential.load())
    assert server.requests == []


def test_a_silent_endpoint_times_out(endpoint, monkeypatch):
    monkeypatch.setattr(oauth, "EXCHANGE_SECONDS", 0.2)
    _, credential = endpoint(lambda request: (200, [], iter(lambda: None, 0)))
    with pytest.raises(SetupError, match="did not come"):
        uvloop.run(credential.load())


def test_a_sandbox_calls_with_a_token_that_it_cannot_get_itself(serve, policy_for, monkeypatch):
    api, login = serve(), serve(host="login.test", routes={"/token": grant})
    monkeypatch.setenv("REFRESH", ENVIRON["REFRESH"])
    secret = {"oauth": {"token_url": f"{login.url}/token", "client_id": "app", **REFRESH}}
    policy = policy_for(api, settings={"secret": secret}, network={"resolve": {"login.test": "127.0.0.1"}})
    with fumehood.Sandbox(policy) as box:
        echo = box.run(f"curl -sS {api.url}/status?code=401 {api.url}/headers").stdout
        assert box.run(["curl", "-sS", f"{login.url}/token"]).exit_code != 0
    assert [r.headers["authorization"] for r in api.requests] == [f"Bearer fake-access-{n}" for n in (1, 2)]
    assert "Bearer" in echo
    assert "fake-access" not in echo
    assert len(login.requests) == 2


class Rotating:
    """Takes each refresh token once, and revokes the login if one comes again."""

    def __init__(self, lasts):
        self.valid, self.lasts = ENVIRON["REFRESH"], lasts

    def __call__(self, request):
        if form(request)["refresh_token"] != self.valid:
            self.valid = None
            return 400, [], b'{"error": "invalid_grant"}'
        answer = grant(request, expires_in=self.lasts)
        self.valid = json.loads(answer[2])["refresh_token"]
        return answer


def another(credential, **environ):
    return Credential(
        "api", credential.service, gateway_for(credential.source.dialer.policy, ENVIRON | environ)
    )


@pytest.mark.parametrize(("lasts", "exchanges"), [(30, 6), (3600, 1)])
def test_runs_share_a_login_whose_refresh_token_rotates(endpoint, fumehood_home, lasts, exchanges):
    server, credential = endpoint(Rotating(lasts), REFRESH)

    async def at_once():
        return await asyncio.gather(*(token(another(credential)) for _ in range(5)))

    assert len({*uvloop.run(at_once()), uvloop.run(token(credential))}) == exchanges
    assert [form(r)["refresh_token"] for r in server.requests] == [
        f"fake-refresh-{n}" for n in range(exchanges)
    ]
    (stored,) = fumehood_home.glob("oauth/*/refresh.json")
    assert json.loads(stored.read_text()) == {
        "schema": 1,
        "token": f"fake-refresh-{exchanges}",
        "expires": None,
    }
    assert stored.stat().st_mode & 0o077 == 0


def test_a_rejected_access_token_is_not_shared_and_a_new_login_starts_afresh(endpoint):
    server, credential = endpoint(keys=REFRESH)
    uvloop.run(credential.load())
    credential.rejected()
    assert uvloop.run(token(another(credential))) == "fake-access-2"
    assert uvloop.run(token(another(credential, REFRESH="fake-new"))) == "fake-access-3"
    assert [form(r)["refresh_token"] for r in server.requests] == [
        "fake-refresh-0",
        "fake-refresh-1",
        "fake-new",
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("refresh.json", '{"schema": 2}', "newer"),
        ("refresh.json", "fake", "damaged"),
        ("next", None, "directory"),
    ],
)
def test_no_refresh_token_is_spent_if_the_next_could_not_be_kept(
    endpoint, fumehood_home, name, content, cause
):
    server, credential = endpoint(Rotating(30), REFRESH)
    uvloop.run(credential.load())
    (login,) = fumehood_home.glob("oauth/*")
    (login / name).write_text(content) if content else (login / name).mkdir()
    with pytest.raises(SetupError, match=cause):
        uvloop.run(another(credential).load())
    assert len(server.requests) == 1


def test_resource_and_audience_are_sent(endpoint):
    server, credential = endpoint(
        keys={**CLIENT, "resource": ["https://a.test", "urn:b"], "audience": "mail"}
    )
    uvloop.run(credential.load())
    assert parse_qsl(server.requests[0].body.decode())[1:] == [
        ("audience", "mail"),
        ("resource", "https://a.test"),
        ("resource", "urn:b"),
    ]


def test_a_rotated_refresh_token_outlives_its_run(serve, policy_for, monkeypatch):
    login = serve(host="login.test", routes={"/token": Rotating(30)})
    monkeypatch.setenv("REFRESH", ENVIRON["REFRESH"])
    secret = {"oauth": {"token_url": f"{login.url}/token", "client_id": "app", **REFRESH}}
    policy = policy_for(
        serve(), settings={"secret": secret}, network={"resolve": {"login.test": "127.0.0.1"}}
    )
    assert [fumehood.run(["true"], policy=policy).exit_code for _ in range(2)] == [0, 0]
    assert [form(r)["refresh_token"] for r in login.requests] == ["fake-refresh-0", "fake-refresh-1"]


def test_a_run_that_is_stopped_during_a_renewal_keeps_the_next_refresh_token(
    serve, ca, secret, monkeypatch, workspace, tmp_path_factory, fumehood_home, eventually
):
    def slow(request):
        def body():
            while not request.server.gate.acquire(blocking=False):
                yield None
            yield answer

        answer = grant(request)[2]
        return 200, [], body()

    login = serve(host="login.test", routes={"/token": slow})
    source = {"oauth": {"token_url": f"{login.url}/token", "client_id": "app", **REFRESH}}
    network = {"resolve": {"login.test": "127.0.0.1"}}
    file = tmp_path_factory.mktemp("policy") / "policy.json"
    file.write_text(json.dumps(document(ca.file, serve(), settings={"secret": source}, network=network)))
    command = [sys.executable, "-m", "fumehood", "run", "--policy", file, "--", "true"]
    for count, stop in enumerate((signal.SIGINT, signal.SIGKILL), 1):
        monkeypatch.setenv("REFRESH", f"fake-login-{count}")
        with subprocess.Popen(command, cwd=workspace) as run:
            eventually(lambda count=count: len(login.requests) == count)
            run.send_signal(stop)
            time.sleep(0.3)  # time enough to end, for a run that does not wait
            login.gate.release()
        eventually(lambda count=count: len(list(fumehood_home.glob("oauth/*/refresh.json"))) == count)


@pytest.mark.parametrize("lasts", [None, "", "soon"])
def test_a_token_of_unknown_lifetime_is_shared_only_for_minutes(endpoint, monkeypatch, lasts):
    server, credential = endpoint(Rotating(lasts), REFRESH)
    assert [uvloop.run(token(another(credential))) for _ in range(2)] == ["fake-access-1"] * 2
    later = time.time() + 3600
    monkeypatch.setattr(logins, "time", SimpleNamespace(time=lambda: later, monotonic=time.monotonic))
    assert uvloop.run(token(credential)) == "fake-access-2"
    assert form(server.requests[1])["refresh_token"] == "fake-refresh-1"
