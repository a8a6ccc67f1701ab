"""Turns refused look-ups, connections and datagrams into denials, each with a remedy."""

import _socket
import struct
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from fumehood.model import Action, Decision
from fumehood.protocols.hosts import join_host_port

if TYPE_CHECKING:
    from fumehood.authority import Authority

MAX_SEEN = 10_000
ATTEMPT_SECONDS = 2
LISTENERS_SECONDS = 1.0  # reading the host's socket tables can take milliseconds
LISTENING = "0A"


class Strays:
    def __init__(self, authority: Callable[[], "Authority"]) -> None:
        self.authority = authority
        self.seen: dict[tuple[str, str], float] = {}  # when each was last reported, during this command
        self.host_ports: set[int] = set()
        self.stale_at = 0.0

    def name(self, name: str) -> None:
        decision = self.decide(f"{name}:443")
        remedy = f"add --allow {name} for ports 80 and 443, or --allow {name}:PORT for another"
        if sandbox := self.authority().widenable_as:
            remedy = f"run `fumehood allow {sandbox} {name}` for ports 80 and 443, or add :PORT for another"
        if decision.rule:
            remedy = decision.remedy  # no grant outweighs a rule that denies
        self.record(name, decision.code, f"{name} is not an allowed host, so it does not resolve", remedy)

    def odd_name(self, name: str) -> None:
        self.record(
            name, "bad_host", f"{name} is not a host name", "correct the name: no policy can allow it"
        )

    def too_many_names(self, name: str, most: int) -> None:
        reason = f"{name} does not resolve: this sandbox has already looked up {most} names"
        self.record(name, "too_many_names", reason, "start a new sandbox")

    def connection(self, host: str, port: int) -> None:
        place = join_host_port(host, port)
        if not port:
            return
        decision = self.decide(place)
        if decision.effect == "deny":
            self.record(place, decision.code, decision.reason, decision.remedy)
        else:
            reason = (
                f"without nftables NAT, only the ports that the policy named at the start work, not {port}"
            )
            self.record(place, "port_not_served", reason, "start a new sandbox whose policy names it")

    def datagram(self, host: str, port: int) -> None:
        place = join_host_port(host, port)
        remedy = "use TCP: UDP never leaves a sandbox, unless its network mode is unmanaged"
        self.record(place, "udp", f"a UDP datagram to {place} was dropped", remedy)

    def loopback(self, address: str, port: int) -> None:
        """Programs probe their own ports all the time. It is news only if the host would have answered."""
        if address not in ("127.0.0.1", "::1"):
            return
        if time.monotonic() >= self.stale_at:
            self.host_ports = host_listeners()
            self.stale_at = time.monotonic() + LISTENERS_SECONDS
        place = f"localhost:{port}"
        if port not in self.host_ports or port in self.authority().policy.network.publish:  # that one is ours
            return
        if (decision := self.decide(place)).effect == "deny":
            reason = f"the sandbox has its own localhost, and the host's port {port} is not allowed"
            self.record(place, decision.code, reason, decision.remedy)

    def decide(self, place: str) -> Decision:
        return self.authority().check(Action("net:connect", place))

    def record(self, resource: str, code: str, reason: str, remedy: str) -> None:
        """The log counts each packet. One attempt may send several, and the user is told of it once."""
        now = time.monotonic()
        again = now < self.seen.get((resource, code), -ATTEMPT_SECONDS) + ATTEMPT_SECONDS
        if len(self.seen) >= MAX_SEEN:
            self.seen.clear()
        if not again:
            self.seen[resource, code] = now
        self.authority().refuse(Action("net:connect", resource), code, reason, remedy, again)


def host_listeners() -> set[int]:
    """The TCP ports on which the host's localhost answers."""
    reachable = {_as_listed(_socket.AF_INET, address) for address in ("0.0.0.0", "127.0.0.1")}
    reachable |= {_as_listed(_socket.AF_INET6, address) for address in ("::", "::1", "::ffff:127.0.0.1")}
    ports = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        try:
            with open(table) as lines:
                next(lines, None)
                for line in lines:
                    _, local, _, state, _ = line.split(maxsplit=4)
                    if state != LISTENING:
                        break  # listeners come first
                    address, port = local.split(":")
                    if address in reachable:
                        ports.add(int(port, 16))
        except OSError:
            continue  # no IPv6
    return ports


def _as_listed(family: int, address: str) -> str:
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("I", _socket.inet_pton(family, address)))
