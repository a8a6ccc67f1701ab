"""Serves HTTP/2, and so gRPC: each of its streams is an exchange."""

import asyncio
import contextlib
from typing import cast

from h2 import events
from h2.config import H2Configuration
from h2.errors import ErrorCodes
from h2.exceptions import DenialOfServiceError, H2Error
from h2.settings import SettingCodes, Settings

from fumehood.front import client as limits
from fumehood.front.client import Client
from fumehood.front.exchange import Exchange, error_response
from fumehood.ipc.gateway.link import StreamClosed
from fumehood.ipc.gateway.messages import MAX_INLINE_BODY, End, Headers, Request, Response
from fumehood.protocols import http1
from fumehood.protocols.http import value_of
from fumehood.protocols.http1 import BadRequest
from fumehood.protocols.http2 import Http2State

MAX_STREAMS = 256
STREAM_WINDOW = 65535  # the protocol's default, and the most that waits here of a body that is not yet wanted
CONNECTION_WINDOW = MAX_STREAMS * STREAM_WINDOW  # so that waiting streams hold up no other
MAX_RESETS, RESET_SECONDS = 1000, 10
LINGER_SECONDS = 1  # of silence on a stream that has had its response
DUPLEX = (b"application/grpc", b"application/connect+")  # whose calls end with the response
UPLOAD_SECONDS = 5  # of silence, after which an upload of no stated length may be waiting for its response
MAX_UNSENT = 1024 * 1024  # beyond this, a client that does not read is not read either
SETTINGS = {
    SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    SettingCodes.MAX_HEADER_LIST_SIZE: http1.MAX_HEAD,
}


class Http2Connection:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.loop = client.link.loop
        self.h2 = Http2State(H2Configuration(client_side=False, header_encoding=None))
        self.h2.local_settings = Settings(client=False, initial_values=SETTINGS)
        self.h2.decoder.max_header_list_size = http1.MAX_HEAD
        self.exchanges: dict[int, Http2Exchange] = {}
        self.window_opened = asyncio.Event()
        self.flushing = self.over = self.late = False
        self.resets, self.resets_since = 0, self.loop.time()

    async def serve(self) -> None:
        """Returns after `end_writing`."""
        self.h2.initiate_connection()
        try:
            await self.read_frames()
            self.h2.close_connection()
        except TimeoutError:
            self.h2.close_connection()
        except BadRequest as refusal:
            self.client.report(refusal)
            self.h2.close_connection(ErrorCodes.ENHANCE_YOUR_CALM)
        except DenialOfServiceError:
            self.client.report(http1.too_large())
        except H2Error as error:  # its text can quote a header's value
            self.client.report(http1.malformed(f"the client broke HTTP/2's rules ({type(error).__name__})"))
        finally:
            self.flush()
            self.over = True
            for exchange in self.exchanges.values():
                if exchange.ended and not exchange.responded:
                    exchange.abandon()
                elif not (exchange.ended and exchange.answered):
                    # Otherwise only its body is still on the way.
                    exchange.running.cancel()
        self.client.end_writing()
        if self.exchanges:
            await asyncio.wait([exchange.running for exchange in self.exchanges.values()])

    async def read_frames(self) -> None:
        client, deadline = self.client, None
        while True:
            async with asyncio.timeout_at(deadline):
                if not client.buffer and not await client.fill():
                    return
            self.late = client.late
            happened = self.h2.receive_data(client.take())
            for event in happened:
                if isinstance(event, events.ConnectionTerminated) and (
                    event.error_code or not self.exchanges
                ):
                    return  # otherwise the client waits for its responses, and closes after them
                self.handle(event)
            stalled = not happened and not self.exchanges  # part of a frame, or of a head
            deadline = (deadline or self.loop.time() + limits.DEADLINE_SECONDS) if stalled else None
            if (window := self.h2.inbound_flow_control_window) < CONNECTION_WINDOW // 2:
                self.h2.increment_flow_control_window(CONNECTION_WINDOW - window)
            self.flush()
            if client.transport.get_write_buffer_size() > MAX_UNSENT:
                await client.drain()

    def handle(self, event: events.Event) -> None:
        if isinstance(event, events.RequestReceived):
            self.exchanges[event.stream_id] = Http2Exchange(self, event.stream_id, list(event.headers))
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self.window_opened.set()
        elif isinstance(event, events.StreamReset):
            if self.loop.time() > self.resets_since + RESET_SECONDS:
                self.resets, self.resets_since = 0, self.loop.time()
            if exchange := self.exchanges.get(event.stream_id):
                exchange.running.cancel()
                self.resets += not exchange.responded
            if self.resets > MAX_RESETS:
                raise BadRequest(429, "too_many_resets", "the client keeps cancelling its HTTP/2 requests")
        elif exchange := self.exchanges.get(getattr(event, "stream_id", 0)):
            exchange.handle(event)

    def flush_soon(self) -> None:
        if not self.flushing:
            self.flushing = True
            self.loop.call_soon(self.flush)

    def flush(self) -> None:
        self.flushing = False
        if not self.over:
            self.client.unsent.append(self.h2.data_to_send())
            self.client.flush()


