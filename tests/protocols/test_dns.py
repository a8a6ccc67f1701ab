import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood.protocols import dns

ADDRESS = bytes([198, 18, 0, 2])
LABELS = st.lists(st.binary(min_size=1, max_size=40), max_size=6)


def packet(*labels, kind=1, flags=0x100, questions=1):
    name = b"".join(bytes([len(label)]) + label for label in labels) + b"\0"
    return struct.pack(">6H", 0x1234, flags, questions, 0, 0, 0) + name + struct.pack(">HH", kind, 1)


def test_answer_repeats_the_question_in_its_own_case_and_cannot_be_cached():
    query = dns.parse(packet(b"Api", b"TEST") + b"an EDNS record")
    assert query.name == "api.test"
    assert dns.answer(query, address=ADDRESS) == (
        bytes.fromhex("1234 8580 0001 0001 0000 0000")
        + b"\3Api\4TEST\0\0\1\0\1"
        + bytes.fromhex("c00c 0001 0001 00000000 0004")
        + ADDRESS
    )


@pytest.mark.parametrize("kind", [28, 16, 65, 255])
def test_other_record_types_get_an_empty_answer(kind):
    asked = packet(b"a", kind=kind)
    assert dns.answer(dns.parse(asked), address=ADDRESS) == asked[:2] + b"\x85\x80" + asked[4:]


def test_dot_within_a_label_does_not_pass_for_a_separator():
    assert dns.parse(packet(b"api.test")).name == "api\\046test"


def test_longest_name_is_read_and_one_byte_more_is_not():
    assert len(dns.parse(packet(*[b"a" * 63] * 3, b"a" * 61)).name) == 253
    with pytest.raises(ValueError, match="too long"):
        dns.parse(packet(*[b"a" * 63] * 3, b"a" * 62))


@pytest.mark.parametrize(
    "bad",
    [
        packet(b"a", questions=0),
        packet(b"a", questions=2),
        packet(b"a", flags=0x2800),
        packet(b"a" * 64),
        packet()[:12] + b"\xc0\x0c\0\1\0\1",
    ],
)
def test_unusual_query_gets_a_format_error(bad):
    with pytest.raises(ValueError, match=r"query|name"):
        dns.parse(bad)
    assert dns.reject(bad)[3] & 15 == dns.FORMAT_ERROR


def test_response_gets_no_reply():
    response = dns.answer(dns.parse(packet(b"a")))
    with pytest.raises(ValueError, match="query"):
        dns.parse(response)
    assert dns.reject(response) is None


@given(LABELS)
def test_query_cut_anywhere_is_refused(labels):
    whole = packet(*labels)
    for size in range(len(whole)):
        with pytest.raises(ValueError, match="cut short"):
            dns.parse(whole[:size])


@given(LABELS)
def test_name_is_plain_text_with_a_part_for_each_label(labels):
    name = dns.parse(packet(*labels)).name
    assert set(name) <= set("abcdefghijklmnopqrstuvwxyz0123456789-_.\\")
    assert name.count(".") == max(len(labels) - 1, 0)


@given(st.binary(max_size=512) | st.binary(max_size=500).map(packet()[:12].__add__))
def test_any_bytes_get_a_bounded_reply_or_none(data):
    reply = dns.reject(data) or b""
    with suppress(ValueError):
        reply = dns.answer(dns.parse(data), address=ADDRESS)
    assert len(reply) <= len(data) + 16
