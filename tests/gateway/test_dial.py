"""Which addresses are dialled. The resolver is a fake, and only this test's loopback servers are reached."""

import asyncio
import base64
import socket

import pytest
import uvloop

from fumehood import DeniedError, FumehoodError, Policy
from fumehood.broker import dial
from fumehood.broker.corporate import Proxies
from fumehood.broker.dial import Dialer, DialError

PUBLIC = "11.22.33.44"
ANYTHING = [{"name": "anything", "effect": "allow", "action": "net:connect"}]


@pytest.fixture(autouse=True)
def dialled(monkeypatch):
    """Records each address, and lets only loopback through."""
    seen, real = [], dial.connect_socket

    async def connect_socket(sock, address, port, seconds):
        seen.append(address)
        if address not in dial.LOOPBACK:
            sock.close()
            raise TimeoutError
        return await real(sock, address, port, seconds)

    monkeypatch.setattr(dial, "connect_socket", connect_socket)
    return seen


def dialer(*answer, environ=None, rules=(), **network):
    async def resolver(host):
        asked.append(host)
        if not answer:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return answer

    asked = []
    policy = Policy.from_dict({"network": {"allow": ["api.test"], **network}, "rules": list(rules)})
    made = Dialer(policy, environ or {}, resolver)
    made.asked = asked
    return made


def greeting(dialer, host, port):
    with uvloop.run(dialer.dial(host, port)) as sock:
        sock.settimeout(10)
        return sock.recv(100)


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.31.0.1", "192.168.1.1", "169.254.1.1"),
        *("100.64.0.1", "198.19.0.1", "224.0.0.1", "255.255.255.255", "::", "::1", "fe80::1%lo", "fd00::1"),
        *("ff02::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "64:ff9b:1::1", "2002:a00:1::"),
    ],
)
def test_a_name_with_any_address_that_is_not_public_is_refused(address, dialled):
    with pytest.raises(DeniedError) as refusal:
        greeting(dialer(PUBLIC, address), "api.test", 443)
    assert dialled == []
    assert "network.private" in refusal.value.remedy
    assert address not in refusal.value.message


@pytest.mark.parametrize("address", [PUBLIC, "2a00::1", f"64:ff9b::{PUBLIC}", "2002:b16:212c::"])
def test_a_public_address_is_accepted(address):
    assert uvloop.run(dialer(address).addresses("api.test", 443)) == (address,)


def test_a_private_name_is_resolved_once_and_its_addresses_tried_in_turn(tcp_server, dialled):
    server, made = tcp_server(banner=b"hi"), dialer("10.0.0.1", "127.0.0.1", private=["api.test"])
    assert greeting(made, "api.test", server.port) == b"hi"
    assert (made.asked, dialled) == (["api.test"], ["10.0.0.1", "127.0.0.1"])


def test_resolve_needs_no_lookup(tcp_server):
    made = dialer(resolve={"api.test": "127.0.0.1"})
    assert greeting(made, "api.test", tcp_server(banner=b"hi").port) == b"hi"
    assert made.asked == []


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "10.0.0.1", "fd00::1"])
def test_a_wildcard_does_not_admit_an_address_that_is_not_public(host):
    place = f"[{host}]" if ":" in host else host
    for allow in ([], [f"{place}:81"]):
        with pytest.raises(DeniedError):
            uvloop.run(dialer(rules=ANYTHING, allow=allow).addresses(host, 22))
    assert uvloop.run(dialer(allow=[f"{place}:22"]).addresses(host, 22))
    assert uvloop.run(dialer(rules=[{**ANYTHING[0], "resource": f"{place}:22"}]).addresses(host, 22))
    assert uvloop.run(dialer(rules=ANYTHING).addresses(PUBLIC, 22)) == [PUBLIC]


def test_a_lookup_that_fails_or_hangs_is_explained(monkeypatch):
    monkeypatch.setattr(dial, "LOOKUP_SECONDS", 0.01)
    hanging = dialer()
    hanging.resolver = lambda host: asyncio.sleep(60)
    for made in (dialer(), hanging):
        with pytest.raises(DialError, match=r"cannot resolve api\.test: \w"):
            greeting(made, "api.test", 443)


