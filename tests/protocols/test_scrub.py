import gzip
import random
import zlib

import brotli
import pytest

from fumehood.protocols import codings, scrub

SECRET = b"s3cret-token"
HIDDEN = b"*" * len(SECRET)
GZIP = [(b"Content-Encoding", b"gzip")]
GRPC = [(b"content-type", b"application/grpc+proto")]


def reader(headers=(), status=200):
    return scrub.reader_for(status, list(headers), False, [SECRET])[1]


def through(body, *chunks):
    return b"".join(part for chunk in chunks for part in body.feed(chunk)) + body.finish()


def at_every_split(wire, headers=(), status=200):
    splits = [(wire[:n], wire[n:]) for n in range(len(wire) + 1)] + [[bytes([byte]) for byte in wire]]
    (only,) = {through(reader(headers, status), *chunks) for chunks in splits}
    return only


def frame(first, payload):
    size = bytes([len(payload)]) if len(payload) < 126 else b"\x7e" + len(payload).to_bytes(2)
    return bytes([first]) + size + payload


def message(payload):
    return b"\0" + len(payload).to_bytes(4) + payload


def test_a_secret_is_filled_at_every_split():
    assert at_every_split(b"s3" + SECRET + SECRET + b" s3c") == b"s3" + HIDDEN + HIDDEN + b" s3c"


def test_lines_go_out_at_once_and_any_other_ending_is_held():
    scrubber = scrub.Scrubber([SECRET])
    assert scrubber.feed(b"data: s3c\n\n") == b"data: s3c\n\n"
    assert scrubber.feed(b"line\nabc") == b"line\n"
    assert scrubber.feed(b"x" * (len(SECRET) - 1)) == b"abc"
    assert scrubber.flush() == b"x" * (len(SECRET) - 1)


@pytest.mark.parametrize(
    ("headers", "status", "wrap"),
    [
        ([], 200, bytes),
        (GZIP, 200, lambda text: gzip.compress(text, 0, mtime=0)),
        (GRPC, 200, message),
        ([], 101, lambda text: frame(1, text[:9]) + frame(0x80, text[9:])),
    ],
    ids=["plain", "gzip", "grpc", "websocket"],
)
def test_the_pieces_are_as_long_for_a_right_guess_as_for_a_wrong_one(headers, status, wrap):
    def lengths(text, seed):
        body, wire, rng, found = reader(headers, status), wrap(text), random.Random(seed), []
        while wire:
            size = rng.randint(1, 12)
            found.append([len(part) for part in body.feed(wire[:size])])
            wire = wire[size:]
        return [*found, len(body.finish())]

    rng = random.Random(4)
    for seed in range(500):
        before, after = (bytes(rng.choices(b"abc \n", k=rng.randint(0, 20))) for _ in range(2))
        right = SECRET[: rng.randint(1, len(SECRET))]
        wrong = right[: rng.randrange(len(right))].ljust(len(right), b"Z")
        assert lengths(before + right + after, seed) == lengths(before + wrong + after, seed)


@pytest.mark.parametrize(
    "secret", [b"a/b+c=", b"p@ss:w0rd!", b'two "words"', "pässword".encode(), b"a\nb\xff"]
)
def test_no_part_of_a_secret_goes_out_whatever_it_consists_of(secret):
    scrubber = scrub.Scrubber([secret])
    assert [scrubber.feed(bytes([byte])) for byte in secret[:-1]] == [b""] * (len(secret) - 1)


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (b"application/vnd.amazon.eventstream", lambda text: (len(text) + 4).to_bytes(4) + text),
        (b"application/connect+proto", message),
    ],
)
def test_a_message_of_stated_size_goes_out_when_it_ends(kind, wrap):
    headers = [(b"content-type", kind)]
    assert list(reader(headers).feed(wrap(b"yes") + wrap(SECRET)[:-1])) == [wrap(b"yes") + wrap(SECRET)[:-12]]
    assert at_every_split(wrap(b"") + wrap(SECRET), headers) == wrap(b"") + wrap(HIDDEN)


def test_a_message_that_seems_to_end_inside_a_secret_gives_none_of_it_away():
    body = reader([(b"content-type", b"application/connect+proto")])
    assert b"".join(body.feed(message(SECRET[:-1]) + SECRET[-1:] + b"\n"))[5:] == HIDDEN + b"\n"


def test_hidden_fields_are_emptied_at_every_split():
    wire = rb'{"t" : "a\"b\\", "u": [{"t":""}, {"t":null}, {"t":"x"}], "at": "\"t\":\"kept\""}'
    clean = rb'{"t" : ""      , "u": [{"t":""}, {"t":null}, {"t":"" }], "at": "\"t\":\"kept\""}'
    for chunks in [(wire[:n], wire[n:]) for n in range(len(wire))] + [[bytes([byte]) for byte in wire]]:
        assert through(scrub.WithoutFields(scrub.Body([SECRET]), ["t"]), *chunks) == clean


@pytest.mark.parametrize("kind", [b"connect+json", b"grpc-web+json", b"grpc+json"])
def test_hidden_fields_are_emptied_in_framed_json(kind):
    headers, prefix = [(b"content-type", b"application/" + kind)], b"\0\0\0\0\x0b"
    wire, clean = (prefix + b'{"t":"abc"}') * 2, (prefix + b'{"t":""   }') * 2
    assert scrub.has_fields(headers)
    assert scrub.reader_for(200, headers, False, [SECRET], ["t"])[1].whole(wire) == clean
    for n in range(len(wire)):
        assert through(scrub.reader_for(200, headers, False, [SECRET], ["t"])[1], wire[:n], wire[n:]) == clean


