"""A request's body while it waits in the broker for a decision, as opaque bytes."""

import asyncio
import base64
from collections.abc import Sequence
from typing import Any

import msgspec

from fumehood.broker.exchange import Outgoing
from fumehood.broker.gateway import Gateway
from fumehood.ipc.gateway.link import Stream
from fumehood.ipc.gateway.messages import Continue, End, Headers
from fumehood.model import Action
from fumehood.policy.overrides import refuse_unless_alike
from fumehood.protocols import attributes, http
from fumehood.protocols.overrides import Search

MAX_SHOWN = 1024 * 1024  # of one body, for a person
MAX_HELD = 128 * 1024 * 1024  # of all the bodies and attributes that wait in one gateway
PER_VALUE = 100  # bytes that a parsed value may take beyond its text
PIECE = 64 * 1024
SILENCE = 1  # seconds after which a gRPC stream is taken to be waiting for its server


class HeldBody:
    """The start of a request's body, or all of it. What was taken is what the server gets."""

    def __init__(self, gateway: Gateway, stream: Stream, request: Outgoing) -> None:
        self.gateway = gateway
        self.stream = stream
        self.request = request
        self.data = bytearray(request.body or b"")
        self.end = None if request.body is None else End()
        self.invited = False
        self.charged = 0

    def charge(self, size: int) -> None:
        self.charged += size
        self.gateway.held += size
        if self.gateway.held > MAX_HELD:
            remedy = "answer the calls that wait, or send fewer large ones at once"
            raise http.Unacceptable("too_much_held", "too many large requests are waiting", remedy=remedy)

    def charge_attributes(self, found: dict[str, Any]) -> None:
        size = len(msgspec.msgpack.encode(found))
        self.charge(size + PER_VALUE * min(size, attributes.MAX_VALUES))

    def release(self) -> None:
        self.gateway.held -= self.charged
        self.charged = 0

    def invite(self) -> None:
        if not self.invited:
            self.invited = True
            self.stream.send(Continue())

    async def take(self, limit: int) -> None:
        """Until the body ends or is over the limit."""
        while self.end is None and len(self.data) <= limit:
            self.invite()
            try:
                async with asyncio.timeout(SILENCE if self.request.grpc else None):
                    item = await self.stream.receive()
            except TimeoutError:
                return
            if type(item) is bytes:
                self.charge(len(item))
                self.data += item
            elif isinstance(item, End) and self.request.length in (None, len(self.data)):
                self.end = End(http.request_headers(item.trailers))
            else:
                raise http.malformed("the body is not of the stated length")

    async def receive(self) -> Any:
        """As the stream's own, but what was taken comes first."""
        if self.data:
            piece = bytes(self.data[:PIECE])
            del self.data[:PIECE]
            return piece
        self.release()
        return self.end if self.end and not self.request.websocket else await self.stream.receive()

    def shown(self) -> dict[str, Any]:
        """For the person who is asked. The credential is not in it yet."""
        request, body = self.request, bytes(self.data[:MAX_SHOWN])
        whole = self.end is not None and len(self.data) <= MAX_SHOWN
        shown: dict[str, Any] = {}
        if request.websocket:
            shown["not_seen"] = "This opens a WebSocket. Its messages are not shown, and approval sends them."
        elif not whole:
            shown["not_seen"] = (
                f"Only the first {len(body)} bytes of the body are shown, of "
                f"{request.length or 'an unknown number'}. The rest was not seen, and approval sends it too."
            )
        shown |= {"method": request.method, "host": text(request.authority), "target": text(request.target)}
        shown |= {"headers": lines(request.headers), "body_size": len(body) if whole else request.length}
        shown["body"] = text(body)
        if shown["body"].encode() != body:  # \xff in the text could be one byte or four
            shown["body_base64"] = base64.b64encode(body).decode()
        if self.end and self.end.trailers:
            shown["trailers"] = lines(self.end.trailers)
        return shown


class WatchedBody(HeldBody):
    """A body too large to be read before the decision. It is cut before a `_method` field is sent."""

    def __init__(self, held: HeldBody, search: Search, actions: Sequence[Action]) -> None:
        super().__init__(held.gateway, held.stream, held.request)
        self.held, self.search, self.actions, self.invited = held, search, actions, held.invited

    async def receive(self) -> Any:
        item = await self.held.receive()
        if type(item) is bytes and self.search.feed(item):
            authority = self.gateway.authority
            refuse_unless_alike(authority.policy, authority.rules, self.actions)
        return item


def text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def lines(headers: Headers) -> list[str]:
    return [text(b": ".join(header)) for header in headers]
