"""Asks systemd for a delegated scope, over D-Bus. Any failure is an OSError."""

import socket
import struct
import time

from jeepney import DBusAddress, Message, MessageType, Parser, message_bus, new_method_call
from jeepney.auth import BEGIN, Authenticator

MANAGER = DBusAddress(
    "/org/freedesktop/systemd1", "org.freedesktop.systemd1", "org.freedesktop.systemd1.Manager"
)
MAX_MESSAGE = 1 << 20  # the replies are some hundred bytes; this leaves room for signals in between


def start_scope(path: str, unit: str, pids: list[int], deadline: float) -> None:
    """Calls StartTransientUnit on the socket at `path`: systemd's own, or a bus."""
    settings = [
        ("PIDs", ("au", pids)),
        ("Delegate", ("b", True)),
        ("TasksMax", ("t", 2**64 - 1)),  # each sandbox has its own limit; systemd's would cap their sum
        ("CollectMode", ("s", "inactive-or-failed")),
    ]
    start = new_method_call(MANAGER, "StartTransientUnit", "ssa(sv)a(sa(sv))", (unit, "fail", settings, []))
    # Not jeepney's own connection: that always says Hello, which only a bus takes.
    calls = [start] if path.endswith("/private") else [message_bus.Hello(), start]
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(time_left(deadline))
        peer.connect(path)
        if not struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]:
            raise OSError("it runs in another PID namespace, where our process numbers mean other processes")
        _authenticate(peer, deadline)
        parser = Parser()
        for serial, call in enumerate(calls, 1):
            peer.sendall(call.serialise(serial))
            # One call is out at a time, so the first return or error is its answer.
            reply = _next_message(peer, parser, deadline)
            while reply.header.message_type not in (MessageType.method_return, MessageType.error):
                reply = _next_message(peer, parser, deadline)
            if reply.header.message_type == MessageType.error:
                raise OSError(str(reply.body[0])[:300] if reply.body else "it refused")


def _authenticate(peer: socket.socket, deadline: float) -> None:
    login = Authenticator()
    peer.sendall(login.data_to_send() + BEGIN)
    try:
        while not login.authenticated:
            login.feed(_receive(peer, deadline))
    except ValueError:
        raise OSError("it did not accept our user ID") from None


def _next_message(peer: socket.socket, parser: Parser, deadline: float) -> Message:
    while True:
        try:
            if message := parser.get_next_message():
                return message
            is_sane = parser.bytes_desired() <= MAX_MESSAGE
        except Exception:  # jeepney has no one error for a damaged message
            is_sane = False
        if not is_sane:
            raise OSError("its reply is not a D-Bus message of a sane size")
        parser.add_data(_receive(peer, deadline))


def _receive(peer: socket.socket, deadline: float) -> bytes:
    peer.settimeout(time_left(deadline))
    if not (data := peer.recv(4096)):
        raise OSError("it closed the connection")
    return data


def time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return left
