"""Whether a process that sleeps may be waiting for the gateway, and so is still at work."""

import socket
import time

from fumehood.broker.router import Router
from fumehood.ipc.gateway.sockets import STALLED_SECONDS, traffic

QUIET_MS = 2000  # after which a connection whose content we cannot read counts as idle
HANDSHAKE_SECONDS = 0.25  # for a new connection to the front to bring its first request


def is_busy(router: Router) -> bool:
    """True while a connection is being made, a call is under way, or bytes have lately moved."""
    delivery, front, dialer = router.delivery, router.front, router.gateway.dialer
    streams = front.link.streams.values() if front.link else ()
    if front.starting.locked() or dialer.dialing:
        return True
    if delivery.open and time.monotonic() - max(router.accepted_at, front.handed_over_at) < HANDSHAKE_SECONDS:
        return True
    for relay, inner in delivery.relays.values():
        if is_talking(inner, asker="peer" if inner is relay.client else None):
            return True
    if any(not stream.is_session for stream in streams):
        return True
    relayed = {relay.server for relay, _ in delivery.relays.values()}
    return bool(streams) and any(is_talking(sock, "we") for sock in {*dialer.sockets} - relayed)


def is_talking(sock: socket.socket, asker: str | None) -> bool:
    """`asker` is the side that would be waiting for an answer, if it spoke last."""
    since_sent, since_received, acknowledged, received = traffic(sock)
    if acknowledged <= 1 and not received:  # the SYN counts as one
        return False
    last = "we" if since_sent < since_received else "peer" if since_received < since_sent else ""
    return min(since_sent, since_received) < (STALLED_SECONDS * 1000 if last == asker else QUIET_MS)
