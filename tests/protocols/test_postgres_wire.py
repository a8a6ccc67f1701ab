"""What a client sends is read the same however it arrives, and written back as it was."""

import random

import msgspec
import pytest

from fumehood.protocols.postgres import steps, wire

pytestmark = pytest.mark.once

BIND = steps.Bind(b"p", b"s", [0, 1, 0], [b"a", None, b""], [1])
SAMPLES = [
    (wire.query(b"select 1"), steps.Query(steps.Sql(b"select 1", []))),
    (wire.parse(b"s", b"select $1", [23]), steps.Parse(b"s", steps.Sql(b"select $1", []), [23])),
    (wire.bind(BIND), BIND),
    (b"D\0\0\0\7Pp\0", steps.Describe(True, b"p")),
    (wire.about(b"C", False, b""), steps.Close(False, b"")),
    (wire.execute(b"p", 7), steps.Execute(b"p", 7)),
    (b"E\0\0\0\x09\0\xff\xff\xff\xff", steps.Execute(b"", 0)),
    (wire.message(b"d", b"\0\1"), steps.CopyData(b"\0\1")),
    (wire.message(b"c"), steps.CopyEnd(None)),
    (wire.message(b"f", b"no\0"), steps.CopyEnd(b"no")),
    (wire.message(b"F", b"anything"), steps.FastPath()),
    (wire.FLUSH, steps.Flush()),
    (wire.SYNC, steps.Sync()),
    (wire.message(b"X"), steps.Terminate()),
]
ALL = b"".join(data for data, _ in SAMPLES)


def read(*pieces):
    buffer, found = bytearray(), []
    for piece in pieces:
        buffer += piece
        while step := wire.take_step(buffer, lambda text: steps.Sql(text, [])):
            found.append(step)
    return found


def test_messages_are_read_the_same_at_every_split():
    for at in range(len(ALL) + 1):
        assert read(ALL[:at], ALL[at:]) == [step for _, step in SAMPLES]


def test_a_start_up_packet_is_read_the_same_at_every_split():
    packet = b"\0\0\0\x12\0\3\0\0user\0app\0\0"
    for at in range(len(packet)):
        buffer = bytearray(packet[:at])
        assert wire.take_opening(buffer) is None
        buffer += packet[at:] + b"Q"
        code, body = wire.take_opening(buffer)
        assert (code, wire.startup_parameters(body), buffer) == (wire.VERSION, {"user": "app"}, b"Q")


def test_any_bind_is_written_as_it_was_read():
    rng = random.Random(1)
    for _ in range(300):
        values = [rng.choice([None, rng.randbytes(rng.randrange(9))]) for _ in range(rng.randrange(5))]
        step = steps.Bind(b"", b"n" * rng.randrange(64), [1] * rng.randrange(3), values, [])
        assert read(wire.bind(step)) == [step]


def test_damaged_input_is_refused_or_gives_steps_that_cross_the_link():
    rng, refused = random.Random(2), 0
    for _ in range(3000):
        data = bytearray(ALL)
        for _ in range(rng.randrange(1, 4)):
            data[rng.randrange(len(data))] = rng.choice([0, 255, rng.randrange(256)])
        try:
            found = read(data)
        except wire.Violation:
            refused += 1
        else:
            assert steps.STEPS.decode(msgspec.msgpack.encode(found)) == found
    assert 0 < refused < 3000


@pytest.mark.parametrize(
    "data",
    [
        b"Q\0\0\0\3",
        b"Q" + (steps.MAX_MESSAGE + 1).to_bytes(4),
        wire.message(b"Q", b"select 1"),
        wire.message(b"Q", b"select 1\0drop table t\0"),
        wire.message(b"P", b"n" * 64 + b"\0select 1\0\0\0"),
        wire.message(b"D", b"X\0"),
        wire.message(b"p", b"password\0"),
    ],
)
def test_a_malformed_message_is_refused(data):
    with pytest.raises(wire.Violation):
        read(data)


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n", b"\x16\3\1\2\0\1\0\1", b"\0\0\0\4"])
def test_another_protocol_is_refused_at_once(data):
    with pytest.raises(wire.Violation):
        wire.take_opening(bytearray(data))


def test_text_cannot_end_its_field_early():
    with pytest.raises(wire.Violation):
        wire.parse(b"a\0b", b"select 1")
    assert wire.error("42501", "a\0C00000").count(b"\0C") == 1
