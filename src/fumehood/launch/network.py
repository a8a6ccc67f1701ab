"""Configures a sandbox's network namespace, and makes the sockets through which the supervisor serves it.

None of this is what keeps traffic in: the namespace has no interface but lo.
"""

from __future__ import annotations

import _socket
import ctypes
import errno
import struct
from _socket import AF_INET, AF_INET6, SOCK_DGRAM, SOCK_RAW, SOCK_STREAM, SOL_SOCKET

from fumehood.ipc.inside import OWN_IPV4, OWN_IPV6
from fumehood.kernel import namespaces, netlink, nftables

REDIRECT_PORT = 4  # never assigned, and far from what servers and the kernel pick
MAX_PORTS = 10  # without nftables each takes a descriptor, and one frame carries them all
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)  # which say nothing of the kernel

SO_ATTACH_FILTER, SOL_RAW, ICMP_FILTER = 26, 255, 1
UNREACHABLE = {AF_INET: 3, AF_INET6: 1}  # the ICMP type

_instruction = struct.Struct("HBBI").pack
# The reset that refuses a connection has the flags RST and ACK, and sequence number 0.
_REFUSALS_ONLY = (
    _instruction(0x50, 0, 0, 13)  # load the flags of the TCP header, which starts at X
    + _instruction(0x15, 0, 3, 0x14)
    + _instruction(0x40, 0, 0, 4)  # load the sequence number
    + _instruction(0x15, 0, 1, 0)
    + _instruction(0x06, 0, 0, 128)  # keep
    + _instruction(0x06, 0, 0, 0)  # drop
)
_SKIP_IP_HEADER = _instruction(0xB1, 0, 0, 0)  # into X; an IPv6 raw socket gets no IP header


class Loopback:
    """Built once in the launcher, and applied by each init."""

    def __init__(self) -> None:
        # Every address is local, so that the kernel answers a stray packet at once, where we can see it.
        self.ipv4 = (
            netlink.set_loopback_up()
            + netlink.add_address(AF_INET, OWN_IPV4, 15)
            + netlink.route_all_to_loopback(AF_INET, OWN_IPV4)
        )
        self.ipv6 = netlink.add_address(AF_INET6, OWN_IPV6, 128)
        self.ipv6 += netlink.route_all_to_loopback(AF_INET6, OWN_IPV6)
        self.filters = {
            AF_INET: ctypes.create_string_buffer(_SKIP_IP_HEADER + _REFUSALS_ONLY),
            AF_INET6: ctypes.create_string_buffer(_REFUSALS_ONLY),
        }
        self.families = [AF_INET]
        self.shares_ports = False

    def configure(self) -> list[int]:
        """Needs no plan. Returns the resolver's socket, and those that see refused traffic."""
        routing = netlink.connect(netlink.ROUTE)
        try:
            netlink.request(routing, self.ipv4)
            try:
                # A filter such as systemd's RestrictAddressFamilies refuses the sockets, but not the address.
                _socket.socket(AF_INET6, SOCK_DGRAM).close()
                netlink.request(routing, self.ipv6)
                self.families.append(AF_INET6)
            except OSError as error:  # IPv6 is left out of the kernel, or switched off
                if error.errno not in (errno.EOPNOTSUPP, errno.EAFNOSUPPORT, errno.EACCES):
                    raise
        finally:
            routing.close()
        namespaces.write("/proc/sys/net/ipv4/ip_unprivileged_port_start", b"0")  # this namespace's own
        resolver = _socket.socket(AF_INET, SOCK_DGRAM)
        resolver.bind(("127.0.0.1", 53))
        fds = [resolver.detach()]
        for family in self.families:
            fds += self.refused_tcp(family), refused_udp(family)
        return fds

    def refused_tcp(self, family: int) -> int:
        # Not a packet socket, which would serve for all four: closing one waits for an RCU grace period.
        sock = _socket.socket(family, SOCK_RAW, _socket.IPPROTO_TCP)
        code = self.filters[family]
        sock.setsockopt(
            SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", len(code) // 8, ctypes.addressof(code))
        )
        return sock.detach()

    def redirect(self, ports: list[int]) -> list[int]:
        """The listeners that outbound TCP reaches: one for all of it, or else one for each of the ports."""
        try:
            load_redirect()
        except OSError as error:
            if error.errno in SHORTAGES:
                raise
            if len(ports) > MAX_PORTS:
                text = f"without nftables NAT ({error.strerror}) a policy can name at most {MAX_PORTS} ports"
                raise OSError(error.errno, text) from None
            self.shares_ports = True
            return [self.listen(port) for port in ports]
        return [self.listen(REDIRECT_PORT)]

    def listen(self, port: int) -> int:
        sock = self.tcp_socket(self.families[-1])
        if sock.family == AF_INET6:
            sock.setsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY, 0)
        sock.bind(("", port))
        sock.listen(4096)
        return sock.detach()

    def tcp_socket(self, family: int) -> _socket.socket:
        sock = _socket.socket(family, SOCK_STREAM)
        if self.shares_ports:  # so that a granted localhost port can be bound beside a listener of ours
            sock.setsockopt(SOL_SOCKET, _socket.SO_REUSEPORT, 1)
        return sock


def refused_udp(family: int) -> int:
    blocked = 0xFFFFFFFF ^ 1 << UNREACHABLE[family]
    if family == AF_INET:
        sock = _socket.socket(family, SOCK_RAW, _socket.IPPROTO_ICMP)
        sock.setsockopt(SOL_RAW, ICMP_FILTER, struct.pack("I", blocked))
    else:
        sock = _socket.socket(family, SOCK_RAW, _socket.IPPROTO_ICMPV6)
        sock.setsockopt(_socket.IPPROTO_ICMPV6, ICMP_FILTER, struct.pack("I", blocked) + b"\xff" * 28)
    return sock.detach()


def load_redirect() -> None:
    spared_ipv4 = [b"\x7f", _socket.inet_pton(AF_INET, OWN_IPV4)]
    spared_ipv6 = [_socket.inet_pton(AF_INET6, address) for address in ("::1", OWN_IPV6)]
    sock = netlink.connect(netlink.NETFILTER)
    try:
        netlink.request(sock, nftables.redirect_tcp(REDIRECT_PORT, spared_ipv4, spared_ipv6))
    finally:
        sock.close()
