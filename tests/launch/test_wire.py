import os
import random
import socket
import threading

import msgspec
import pytest

from fumehood.ipc import wire


@pytest.fixture
def pair():
    ours, theirs = socket.socketpair()
    reader = wire.Reader(theirs)
    yield ours, reader
    ours.close()
    reader.close()


def deliver(sock, reader, pieces):
    got = []
    for piece in filter(None, pieces):
        sock.sendall(piece)
        reader.fill()
        got += [bytes(payload) for payload, _ in iter(reader.pop, None)]
    return got


def test_frames_are_the_same_at_every_split(pair):
    payloads = [b"", b"a", bytes(range(40)), b"", b"end"]
    data = b"".join(map(wire.frame, payloads))
    for n in range(len(data) + 1):
        assert deliver(*pair, [data[:n], data[n:]]) == payloads
    assert deliver(*pair, [bytes([byte]) for byte in data]) == payloads


def test_descriptors_stay_with_their_frame_at_every_split(pair):
    sock, reader = pair
    data = wire.frame(b"with", 1)
    with open(os.devnull) as file:
        for n in range(1, len(data) + 1):
            wire.send(sock, b"before")
            wire.send_some(sock, data[:n], [file.fileno()])
            sock.sendall(data[n:] + wire.frame(b"after"))
            assert reader.receive() == (b"before", [])
            payload, (fd,) = reader.receive()
            assert payload == b"with"
            assert os.path.sameopenfile(fd, file.fileno())
            assert not os.get_inheritable(fd)
            os.close(fd)
            assert reader.receive() == (b"after", [])


def test_the_largest_payload_arrives_and_one_byte_more_is_not_sent(pair):
    sock, reader = pair
    payload = random.Random(1).randbytes(wire.MAX_PAYLOAD)
    sender = threading.Thread(target=wire.send, args=(sock, payload))
    sender.start()
    assert reader.receive() == (payload, [])
    sender.join()
    with pytest.raises(OSError, match="too long"):
        wire.send(sock, payload + b".")


@pytest.mark.parametrize(("size", "count"), [(9, 0), (2**32 - 1, 0), (0, 1)])
def test_a_header_that_claims_too_much_is_refused_before_its_payload(pair, size, count):
    pair[1].limit = 8
    assert deliver(*pair, [wire.frame(bytes(8))]) == [bytes(8)]
    with pytest.raises(OSError, match="bad frame"):
        deliver(*pair, [wire.HEADER.pack(size, count)])


def test_unclaimed_descriptors_are_bounded_and_closed(pair):
    sock, reader = pair
    theirs, ours = os.pipe()
    for _ in range(3):
        wire.send_some(sock, wire.frame(b""), [theirs] * wire.MAX_DESCRIPTORS)
    os.close(theirs)
    reader.fill()
    reader.fill()
    with pytest.raises(OSError, match="too many"):
        reader.fill()
    reader.close()
    with pytest.raises(BrokenPipeError):
        os.write(ours, b".")
    os.close(ours)


def test_a_stream_that_ends_inside_a_frame_gives_no_message(pair):
    sock, reader = pair
    sock.sendall(wire.frame(b"whole")[:-1])
    sock.close()
    with pytest.raises(EOFError):
        reader.receive()


def test_packed_fields_read_as_messagepack():
    rng = random.Random(2)
    for _ in range(200):
        choices = [rng.randrange(-(2**63), 2**63), "", "é\0\n" * rng.randrange(99)]
        fields = rng.choices(choices, k=rng.randrange(20))
        assert msgspec.msgpack.decode(wire.pack(*fields)) == fields
