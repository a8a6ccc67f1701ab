"""Who may ask for what, and what keeps sandboxes from the server."""

import os
import socket

import pytest

from fumehood import Policy, PolicyError, SetupError, Store
from fumehood.apps.service.ceiling import Ceiling
from fumehood.apps.service.exposure import require_port_unreachable
from fumehood.apps.service.routes import OPERATIONS
from fumehood.apps.service.shapes import Narrowing
from fumehood.apps.service.tokens import read_token

OPEN = {"/openapi.json", "/v1/ready"}
EITHER = {("GET", "/metrics"), ("GET", "/v1/capabilities"), ("GET", "/v1/sandboxes")}
TOKEN = "a-token-for-this-test"


@pytest.mark.parametrize("op", OPERATIONS, ids=lambda op: op.handler.__name__)
def test_each_route_takes_only_its_own_token(shared, op):
    def status(client, **headers):
        return client.request(op.method, op.path.format(id="x"), headers=headers).status_code

    right, wrong = shared.client, shared.approver
    if op.path.startswith("/v1/approvals"):
        right, wrong = wrong, right
    assert status(right) not in (401, 403)
    assert status(wrong) == (200 if op.path in OPEN or (op.method, op.path) in EITHER else 403)
    assert status(shared.anonymous) == (200 if op.path in OPEN else 401)
    assert status(right, Authorization="Bearer nonsense") == (200 if op.path in OPEN else 401)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://localhost", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://localhost:81"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ],
    ids=str,
)
def test_another_site_can_run_nothing(shared, headers, status):
    (mark := shared.workspace / "mark").unlink(missing_ok=True)
    assert (
        shared.client.post("/v1/run", json={"command": "touch mark"}, headers=headers).status_code == status
    )
    assert mark.exists() == (status == 200)
    assert (shared.anonymous.get("/", headers=headers).status_code == 403) == (status == 403)


def test_the_socket_is_private_needs_no_token_and_is_unseen_inside(service):
    server = service(tokens=False)
    assert server.socket.stat().st_mode & 0o777 == 0o600
    assert server.run(["test", "-e", str(server.socket)])["exit_code"] == 1
    assert server.anonymous.get("/v1/approvals").status_code == 403


@pytest.mark.once
def test_the_approver_alone_answers_and_only_for_this_server(asking, service, outside, eventually):
    server, origin = asking
    other = service("--workspace", outside)
    for approve in (False, True):
        command = server.start(f"curl -s -d x=1 {origin.url}/send")
        (request,) = eventually(lambda: server.approver.get("/v1/approvals").json()["approvals"])
        path, answer = f"/v1/approvals/{request['id']}", {"approve": approve, "reason": "looked"}
        assert server.client.post(path, json={"approve": True}).status_code == 403
        assert other.approver.get("/v1/approvals").json()["approvals"] == []
        assert other.approver.post(path, json={"approve": True}).status_code == 404
        assert server.approver.post(path, json=answer).status_code == 200
        assert server.result(command)["id"] == command
        for foreign in (f"commands/{command}", f"commands/{command}/events"):
            assert other.client.get(f"/v1/{foreign}").status_code == 404
        assert origin.seen == [("POST", "/send")] * approve
        assert server.approver.post(path, json=answer).status_code == 404
    assert any("approver token" in event.get("by", "") for event in Store().events(request["sandbox_id"]))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--socket s", "could reach the socket"),
        ("--token-file t", "could reach the token file"),
        ("--approver-token-file ../outside/t --read ../outside", "could reach the token file"),
        ("--token-file link/t", "could redirect the token file"),
        ("--token-file ../t --approver-token-file ../t", "are the same"),
        ("--token-file ../t --env SOME", "would carry a token"),
        ("--socket ../t", "is not a socket"),
        ("--listen 127.0.0.1:0", "needs a token"),
        ("--listen 8700", "is not HOST:PORT"),
        ("--listen 127.0.0.1:0 --token-file ../t --network unmanaged", "could reach the server's port"),
        ("--idle never", "--idle: "),
    ],
)
@pytest.mark.once
def test_an_unsafe_or_mistaken_server_does_not_start(cli, tmp_path, workspace, outside, options, words):
    (tmp_path / "t").touch(0o600)
    (tmp_path / "t").write_text(TOKEN)
    (workspace / "link").symlink_to(outside)
    done = cli("serve", *options.split(), env={"SOME": TOKEN})
    assert done.returncode == 125
    assert words in done.stderr and "remedy: " in done.stderr and TOKEN not in done.stderr
    assert [path.name for path in workspace.iterdir()] == ["link"]


