"""The streams between the supervisor and a front."""

import asyncio
import random
import socket

import pytest

from fumehood.ipc.gateway import link, messages
from fumehood.ipc.gateway.link import Link, StreamClosed


async def joined():
    """A front's link, the supervisor's, and a queue of the streams that the supervisor gets."""
    loop, opened = asyncio.get_running_loop(), asyncio.Queue()
    front = Link(messages.TO_FRONT, None, lambda: None)
    supervisor = Link(messages.FROM_FRONT, lambda stream, _: opened.put_nowait(stream), lambda: None)
    for end, sock in zip((front, supervisor), socket.socketpair(), strict=True):
        await loop.connect_accepted_socket(lambda end=end: end, sock)
    return front, supervisor, opened


def test_a_stalled_stream_holds_one_window_and_no_other_stream():
    async def main():
        front, supervisor, opened = await joined()
        data = random.Random(1).randbytes(4 * link.WINDOW)
        stalled = asyncio.create_task(front.open(messages.Closed(1)).write(data))
        await front.open(messages.Closed(2)).write(b"quick")
        first, second = await opened.get(), await opened.get()
        assert await second.receive() == b"quick"
        await asyncio.sleep(0.05)
        assert not stalled.done()
        assert supervisor.unread <= link.WINDOW + link.OVERHEAD
        received = b""
        while len(received) < len(data):
            received += await first.receive()
        assert received == data
        front.transport.abort()
        with pytest.raises(StreamClosed):
            await first.receive()

    asyncio.run(main())


class Wire:
    aborted = False

    def abort(self):
        self.aborted = True


def fed(*pieces):
    async def main():
        streams = []
        end = Link(messages.FROM_FRONT, lambda stream, first: streams.append((first, stream)), lambda: None)
        end.connection_made(wire := Wire())
        for piece in pieces:
            end.data_received(piece)
        return wire.aborted, [(first, [item for item, _ in stream.inbox]) for first, stream in streams]

    return asyncio.run(main())


def frame(stream, kind, payload):
    return link.HEADER.pack(len(payload), stream, kind) + payload


OPENING = frame(1, link.OPEN, link.encode(messages.Closed(7)))
WIRE = OPENING + frame(1, link.DATA, b"body") + frame(1, link.MESSAGE, link.encode(messages.End()))


def test_every_split_reads_the_same():
    for cut in range(len(WIRE)):
        assert fed(WIRE[:cut], WIRE[cut:]) == (False, [(messages.Closed(7), [b"body", messages.End()])])


@pytest.mark.parametrize(
    "bad",
    [
        OPENING + OPENING,
        OPENING + frame(1, link.MESSAGE, link.encode(messages.End([(b"a", bytes(link.MAX_UNASKED))]))),
        link.HEADER.pack(link.MAX_FRAME + 1, 1, link.OPEN),
        frame(1, link.OPEN, link.encode(messages.Continue())),
    ],
    ids=[
        "a stream opened twice",
        "a large message unasked",
        "an oversized frame",
        "a message of the wrong direction",
    ],
)
def test_a_front_that_breaks_the_rules_is_cut_off(bad):
    assert fed(bad)[0]


def test_damaged_frames_never_raise():
    chance = random.Random(2)
    outcomes = set()
    for _ in range(300):
        wire = bytearray(WIRE)
        wire[chance.randrange(len(wire))] = chance.randrange(256)
        outcomes.add(fed(bytes(wire))[0])
    assert outcomes == {True, False}