@pytest.fixture
def proxy(tcp_server):
    """It connects nowhere: it plays the server too."""

    def handle(sock):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (more := sock.recv(1000)):
            head += more
        server.heads.append(head.decode())
        sock.sendall(server.answer)

    server = tcp_server(handle)
    server.heads, server.answer = [], b"HTTP/1.1 200 OK\r\nVia: test\r\n\r\ntunnel"
    server.environ = {"HTTPS_PROXY": f"http://anne:fake%40word@127.0.0.1:{server.port}"}
    return server


@pytest.mark.parametrize("answer", [(), (PUBLIC,)])
def test_the_proxy_gets_the_name_and_the_login(proxy, answer):
    assert greeting(dialer(*answer, environ=proxy.environ), "api.test", 443) == b"tunnel"
    assert proxy.heads[0].startswith("CONNECT api.test:443 HTTP/1.1\r\n")
    assert base64.b64encode(b"anne:fake@word").decode() in proxy.heads[0]


def test_the_proxy_gets_the_address_that_resolve_gives(proxy):
    greeting(dialer(environ=proxy.environ, resolve={"api.test": "fd00::1"}), "api.test", 443)
    assert proxy.heads[0].startswith("CONNECT [fd00::1]:443 ")


def test_a_proxy_does_not_lift_the_address_check(proxy):
    with pytest.raises(DeniedError):
        greeting(dialer("10.0.0.1", environ=proxy.environ), "api.test", 443)
    assert proxy.heads == []


@pytest.mark.parametrize("host", ["localhost", "api.test"])
def test_loopback_is_never_proxied(proxy, tcp_server, host):
    port = tcp_server(banner=b"direct").port
    made = dialer(environ=proxy.environ, allow=[f"localhost:{port}"], resolve={"api.test": "127.0.0.1"})
    assert greeting(made, host, port) == b"direct"


@pytest.mark.parametrize(
    "answer", [b"HTTP/1.1 407 fake@word\r\n\r\n", b"", b"nonsense\n\n", b"x" * 20000], ids=len
)
def test_a_proxy_that_refuses_is_reported_without_its_password(proxy, answer, dialled):
    proxy.answer = answer
    with pytest.raises(DialError) as failure:
        greeting(dialer(PUBLIC, environ=proxy.environ), "api.test", 443)
    assert "HTTPS_PROXY" in failure.value.remedy
    assert "fake" not in repr(failure.value) + failure.value.remedy
    assert dialled == ["127.0.0.1"]


@pytest.mark.parametrize(
    "url",
    ["socks5://a:fake@p.test", "https://a:fake@p.test", "http://a:fake", "http://fake:1/x@p.test", "://"],
)
def test_a_proxy_that_cannot_be_used_is_refused_at_once(url):
    with pytest.raises(FumehoodError, match="ALL_PROXY") as refusal:
        dialer(environ={"ALL_PROXY": url})
    assert "fake" not in repr(refusal.value)


def test_the_variables_choose_by_port_and_no_proxy_exempts():
    exempt = "a.test, .B.test,*.c.test,d.test:8443,10.0.0.0/8,[fd00::1],<local>"
    environ = {
        "http_proxy": "web.test:1",
        "HTTP_PROXY": "no.test",
        "ALL_PROXY": "all.test",
        "NO_PROXY": exempt,
    }
    proxies = Proxies(environ)
    assert [proxies.choose("e.test", port).host for port in (80, 443)] == ["web.test", "all.test"]
    for host in ("a.test", "x.a.test", "b.test", "x.c.test", "d.test", "10.1.1.1", "fd00::1"):
        assert proxies.choose(host, 8443) is None
    assert all(proxies.choose(host, 443) for host in ("xa.test", "d.test", PUBLIC))
    assert Proxies({**environ, "no_proxy": "*"}).choose("e.test", 80) is None
