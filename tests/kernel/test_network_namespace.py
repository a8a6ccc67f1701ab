"""A real network namespace, furnished as init does it, on kernels that lack one thing or another."""

import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from fumehood import Policy
from fumehood.authority import Authority
from fumehood.ipc.inside import OWN_IPV4
from fumehood.kernel.pidfd import pidfd_send_signal
from fumehood.launch.network import REDIRECT_PORT
from fumehood.supervisor import network, resolver, strays
from fumehood.supervisor.parts import Parts
from fumehood.supervisor.reactor import Reactor

# Hands out the namespace's descriptors, then a socket of that namespace for each request.
INIT = """
import os, socket, sys
from fumehood.kernel import namespaces, nftables
from fumehood.launch.network import Loopback

lacks, ports = sys.argv[1], [int(port) for port in sys.argv[2:]]
link, ids = socket.socket(fileno=0), (os.geteuid(), os.getegid())
namespaces.unshare(namespaces.FLAGS["user"] | namespaces.FLAGS["net"])
namespaces.map_ids(1000, 1000, *ids)
if lacks == "ipv6":
    namespaces.write("/proc/sys/net/ipv6/conf/lo/disable_ipv6", b"1")
if lacks == "nat":  # the kernel then refuses the batch as it does without the module
    whole = nftables.redirect_tcp
    nftables.redirect_tcp = lambda *arguments: whole(*arguments).replace(b"redir", b"nodir")
loopback = Loopback()
socket.send_fds(link, [b"."], loopback.configure() + loopback.redirect(ports))
while request := link.recv(2):
    made = loopback.tcp_socket(request[0]) if request[1] == socket.SOCK_STREAM else socket.socket(*request)
    socket.send_fds(link, [b"."], [made.fileno()])
"""


class Namespace:
    def __init__(self, stack, lacks, ports):
        self.stack, self.accepted, self.denials = stack, [], []
        self.link, theirs = socket.socketpair()
        with theirs:
            stack.enter_context(subprocess.Popen([sys.executable, "-c", INIT, lacks, *ports], stdin=theirs))
        stack.enter_context(self.link)
        policy = Policy.from_dict({"network": {"allow": ["*.allowed.test:443", "*.allowed.test:22"]}})
        authority = Authority(policy, lambda *_, **__: 0, lambda d: self.denials.append((d.resource, d.code)))
        self.reactor = Reactor()
        stack.callback(self.reactor.epoll.close)
        parts = Parts(self.reactor)
        stack.callback(self.reap, parts)

        def may_resolve(names, then):
            then(list(map(authority.may_resolve, names)))

        self.network = network.Network(
            self.reactor,
            self.receive(),
            lambda: authority,
            lambda: parts,
            pytest.fail,
            may_resolve,
            self.on_connection,
        )
        stack.callback(self.network.close)

    def receive(self):
        return socket.recv_fds(self.link, 1, 16)[1]

    def reap(self, parts):
        parts.stop(bool)
        while parts.running:
            self.reactor.step(1)

    def on_connection(self, fd, host, port):
        self.accepted.append((host, port))
        with socket.socket(fileno=fd) as sock:
            sock.send(b"gateway")

    def socket(self, address, kind=socket.SOCK_STREAM):
        self.link.send(bytes([socket.AF_INET6 if ":" in address else socket.AF_INET, kind]))
        sock = self.stack.enter_context(socket.socket(fileno=self.receive()[0]))
        sock.settimeout(5)
        return sock

    def connect(self, address, port):
        sock = self.socket(address)
        try:
            sock.connect((address, port))
        finally:
            self.network.flush()
        return sock

    def ask(self, name):
        sock = self.socket("127.0.0.1", socket.SOCK_DGRAM)
        labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
        sock.sendto(b"id\1\0\0\1" + bytes(6) + labels + b"\0\0\1\0\1", ("127.0.0.1", 53))
        self.network.flush()
        reply = sock.recv(512)
        return socket.inet_ntoa(reply[-4:]) if reply[7] else None


@pytest.fixture
def namespace(monkeypatch):
    monkeypatch.setattr(resolver, "FLUSH_SECONDS", 30)  # `ask` has no other wait
    with ExitStack() as stack:
        yield lambda lacks="", ports=("443",): Namespace(stack, lacks, ports)


