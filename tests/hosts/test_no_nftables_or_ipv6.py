"""The gateway works without either, and what a policy does not allow stays out of reach."""

import json
import shlex
import socket
import sys

import pytest

CURL = "curl -sS --max-time 30"
PUBLISHED = """
{fumehood} run --publish 8000 --timeout 60s -- /usr/bin/python3 -m http.server --bind 127.0.0.1 8000 >&2 &
until curl -sf http://127.0.0.1:8000/page || ! kill -0 $!; do sleep 0.05; done
kill $!; wait
"""
WIDENED = """
import sys, fumehood
policy = fumehood.Policy.from_dict({"network": {"resolve": {"later.test": "127.0.0.1"}}})
with fumehood.Sandbox(policy, name="dev") as box:
    box.allow("later.test")
    try:
        box.allow(sys.argv[1])
    except fumehood.UnsupportedError as error:
        print(error.message)
"""


def denials(result):
    return {denial["resource"]: denial["code"] for denial in result["denials"]}


@pytest.mark.parametrize("lacks", ["nftables", "ipv6", "nftables+ipv6+writable-cgroups"])
def test_the_gateway_serves_what_is_allowed_and_nothing_else(without, serve, policy_file, lacks):
    service, passed, local = serve("api.test", tls=True), serve("passed.test"), serve("localhost")
    other_port = serve("passed.test")
    other_host = f"other.test:{passed.port}"
    urls = [service.url, passed.url, local.url, other_port.url, f"http://{other_host}"]
    script = "".join(f"{CURL} {url} || echo refused; " for url in urls)
    policy = policy_file(service, allow=[passed, local])
    result = without(lacks).run("--policy", policy, "--", "sh", "-c", script)
    assert result.get("stdout") == "hello\n" * 3 + "refused\n" * 2, result
    assert service.requests[0].headers["authorization"] == "Bearer fake-host-secret"
    assert [len(server.requests) for server in (service, passed, local)] == [1, 1, 1]
    assert not other_port.connections
    assert denials(result) == {other_port.authority: "no_rule", "other.test": "no_rule"}


@pytest.mark.parametrize("lacks", ["nftables", "ipv6"])
def test_doctor_passes_and_proxy_mode_is_offered(without, lacks):
    ok, checks = without(lacks).doctor()
    assert ok
    for part in ("nftables", "ipv6"):
        assert checks[f"network.{part}"]["status"] == ("missing" if part == lacks else "ok")
    assert without(lacks).features()["network.proxy"]["status"] == "supported"


@pytest.mark.parametrize(
    ("lacks", "egress"),
    [
        ("nftables", {"redirect": "ports", "ports": [80, 443]}),
        ("ipv6", {"redirect": "nftables", "ipv6": False}),
    ],
)
def test_the_attestation_states_the_difference(without, lacks, egress):
    host = without(lacks)
    done = host.cli("attest", "--statement", host.run("--allow=allowed.test", "--", "true")["sandbox_id"])
    assert egress.items() <= json.loads(done.stdout)["predicate"]["kernel"]["egress"].items()


@pytest.mark.parametrize("lacks", ["nothing", "nftables"])
def test_a_rule_for_every_port_needs_nftables(without, serve, policy_file, lacks):
    server = serve("any.test")
    rule = {"name": "any", "effect": "allow", "action": "net:connect", "resource": "any.test:*"}
    policy = policy_file(rules=[rule], network={"resolve": {"any.test": "127.0.0.1"}})
    result = without(lacks).run("--policy", policy, "--", *CURL.split(), server.url)
    if lacks == "nothing":
        assert (result["stdout"], denials(result)) == ("hello\n", {})
    else:
        assert denials(result) == {server.authority: "port_not_served"}
        assert "nftables" in result["denials"][0]["reason"]
        assert not server.connections


@pytest.mark.parametrize(
    ("lacks", "count", "runs"), [("nothing", 11, True), ("nftables", 10, True), ("nftables", 11, False)]
)
def test_more_than_ten_ports_need_nftables(without, workspace, lacks, count, runs):
    grants = [f"--allow=allowed.test:{8000 + number}" for number in range(count)]
    result = without(lacks).run(*grants, "--", "touch", "ran")
    assert (workspace / "ran").exists() == runs, result
    if not runs:
        assert "nftables" in result["error"]
        assert "at most 10 ports" in result["remedy"]


def test_without_nftables_only_the_web_ports_can_be_allowed_later(without):
    done = without("nftables").execute(sys.executable, "-c", WIDENED, "later.test:8000")
    assert "nftables" in done.stdout, done.stderr
    assert "not 8000" in done.stdout


@pytest.mark.parametrize(("lacks", "error"), [("nothing", ""), ("nftables", "Address already in use")])
def test_listening_on_an_allowed_port_needs_nftables(without, lacks, error):
    listen = "import socket; socket.create_server(('127.0.0.1', 8000))"
    result = without(lacks).run("--allow=allowed.test:8000", "--", "/usr/bin/python3", "-c", listen)
    assert result["exit_code"] == bool(error)
    assert error in result["stderr"]


def test_a_passing_shortage_is_not_taken_for_a_kernel_without_nftables(without):
    result = without("memory-for-nftables").run("--allow=allowed.test", "--", "true")
    assert result["status"] == "refused"
    assert "ran out" in result["error"]


@pytest.mark.parametrize("lacks", ["nothing", "ipv6"])
def test_a_host_with_only_an_ipv6_address_is_unreachable_and_named(without, serve, policy_file, need, lacks):
    need(socket.has_dualstack_ipv6(), "IPv6")
    server = serve("six.test", address="::1")
    result = without(lacks).run("--policy", policy_file(allow=[server]), "--", *CURL.split(), server.url)
    assert len(server.requests) == (lacks == "nothing")
    assert denials(result) == ({} if lacks == "nothing" else {server.authority: "unreachable"})


@pytest.mark.parametrize("lacks", ["ipv6-addresses", "ipv6-addresses+ipv6+nftables"])
def test_a_port_is_published_on_ipv4_alone(without, workspace, lacks):
    """The host is a network namespace of the test's own, where every port is free."""
    (workspace / "page").write_text("published\n")
    host = without(lacks)
    done = host.execute("sh", "-c", PUBLISHED.format(fumehood=shlex.join(host.fumehood)))
    assert done.stdout == "published\n", done.stderr