@pytest.mark.once
def test_a_second_server_leaves_the_first_its_socket(shared, cli):
    assert "another server is listening" in cli("serve", "--socket", shared.socket).stderr
    assert shared.anonymous.get("/v1/ready").status_code == 200


@pytest.mark.parametrize(
    "policy",
    [
        lambda port: {"network": {"allow": [f"localhost:{port}"]}},
        lambda port: {"network": {"allow": [f"a.test:{port}"], "resolve": {"a.test": "127.0.0.1"}}},
        lambda port: {"services": {"api": {"protocol": "http", "url": f"http://localhost:{port}"}}},
        lambda port: {"rules": [{"effect": "ask", "action": "net:connect", "resource": f"localhost:{port}"}]},
    ],
)
def test_a_policy_that_leads_to_the_servers_port_is_refused(policy):
    with socket.create_server(("127.0.0.1", 0)) as own:
        port = own.getsockname()[1]
        require_port_unreachable(Policy.from_dict(policy(port - 1)), ["localhost"], port)
        with pytest.raises(PolicyError, match="could reach the server's port"):
            require_port_unreachable(Policy.from_dict(policy(port)), ["localhost"], port)


def test_a_rule_that_asks_about_every_host_does_not_lead_to_a_server_on_loopback(service):
    policy = {"rules": [{"effect": "ask", "action": "net:connect"}]}
    server = service(tcp=True, policy=policy)
    id = server.start(["curl", "-sS", "--noproxy", "", f"{server.url}/v1/ready"])
    while not server.client.get(f"/v1/commands/{id}", params={"wait": 0.1}).json()["result"]:
        for request in Store().approvals():
            Store().approve(request.id)
    assert server.result(id)["exit_code"] and "ready" not in server.result(id)["stdout"]
    with pytest.raises(PolicyError, match="could reach the server's port"):
        require_port_unreachable(Policy.from_dict(policy), ["public.test"], 8400, on_loopback=False)


def test_a_token_file_must_be_private_and_hold_one_long_token(tmp_path):
    (file := tmp_path / "token").touch(0o600)
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        file.write_text(f"{TOKEN}\r\n", encoding)
        assert read_token(str(file)) == TOKEN
    for text in ("", "short", f"{TOKEN}\n{TOKEN}", "x" * 5000):
        file.write_text(text)
        with pytest.raises(SetupError, match="must hold one token"):
            read_token(str(file))
    (tmp_path / "twin").hardlink_to(file)
    with pytest.raises(SetupError, match="hard link"):
        read_token(str(file))
    file.chmod(0o644)
    with pytest.raises(SetupError, match="other users"):
        read_token(str(file))
    if os.geteuid() == 0:
        os.chown(file, 12345, -1)
        with pytest.raises(SetupError, match="belongs to another user"):
            read_token(str(file))


def test_no_sandbox_starts_once_a_grant_has_come_to_hold_a_token(tmp_path, workspace, outside):
    (tmp_path / "data").mkdir()
    (link := tmp_path / "current").symlink_to("data")
    ceiling = Ceiling(Policy.from_dict({"filesystem": {"read": [str(link)]}}), str(workspace))
    ceiling.keep_private("the token file", str(outside / "canary"))
    ceiling.start(Narrowing()).close()
    link.unlink()
    link.symlink_to(outside)
    with pytest.raises(SetupError, match="could reach the token file"):
        ceiling.start(Narrowing())


def test_a_local_mcp_server_may_not_see_a_token_either(tmp_path, workspace, outside):
    (own := tmp_path / "own.toml").write_text(f'filesystem.read = ["{outside}"]')
    files = {"protocol": "mcp", "command": ["/bin/cat"], "sandbox": str(own)}
    ceiling = Ceiling(Policy.from_dict({"services": {"files": files}}), str(workspace))
    ceiling.keep_private("the token file", str(tmp_path / "token"))
    with pytest.raises(PolicyError, match="could reach the token file"):
        ceiling.keep_private("the token file", str(outside / "token"))
