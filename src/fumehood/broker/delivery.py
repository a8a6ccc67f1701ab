"""Gets what a client has sent to its server after the client has gone, or says that it could not.

Outside a sandbox the kernel does that for a closed socket. Here the data may be anywhere on its way: in the
sandbox's own socket, in the front, or in the broker.
"""

import asyncio
import socket
from typing import Any

from fumehood.broker.gateway import Gateway
from fumehood.broker.relay import Checked, Relay
from fumehood.ipc.gateway.link import Stream
from fumehood.ipc.gateway.sockets import STALLED_SECONDS, Progress, acknowledged

DIAL_SECONDS = 3  # a host that drops packets must not hold up the end of every run that tries it
POLL_SECONDS = 0.02
MAX_REPORTED = 10
CUT = (
    "not all that was sent to {} had arrived when the gateway stopped waiting, and the rest may be lost. "
    "Have the command wait for an answer before it closes the connection"
)
QUEUED = (
    "not all that was sent to {} had arrived when the gateway stopped waiting: the host's kernel goes on "
    "sending the rest. To be sure of it, have the command wait for an answer before it exits"
)


class Delivery:
    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.open: dict[asyncio.Task[Any], str] = {}  # each connection's task, and whom it leads to
        self.relays: dict[asyncio.Task[Any], tuple[Relay, socket.socket]] = {}  # with the sandbox's side
        self.warnings: list[str] = []
        self.progress: Progress | None = None  # once the sandbox has ended

    def track(self, task: "asyncio.Task[Any]", peer: str) -> None:
        self.open[task] = peer
        task.add_done_callback(self.open.pop)

    def warn(self, words: str, peer: str) -> None:
        if (warning := words.format(peer)) not in self.warnings and len(self.warnings) < MAX_REPORTED:
            self.warnings.append(warning)

    async def relay(self, relay: Relay, inner: socket.socket, checked: Checked | None = None) -> None:
        """Runs it, as the current connection's. `inner` is its socket to the workload."""
        task = asyncio.current_task()
        assert task
        self.relays[task] = relay, inner
        if self.progress:
            relay.orphan(inner)
        try:
            await relay.run(checked)
        finally:
            del self.relays[task]
        if any(sink is not inner for sink in relay.gave_up_on):
            self.warn(CUT, self.open[task])

    async def abandoned(self, stream: Stream, call: "asyncio.Task[Any]", peer: str) -> None:
        """Nobody waits for this call's response, so it ends once the server has its request."""
        progress = Progress()
        # Nor should a person approve a call whose client has given up.
        while not call.done() and call not in self.gateway.authority.on_loop.asking:
            if stream.upload and stream.upload.delivered():
                break
            if progress.stalled_for(stream.upload and stream.upload.progress()) > STALLED_SECONDS:
                self.warn(CUT, peer)
                break
            await asyncio.sleep(POLL_SECONDS)
        call.cancel()

    def begin(self) -> None:
        """The sandbox's last process has gone. What servers still send would cause a reset, so is dropped."""
        self.progress = Progress()
        for relay, inner in self.relays.values():
            relay.orphan(inner)

    def is_over(self) -> bool:
        """Whether all has arrived, or nothing has moved for too long."""
        assert self.progress
        gateway = self.gateway
        for task, (relay, _) in self.relays.items():
            if relay.delivered():
                task.cancel()
        sockets = {*gateway.dialer.sockets, *(relay.outer for relay, _ in self.relays.values())}
        moved = len(self.open), len(gateway.hosts), sum(acknowledged(sock) for sock in sockets if sock)
        patience = DIAL_SECONDS if gateway.dialer.dialing >= len(self.open) else STALLED_SECONDS
        return not self.open or self.progress.stalled_for(moved) > patience

    def give_up(self) -> None:
        """Before the gateway closes: warns of all that has not arrived."""
        for task, peer in self.open.items():
            relay = self.relays[task][0] if task in self.relays else None
            if not (relay and relay.delivered()):
                self.warn(QUEUED if relay and relay.handed_over() else CUT, peer)
