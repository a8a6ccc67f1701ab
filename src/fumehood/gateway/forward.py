"""Carries an allowed request to its server and the response back, at the pace of the slower side."""

import asyncio
from collections.abc import Callable, Sequence

from fumehood.gateway.exchange import Exchange, Outgoing, Unanswered, Unprocessed
from fumehood.gateway.link import Stream
from fumehood.gateway.messages import MAX_INLINE_BODY, Continue, End, Response
from fumehood.gateway.pool import Pool
from fumehood.gateway.secrets import Credential
from fumehood.gateway.upstream1 import WantsHttp2
from fumehood.protocols import http, scrub

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
MAX_ATTEMPTS = 3
PAUSE = 0.2  # seconds of silence after which the bytes that scrubbing holds back go out


async def pauses(exchange: Exchange) -> bool:
    """Whether the server stays silent for PAUSE."""
    if not (exchange.chunks or exchange.ended or exchange.error):
        exchange.readable = asyncio.get_running_loop().create_future()
        await asyncio.wait([exchange.readable], timeout=PAUSE)
    return not (exchange.chunks or exchange.ended or exchange.error)


class Forwarding:
    def __init__(
        self,
        stream: Stream,
        respond: Callable[[Response], None],
        credential: Credential,
        shared: Sequence[Credential] = (),
    ) -> None:
        """`shared` has the credentials of all services on this server, which could echo any of them."""
        self.stream = stream
        self.respond = respond
        self.credential = credential
        self.shared = shared
        self.uploading: asyncio.Task[None] | None = None

    async def run(self, pool: Pool, request: Outgoing) -> None:
        repeatable = request.body is not None and request.method in SAFE_METHODS
        for attempt in range(1, MAX_ATTEMPTS + 1):
            exchange = (attempt == 1 and pool.reuse(request, repeatable)) or await pool.open(request)
            try:
                if request.body is None:
                    self.stream.send(Continue())
                    self.uploading = asyncio.create_task(self.upload(exchange, request.length))
                try:
                    response = await exchange.head()
                except (Unanswered, Unprocessed) as error:
                    if isinstance(error, WantsHttp2):
                        pool.only_http2 = True
                    harmless = repeatable or (isinstance(error, Unprocessed) and request.body is not None)
                    if harmless and attempt < MAX_ATTEMPTS:
                        continue
                    raise
                return await self.download(exchange, response)
            finally:
                if self.uploading:
                    self.uploading.cancel()
                exchange.close()

    async def upload(self, exchange: Exchange, left: int | None) -> None:
        """Bytes beyond the stated length would be a second request, which nobody has decided."""
        try:
            while type(item := await self.stream.receive()) is bytes:
                if left is not None and (left := left - len(item)) < 0:
                    break
                await exchange.write(item)
            if not isinstance(item, End) or left:
                raise http.malformed("the body is not of the stated length")
            exchange.finish(http.request_headers(item.trailers))
        except ConnectionError:
            pass  # a server that stops reading may still have answered, and if not the reader will know
        except Exception as error:
            exchange.fail(error)

    async def download(self, exchange: Exchange, response: Response) -> None:
        if response.status == 401:
            self.credential.rejected()
        needles, body = self.credential.needles, None
        for other in self.shared:
            if other is not self.credential:
                needles += other.needles
        if needles:
            empty = exchange.ended and not exchange.buffered
            response.reason = scrub.scrub(response.reason, needles)
            response.headers, body = scrub.reader_for(response.status, response.headers, empty, needles)
            if not body.same_length:
                response.length = None
        if response.status == 101:
            self.uploading = asyncio.create_task(self.upload(exchange, None))
        elif exchange.ended and not exchange.trailers and self.inline(exchange, response, body):
            return self.respond(response)
        self.respond(response)
        # An abort drops what is held back, since it may have cut a secret short.
        while data := await exchange.read():
            for part in body.feed(data) if body else (data,):
                await self.stream.write(part)
            # A body of known length is no live stream, so there the held bytes wait for the rest.
            if body and body.scrubber.held and response.length is None and await pauses(exchange):
                await self.stream.write(body.release())
        if body:
            await self.stream.write(body.finish())
        self.stream.send(End(scrub.scrub_headers(exchange.trailers, needles)))

    def inline(self, exchange: Exchange, response: Response, body: scrub.Body | None) -> bool:
        """Puts a complete body into the response, if it is small."""
        if exchange.buffered > (MAX_INLINE_BODY if body is None or body.same_length else 0):
            return False
        data = exchange.take()
        if body and data:
            data = body.whole(data)
        response.body = data
        if data or (exchange.request.method != "HEAD" and response.status not in (204, 304)):
            response.length = len(data)
        return True
