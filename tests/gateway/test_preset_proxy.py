"""The proxy that a preset found in a package manager's settings."""

import uvloop
from msgspec.structs import replace

from fumehood.broker import dial
from fumehood.policy import Policy


def test_it_serves_only_the_presets_hosts_and_one_that_makes_no_tunnels_is_passed_over(
    tcp_server, monkeypatch
):
    def tunnel(sock):
        sock.recv(1000)
        sock.sendall(answers.pop(0))

    async def connect_socket(sock, address, port, seconds):
        return await real(sock, "127.0.0.1", direct.port if address == "192.0.2.1" else port, seconds)

    def greeting(host):
        with uvloop.run(dial.Dialer(policy, {}, None).dial(host, 80)) as sock:
            sock.settimeout(10)
            return sock.recv(100)

    answers, real = [b"HTTP/1.1 200 OK\r\n\r\ntunnel", b"HTTP/1.1 403 No\r\n\r\n"], dial.connect_socket
    monkeypatch.setattr(dial, "connect_socket", connect_socket)
    proxy, direct = tcp_server(tunnel), tcp_server(banner=b"direct")
    hosts = ("a.apt.test", "b.apt.test", "other.test")
    policy = Policy.from_dict(
        {"network": {"allow": list(hosts), "resolve": dict.fromkeys(hosts, "192.0.2.1")}}
    )
    policy = replace(
        policy, proxies=(("b.apt.test:80", ""), ("*.apt.test:80", f"http://127.0.0.1:{proxy.port}"))
    )
    assert list(map(greeting, hosts)) == [b"tunnel", b"direct", b"direct"]
    assert (greeting(hosts[0]), proxy.connections) == (b"direct", 2)
