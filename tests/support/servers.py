"""Loopback servers that record what reaches them, each connection in a thread of its own."""

import base64
import hashlib
import socket
import threading
import time
from contextlib import suppress
from http.client import responses

import h2.config
import h2.connection
import h2.events
import h2.exceptions
from routes import Abort, Request, answer

WAIT = 0.005


class TcpServer:
    def __init__(self, handler=None, *, banner=b"", host="api.test", address="127.0.0.1", listener=None):
        self.handler, self.banner, self.host, self.address = handler or self.echo, banner, host, address
        self.connections, self.received = 0, b""
        self.closed, self._open = False, set()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = listener or socket.create_server((address, 0), family=family, backlog=2048)
        self.port = self._listener.getsockname()[1]
        self.authority = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def open_connections(self):
        return len(self._open)

    def _accept(self):
        with suppress(OSError), self._listener:
            while True:
                sock, _ = self._listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.connections += 1
                threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        with suppress(OSError, EOFError, Abort), self.wrap(sock) as sock:
            self._open.add(sock)
            try:
                self.handler(sock)
            finally:
                self._open.discard(sock)

    def wrap(self, sock):
        return sock

    def echo(self, sock):
        sock.sendall(self.banner)
        while data := sock.recv(1 << 16):
            self.received += data
            sock.sendall(data)

    def hang_up(self):
        for sock in list(self._open):
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def close(self):
        self.closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.hang_up()


def read_exactly(reader, size):
    data = reader.read(size)
    if len(data) < size:
        raise EOFError
    return data


def read_line(reader):
    line = reader.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return line.rstrip(b"\r\n").decode("latin-1")


def accept_early(bodies, size):
    """A handler that reports success first, and only then reads up to `size` bytes of body into `bodies`."""

    def accept(sock):
        with sock.makefile("rb") as reader:
            while reader.readline().strip():
                pass
            sock.sendall(b"HTTP/1.1 202 Accepted\r\nContent-Length: 2\r\n\r\nok")
            bodies.append(reader.read(size))

    return accept


def websocket_frame(opcode, payload):
    size = len(payload)
    if size < 126:
        return bytes([0x80 | opcode, size]) + payload
    length = b"\x7e" + size.to_bytes(2) if size < 1 << 16 else b"\x7f" + size.to_bytes(8)
    return bytes([0x80 | opcode]) + length + payload