def check_fields(fields: Headers) -> Headers:
    """They may go on as HTTP/1.1, which has less room for odd bytes."""
    if not all(http1.TOKEN.fullmatch(name) and http1.TEXT.fullmatch(value) for name, value in fields):
        raise http1.malformed("a header's name or value holds a character that HTTP does not allow")
    return fields


class Http2Exchange(Exchange):
    def __init__(self, session: Http2Connection, id: int, fields: Headers) -> None:
        super().__init__(session.client)
        self.session, self.h2, self.id = session, session.h2, id
        self.late = session.late
        self.data = bytearray()
        self.trailers: Headers = []
        self.received = self.owed = 0
        self.ended = self.complete = False  # the request; the response
        self.declined = False  # the response's status tells the client to stop uploading
        self.early = False  # the response reports success while the upload goes on
        self.answered = False  # all but the end of the response has been sent
        self.arrived = asyncio.Event()
        self.head: Headers | None = None  # of a response that may turn out to be all there is
        # It starts after the frames that came with the head, which may hold the body, or a reset.
        self.running = session.loop.create_task(self.serve(fields))
        self.running.add_done_callback(lambda _: session.exchanges.pop(id))

    def handle(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self.data += event.data
            self.received += len(event.data)
            self.credit(event.flow_controlled_length - len(event.data))  # padding
        elif isinstance(event, events.TrailersReceived):
            self.trailers = [(name, value) for name, value in event.headers]
        elif isinstance(event, events.StreamEnded):
            self.ended = True
        self.arrived.set()

    def credit(self, size: int) -> None:
        self.owed += size
        if self.owed >= STREAM_WINDOW // 4 and not self.ended:
            with contextlib.suppress(H2Error, KeyError):  # a later frame has closed the stream
                self.h2.increment_flow_control_window(self.owed, self.id)
            self.owed = 0
            self.session.flush_soon()

    async def serve(self, fields: Headers) -> None:
        with contextlib.suppress(ConnectionError, H2Error):
            try:
                await self.run(self.request_for(fields))
            except BadRequest as refusal:
                self.client.report(refusal)
                if not self.responded:
                    self.respond(response := error_response(refusal), False)
                    await self.write(response.body or b"")
                    await self.finish([])
            except (ConnectionError, H2Error):
                raise
            except Exception as error:
                self.client.report(BadRequest(500, "front_error", f"the front failed: {type(error)}"))
        if self.complete and not self.ended:
            await self.linger()
        if not (self.complete and self.ended):
            with contextlib.suppress(H2Error):  # NO_ERROR: keep the response, and stop uploading
                code = ErrorCodes.NO_ERROR if self.complete else ErrorCodes.INTERNAL_ERROR
                self.h2.reset_stream(self.id, code)
        elif self.declined:
            # If a whole response comes in the read that stops its upload, libcurl 7.88 waits for more input.
            with contextlib.suppress(H2Error):
                self.h2.ping(bytes(8))
        self.session.flush_soon()

    async def linger(self) -> None:
        """Discards the rest of an upload: some clients lose a response that a reset follows at once."""
        self.session.flush_soon()
        with contextlib.suppress(TimeoutError):
            while not self.ended:
                self.credit(len(self.data))
                self.data.clear()
                self.arrived.clear()
                async with asyncio.timeout(LINGER_SECONDS):
                    await self.arrived.wait()

    def request_for(self, fields: Headers) -> Request:
        """The h2 library has checked the pseudo-headers' order and number, and joined cookie crumbs."""
        pseudo = {name: value for name, value in fields if name.startswith(b":")}
        fields = check_fields([(name, value) for name, value in fields if name not in pseudo])
        method, target = pseudo[b":method"], pseudo.get(b":path", b"")
        hosts = [value for name, value in fields if name == b"host"]
        if b":authority" in pseudo and hosts != [pseudo[b":authority"]]:
            hosts.append(pseudo[b":authority"])
        authority = http1.one_authority(method.decode("latin-1"), hosts)
        if not (http1.TOKEN.fullmatch(method) and http1.TARGET.fullmatch(target) and target[:1] == b"/"):
            raise http1.malformed("the method or the path is malformed")
        lengths = [value for name, value in fields if name == b"content-length"]
        length = self.length = http1.body_length(lengths, None, False) if lengths else None
        self.expects_continue = (b"expect", b"100-continue") in fields
        headers = [field for field in fields if field[0] not in http1.HOP_BY_HOP or field[0] == b"te"]
        body = None
        if self.ended and not self.trailers and len(self.data) <= MAX_INLINE_BODY:
            self.check_length()
            body, length = bytes(self.data), len(self.data)
        connection = self.client.order.connection
        return Request(
            connection, method.decode(), authority, target, headers, length, body, http2=True, late=self.late
        )

    def check_length(self) -> None:
        if self.length not in (None, self.received):
            raise http1.ambiguous("the body is not as long as Content-Length says")

    async def read(self) -> bytes | End:
        while not self.data and not self.ended:
            self.arrived.clear()
            await self.arrived.wait()
        if self.ended:
            if self.declined and self.received < (self.length or 0):
                raise StreamClosed  # the server gets no end of the body, and its response goes on
            self.check_length()
        if not self.data:
            return End(http1.check_trailers(check_fields(self.trailers)))
        data = bytes(self.data)
        self.data.clear()
        self.credit(len(data))
        return data

    def send_headers(self, fields: Headers, last: bool = False) -> None:
        self.h2.send_headers(self.id, fields, end_stream=last)
        self.session.flush_soon()

    def invite(self) -> None:
        self.send_headers([(b":status", b"100")])

    def respond(self, response: Response, bodiless: bool) -> None:
        self.declined = response.status >= 300 and not self.ended
        unsent = self.uploads and not self.ended and self.received != self.length
        duplex = value_of(self.request.headers, b"content-type").startswith(DUPLEX) if unsent else False
        self.early = unsent and response.status < 300 and not duplex
        if stream := self.h2.streams.get(self.id):
            # curl may now end its body short, for which h2 would end the connection. It has no public switch.
            stream._expected_content_length = None
        fields = [(b":status", b"%d" % response.status)]
        fields += [(name.lower(), value) for name, value in response.headers]
        trailers_only = any(name == b"grpc-status" for name, _ in fields)  # gRPC wants that in one frame
        length = response.length if bodiless or response.body is None else len(response.body)
        if length is not None and response.status != 204 and not (trailers_only or self.early):
            fields.append((b"content-length", b"%d" % length))
        if trailers_only or bodiless or response.body == b"":
            self.head = fields
        else:
            self.send_headers(fields)

    async def write(self, data: bytes) -> None:
        if self.head:
            self.send_headers(self.head)
            self.head = None
        rest, session = memoryview(data), self.session
        while rest and not session.over:
            await self.client.writable.wait()
            room = min(self.h2.local_flow_control_window(self.id), self.h2.max_outbound_frame_size)
            if room > 0:
                self.h2.send_data(self.id, cast(bytes, rest[:room]))
                rest = rest[room:]
                session.flush_soon()
            else:
                session.window_opened.clear()
                await session.window_opened.wait()

    async def rest_of_upload(self, task: "asyncio.Task[None]") -> None:
        """Clients such as curl and Go's stop uploading once a response is complete, so its end waits."""
        self.stream.on_close, before = task.cancel, -1
        while not (task.done() or self.stream.closed or self.ended):
            if self.length is None and self.received == before and not self.data:
                return
            before = self.received
            await asyncio.wait([task], timeout=UPLOAD_SECONDS)

    async def finish(self, trailers: Headers) -> None:
        self.answered = True
        if self.early and self.task:
            await self.rest_of_upload(self.task)
            if self.session.over:
                return
        if self.head:
            self.send_headers(self.head, last=not trailers)
        if trailers:
            self.send_headers([(name.lower(), value) for name, value in trailers], last=True)
        elif not self.head:
            self.h2.end_stream(self.id)
        self.complete = True
        self.session.flush_soon()