@pytest.mark.parametrize(("lacks", "redirect"), [("", "nftables"), ("nat", "ports"), ("ipv6", "nftables")])
def test_outbound_connection_arrives_with_its_destination(namespace, need, lacks, redirect):
    need(os.path.exists("/proc/net/if_inet6"), "IPv6")
    inside = namespace(lacks)
    assert inside.network.state()["redirect"] == redirect
    assert inside.network.state()["ipv6"] == (lacks != "ipv6")
    literals = ["192.0.2.1"] if lacks == "ipv6" else ["192.0.2.1", "2001:db8::1"]
    for address in (inside.ask("a.allowed.test"), *literals):
        assert inside.connect(address, 443).recv(9) == b"gateway"
    assert inside.accepted == [(host, 443) for host in ("a.allowed.test", *literals)]


def test_every_port_is_redirected(namespace):
    inside = namespace()
    for port in (22, REDIRECT_PORT, 65535):
        inside.connect("192.0.2.1", port)
    assert [port for _, port in inside.accepted] == [22, REDIRECT_PORT, 65535]


def test_without_nat_other_ports_are_refused_and_recorded(namespace):
    inside = namespace("nat")
    assert inside.network.state()["ports"] == [443]
    for address in ("192.0.2.1", inside.ask("a.allowed.test")):
        with pytest.raises(ConnectionRefusedError):
            inside.connect(address, 22)
    assert inside.denials == [("192.0.2.1:22", "no_rule"), ("a.allowed.test:22", "port_not_served")]


def test_without_nat_too_many_ports_are_refused(namespace, capfd):
    inside = namespace("nat", [str(port) for port in range(8000, 8011)])
    inside.stack.close()
    assert "at most 10 ports" in capfd.readouterr().err


@pytest.mark.parametrize("lacks", ["", "nat"])
@pytest.mark.parametrize("address", ["127.0.0.1", OWN_IPV4])
def test_sandbox_own_addresses_are_not_redirected(namespace, lacks, address):
    inside = namespace(lacks)
    server = inside.socket(address)
    server.bind((address, 443))
    server.listen()
    inside.connect(address, 443)
    server.accept()[0].close()
    assert inside.accepted == []


@pytest.mark.parametrize(("lacks", "port"), [("", REDIRECT_PORT), ("nat", 443)])
def test_direct_connection_to_the_listener_is_dropped(namespace, lacks, port):
    inside = namespace(lacks)
    assert inside.connect("127.0.0.1", port).recv(9) == b""
    assert inside.accepted == []


def test_connection_waits_while_the_supervisor_has_no_descriptors(namespace, eventually):
    inside = namespace()
    client = inside.socket("192.0.2.1")
    client.connect(("192.0.2.1", 443))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        inside.reactor.step(1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert inside.accepted == []
    eventually(lambda: inside.reactor.step(0.05) or inside.accepted)
    assert client.recv(9) == b"gateway"


def test_addresses_are_stable_and_bounded_in_number(namespace, monkeypatch):
    monkeypatch.setattr(network, "MAX_NAMES", 2)
    inside = namespace()
    answers = [inside.ask(f"{name}.allowed.test") for name in "abcA"]
    assert answers == ["198.18.0.2", "198.18.0.3", None, "198.18.0.2"]
    assert inside.denials == [("c.allowed.test", "too_many_names")]


def test_a_parser_that_hangs_is_not_waited_for_and_is_replaced(namespace, monkeypatch, eventually):
    inside = namespace()
    assert inside.ask("a.allowed.test")
    stub = inside.network.resolver
    (part,) = stub.parts.running
    pidfd_send_signal(part.pidfd, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(resolver, "FLUSH_SECONDS", 0)
        patch.setattr(resolver, "PARSE_SECONDS", 0.1)
        inside.socket("127.0.0.1", socket.SOCK_DGRAM).sendto(b"a query", ("127.0.0.1", 53))
        inside.network.flush()
    inside.network.flush()
    assert stub.is_parsing  # both returned with no answer, and before the parser was given up on
    eventually(lambda: inside.reactor.step(0.05) or part not in stub.parts.running)
    assert inside.ask("b.allowed.test")


def test_a_flood_of_names_is_not_remembered(namespace, monkeypatch):
    monkeypatch.setattr(strays, "MAX_SEEN", 3)
    inside = namespace()
    for number in range(8):
        assert inside.ask(f"n{number}.test") is None
    assert (len(inside.denials), len(inside.network.recorded.seen)) == (8, 2)
    assert inside.ask("a.allowed.test")


def test_odd_name_under_an_allowed_wildcard_does_not_resolve(namespace):
    inside = namespace()
    assert inside.ask("\x1b[2J.allowed.test") is None
    assert inside.denials == [("\\027\\0912j.allowed.test", "bad_host")]
