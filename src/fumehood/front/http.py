"""Serves one connection to an HTTP service: ends TLS, and finds out which version the client speaks."""

import asyncio
import contextlib
import socket

from fumehood.front import client as limits
from fumehood.front import http1, http2
from fumehood.front.client import Client
from fumehood.ipc.gateway.link import Link
from fumehood.ipc.gateway.messages import Serve
from fumehood.protocols.http1 import BadRequest
from fumehood.protocols.opening import PREFACE


async def serve(link: Link, order: Serve, sock: socket.socket) -> None:
    client = Client(link, order, sock)
    await link.loop.connect_accepted_socket(lambda: client, sock)
    try:
        with contextlib.suppress(ConnectionError):
            await converse(client)
            await client.close()
    finally:
        if not client.lost.done():
            client.flush()
            client.transport.abort()
            await client.lost


async def converse(client: Client) -> None:
    if not (client.buffer or await client.fill()):
        return
    try:
        speaks_http2 = await negotiate(client)
    except BadRequest as refusal:
        client.report(refusal)
        return client.end_writing()
    await (http2.Http2Connection(client).serve() if speaks_http2 else http1.serve(client))


async def negotiate(client: Client) -> bool:
    try:
        async with asyncio.timeout(limits.DEADLINE_SECONDS):
            if client.order.certificate:
                await client.start_tls(client.order.certificate)
                if client.tls and (chosen := client.tls.selected_alpn_protocol()):
                    return chosen == "h2"
            while client.buffer and PREFACE[:-1].startswith(client.buffer) and await client.fill():
                pass
            return client.buffer.startswith(PREFACE)
    except TimeoutError:
        raise BadRequest(408, "too_slow", "the handshake took too long") from None