class HttpServer(TcpServer):
    def __init__(self, context=None, *, routes=None, **where):
        self.context, self.routes = context, dict(routes or {})
        self.requests, self.gate = [], threading.Semaphore(0)
        super().__init__(self._speak, **where)
        self.url = f"{'https' if context else 'http'}://{self.authority}"

    @property
    def targets(self):
        return [request.target for request in self.requests]

    def wrap(self, sock):
        if not self.context:
            return sock
        return self.context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)

    def _speak(self, sock):
        number = self.connections
        if self.context:
            sock.do_handshake()
            if sock.selected_alpn_protocol() == "h2":
                with suppress(h2.exceptions.ProtocolError):
                    self._http2(sock, number)
                return
        with sock.makefile("rb") as reader:
            while self._http1(sock, reader, number):
                pass

    def _http1(self, sock, reader, number):
        method, target, _ = read_line(reader).split(" ")
        lines = [line.partition(":") for line in iter(lambda: read_line(reader), "")]
        request = Request(self, "1.1", method, target, [(n, v.strip()) for n, _, v in lines], number)
        self.requests.append(request)
        if request.headers.get("upgrade", "").lower() == "websocket":
            return self._websocket(sock, reader, request)
        if "expect" in request.headers:
            sock.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        if "transfer-encoding" in request.headers:
            while size := int(read_line(reader).partition(";")[0], 16):
                request.add(read_exactly(reader, size))
                read_line(reader)
            while read_line(reader):
                pass
        else:
            while left := int(request.headers.get("content-length", 0)) - request.size:
                request.add(read_exactly(reader, min(left, 1 << 18)))
        request.complete = True

        status, headers, body = answer(request)
        empty = status in (204, 304) or method == "HEAD"
        chunked = not empty and all(name.lower() != "content-length" for name, _ in headers)
        head = [f"HTTP/1.1 {status} {responses.get(status, 'Other')}", *(f"{n}: {v}" for n, v in headers)]
        head += ["Transfer-Encoding: chunked"] * chunked
        sock.sendall("\r\n".join([*head, "", ""]).encode("latin-1"))
        for part in body:
            if self.closed:
                return False
            if part:
                sock.sendall(b"%x\r\n%b\r\n" % (len(part), part) if chunked else part)
            else:
                time.sleep(WAIT)
        if chunked:
            sock.sendall(b"0\r\n\r\n")
        return request.headers.get("connection", "").lower() != "close"

    def _websocket(self, sock, reader, request):
        key = request.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455
        sock.sendall(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %b\r\n\r\n%b"
            % (base64.b64encode(hashlib.sha1(key.encode()).digest()), websocket_frame(1, b"welcome"))
        )
        while True:
            first, second = read_exactly(reader, 2)
            opcode, size = first & 15, second & 127
            if size > 125:
                size = int.from_bytes(read_exactly(reader, 2 if size == 126 else 8))
            mask = (read_exactly(reader, 4) * (size // 4 + 1))[:size]
            payload = (int.from_bytes(read_exactly(reader, size)) ^ int.from_bytes(mask)).to_bytes(size)
            request.add(payload)
            if payload == b"headers":
                payload = repr(request.headers).encode()
            sock.sendall(websocket_frame(10 if opcode == 9 else opcode, payload))
            if opcode == 8:
                return False

    def _http2(self, sock, number):
        peer = h2.connection.H2Connection(h2.config.H2Configuration(False, header_encoding="latin-1"))
        peer.initiate_connection()
        requests, bodies = {}, {}
        while not self.closed:
            waiting = [self._send_some(peer, stream, bodies) for stream in list(bodies)]
            sock.settimeout(None)
            sock.sendall(peer.data_to_send())
            sock.settimeout(WAIT if any(waiting) else None)
            try:
                data = sock.recv(1 << 16)
            except TimeoutError:
                continue
            if not data:
                return
            for event in peer.receive_data(data):
                stream = getattr(event, "stream_id", 0)
                if isinstance(event, h2.events.RequestReceived):
                    fields = dict(event.headers)
                    headers = [(n, v) for n, v in event.headers if n[0] != ":" and n != "host"]
                    headers.insert(0, ("host", fields.get(":authority") or fields["host"]))
                    requests[stream] = Request(self, "2", fields[":method"], fields[":path"], headers, number)
                    self.requests.append(requests[stream])
                elif isinstance(event, h2.events.DataReceived):
                    requests[stream].add(event.data)
                    peer.acknowledge_received_data(event.flow_controlled_length, stream)
                elif isinstance(event, h2.events.StreamEnded):
                    requests[stream].complete = True
                    status, headers, body = answer(requests[stream])
                    with suppress(h2.exceptions.StreamClosedError):
                        peer.send_headers(stream, [(":status", str(status)), *headers])
                        bodies[stream] = [b"", body]
                elif isinstance(event, h2.events.StreamReset):
                    bodies.pop(stream, None)

    def _send_some(self, peer, stream, bodies):
        """Sends until the window is shut or the body ends. True if it should be called again soon."""
        state = bodies[stream]
        try:
            for _ in range(256):
                state[0] = state[0] or next(state[1])
                if not state[0]:
                    break
                room = min(peer.local_flow_control_window(stream), peer.max_outbound_frame_size)
                if not room:
                    return False
                peer.send_data(stream, bytes(state[0][:room]))
                state[0] = memoryview(state[0])[room:]
            return True
        except StopIteration:
            peer.end_stream(stream)
        except Abort:
            peer.reset_stream(stream, 2)
        del bodies[stream]
        return False