def test_overlapping_needles_are_filled_alike_however_the_stream_is_cut():
    rng = random.Random(2)
    for _ in range(3000):
        needles = [bytes(rng.choices(b"aaabbb\n", k=rng.randint(2, 5))) for _ in range(3)]
        chunks = [bytes(rng.choices(b"aaabbbc\n", k=rng.randint(0, 6))) for _ in range(6)]
        data = b"".join(chunks)
        hit = {
            at + n
            for s in needles
            for at in range(len(data))
            if data.startswith(s, at)
            for n in range(len(s))
        }
        assert through(scrub.Body(needles), *chunks) == bytes(
            42 if n in hit else c for n, c in enumerate(data)
        )


def test_headers_are_scrubbed():
    headers = [(b"Location", b"/?key=" + SECRET), (SECRET, b"1")]
    assert scrub.scrub_headers(headers, [SECRET]) == [(b"Location", b"/?key=" + HIDDEN), (HIDDEN, b"1")]


@pytest.mark.parametrize(
    ("coding", "wire"),
    [
        (b"gzip", gzip.compress(b"a " + SECRET, mtime=0)),
        (b"GZIP", gzip.compress(b"a " + SECRET[:4], mtime=0) + gzip.compress(SECRET[4:], mtime=0)),
        (b"deflate", zlib.compress(b"a " + SECRET)),
        (b"identity, deflate", zlib.compress(b"a " + SECRET, wbits=-15)),
        (b"br", brotli.compress(b"a " + SECRET)),
    ],
    ids=["gzip", "members", "zlib", "raw", "brotli"],
)
def test_a_compressed_body_is_decoded_and_scrubbed(coding, wire):
    assert at_every_split(wire, [(b"Content-Encoding", coding)]) == b"a " + HIDDEN


@pytest.mark.parametrize("wbits", [31, -15])
def test_decompression_goes_in_bounded_steps(wbits):
    body = reader(GZIP)
    sizes = [len(part) for part in body.feed(zlib.compress(bytes(2**23 + 1), wbits=wbits))]
    assert (max(sizes), sum(sizes), body.finish()) == (codings.STEP, 2**23 + 1, b"")


@pytest.mark.parametrize(
    ("headers", "status", "wire"),
    [
        ([(b"Content-Encoding", b"compress")], 200, b""),
        (GZIP + GZIP, 200, b""),
        (GZIP, 206, b""),
        (GZIP, 200, gzip.compress(SECRET, mtime=0)[:-3]),
        (GZIP, 200, b"\x1f\x8b" + SECRET),
        (GRPC, 200, b"\1\0\0\0\1x"),
        (GRPC, 200, message(b"abc")[:-1]),
        ([(b"Sec-WebSocket-Extensions", b"permessage-deflate")], 101, b""),
        ([], 101, frame(0xC1, b"x")),
        ([], 101, b"\x81\x81maskx"),
    ],
)
def test_what_cannot_be_read_is_never_passed_on(headers, status, wire):
    with pytest.raises(scrub.Unscrubbable):
        through(reader(headers, status), wire)


def test_a_response_without_a_body_needs_no_decoder():
    headers = [(b"Content-Encoding", b"compress")]
    assert scrub.reader_for(304, headers, True, [SECRET])[0] == headers


def test_websocket_fragments_are_scrubbed_as_one_message():
    def wire(text):
        return frame(1, b"x" * 200 + text[:5]) + frame(0x89, text) + frame(0, b"") + frame(0x80, text[5:])

    assert at_every_split(wire(SECRET), status=101) == wire(HIDDEN)


def test_grpc_messages_keep_their_framing():
    assert at_every_split(message(b"") + message(SECRET), GRPC) == message(b"") + message(HIDDEN)


def test_the_end_of_a_message_is_never_held_back():
    assert list(reader(GRPC).feed(message(b"yes"))) == [message(b"yes")]
    assert list(reader(status=101).feed(frame(0x81, b"yes"))) == [frame(0x81, b"yes")]


def test_random_bytes_are_read_or_refused():
    rng, outcomes = random.Random(3), set()
    for _ in range(3000):
        body = reader(*rng.choice([(GZIP, 200), (GRPC, 200), ([], 101)]))
        wire = bytes(rng.choices(b"\0\0\0\1\2\x7e\x7f\x81\x89s", k=rng.randint(0, 12)))
        try:
            outcomes.add(through(body, wire) == wire or not body.same_length)
        except scrub.Unscrubbable:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    ("method", "more", "offer"),
    [("GET", [], b"gzip"), ("HEAD", [], b"identity"), ("GET", [(b"Range", b"bytes=1-")], b"identity")],
)
def test_only_readable_encodings_are_offered(method, more, offer):
    headers = [(b"accept-encoding", b"br, gzip, zstd"), (b"Sec-WebSocket-Extensions", b"permessage-deflate")]
    assert scrub.ask_for_readable(method, headers + more) == [*more, (b"Accept-Encoding", offer)]
