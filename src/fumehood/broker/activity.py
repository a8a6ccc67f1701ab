"""Whether a process that sleeps may be waiting for the gateway, and so is still at work."""

import socket
import time
from typing import TYPE_CHECKING

from fumehood.broker.connection import STALLED_SECONDS, traffic

if TYPE_CHECKING:
    from fumehood.broker.gateway import Gateway

QUIET_MS = 2000  # after which a connection whose content we cannot read counts as idle
HANDSHAKE_SECONDS = 0.25  # for a new connection to the front to bring its first request


def is_busy(gateway: "Gateway") -> bool:
    """True while a connection is being made, a call is under way, or bytes have lately moved."""
    delivery, streams = gateway.delivery, gateway.front.link.streams.values() if gateway.front else ()
    if gateway.starting.locked() or gateway.dialer.dialing:
        return True
    if delivery.open and time.monotonic() - gateway.connected_at < HANDSHAKE_SECONDS:
        return True
    for relay, inner in delivery.relays.values():
        if is_talking(inner, asker="peer" if inner is relay.client else None):
            return True
    if any(not stream.is_session for stream in streams):
        return True
    relayed = {relay.server for relay, _ in delivery.relays.values()}
    return bool(streams) and any(is_talking(sock, "we") for sock in {*gateway.dialer.sockets} - relayed)


def is_talking(sock: socket.socket, asker: str | None) -> bool:
    """`asker` is the side that would be waiting for an answer, if it spoke last."""
    since_sent, since_received, acknowledged, received = traffic(sock)
    if acknowledged <= 1 and not received:  # the SYN counts as one
        return False
    last = "we" if since_sent < since_received else "peer" if since_received < since_sent else ""
    return min(since_sent, since_received) < (STALLED_SECONDS * 1000 if last == asker else QUIET_MS)
