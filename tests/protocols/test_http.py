import posixpath
import random
from urllib.parse import unquote

import pytest

from fumehood.protocols import http


@pytest.mark.parametrize(
    ("target", "path"),
    [
        (b"/", "/"),
        (b"/a/b.c/?x=../\\", "/a/b.c/"),
        (b"/%61dmin/%7E%2e", "/admin/~."),
        (b"/@scope%2fpkg", "/@scope%2Fpkg"),
        (b"/caf\xc3\xa9/%c3%a9", "/caf%C3%A9/%C3%A9"),
        (b"/.well-known/a..b/...", "/.well-known/a..b/..."),
        (b"/100%25?payment_method=card&q=%26_method%3D", "/100%25"),
    ],
)
def test_rules_see_one_spelling_of_a_path(target, path):
    assert http.path_of(target) == path


@pytest.mark.parametrize(
    "target",
    [
        *rb"/.. /a/../b /a/. /%2e%2E/b /.%2e /a%2f..%2fb /%252e%252e/b /..;x/b /..%3b/b /..%20/b".split(),
        *rb"/a\b /a%5cb /a%255Cb /a%00 /a%0d%0a /%c0%ae /%u002e /a% /a#b /a?b#c * http://a/".split(),
        b"/%252525252e",
        *rb"/?_method=PUT /?a&%5Fmethod=PUT /?a;_METHOD=x /?.method=x /?_method[]=x /?$httpMethod=x".split(),
        *(b"", b"/a b", b"/a\r\nX: y", b"/a?\n", b"/a\n", b"/" * 200_000),
    ],
    ids=lambda target: repr(target[:30]),
)
def test_a_target_that_servers_read_differently_is_refused(target):
    with pytest.raises(http.Unacceptable):
        http.path_of(target)


def test_no_accepted_path_climbs_however_often_it_is_decoded():
    rng, accepted = random.Random(1), 0
    pieces = rb"/ / . . %2e %2F %25 2e 5c a ; % %3b \ ? %61".split()
    for _ in range(20_000):
        try:
            path = http.path_of(b"/" + b"".join(rng.choices(pieces, k=rng.randint(1, 7))))
        except http.Unacceptable:
            continue
        accepted += 1
        for _ in range(6):
            segments = [part.partition(";")[0] for part in path.split("/")]
            assert ".." not in segments and "\\" not in path
            assert posixpath.normpath("/base" + path).startswith("/base")
            path = unquote(path)
    assert accepted > 1000


def test_merged_slashes_and_dropped_parameters_are_a_second_reading():
    assert http.readings("/a/b%2Fc") == ["/a/b%2Fc"]
    assert http.readings("//admin;v=1/%2Fx") == ["//admin;v=1/%2Fx", "/admin/x"]


@pytest.mark.parametrize("method", ["TRACE", "TRACK", "CONNECT", "delete", "", "GET /", "GET\n"])
def test_echoing_and_odd_methods_are_refused(method):
    http.check_method("PROPFIND")
    with pytest.raises(http.Unacceptable):
        http.check_method(method)


@pytest.mark.parametrize(
    "header",
    [
        (b"X-HTTP-Method-Override", b"DELETE"),
        (b"x_original_url", b"/admin"),
        (b"A", b"b\r\nC: d"),
        (b"A", b"\0"),
        (b"A b", b"c"),
        (b"A\n", b"c"),
        (b":path", b"/"),
        (b"", b"c"),
        (b"A", b"x" * 200_000),
    ],
    ids=lambda header: repr(header)[:40],
)
def test_a_header_that_could_change_the_request_is_refused(header):
    with pytest.raises(http.Unacceptable):
        http.request_headers([header])


def test_framing_and_hop_by_hop_headers_are_dropped():
    names = b"Host Content-Length Transfer_Encoding Upgrade Proxy-Authorization X-Hop X-Kept".split()
    headers = [(b"Connection", b"close, x-hop"), *((name, b"1") for name in names)]
    assert http.request_headers(headers) == [(b"X-Kept", b"1")]


def test_a_refused_path_is_logged_inert_and_without_its_query():
    assert http.printable_path(b"/a\x1b[2J\n?token=1") == "/a%1B%5B2J%0A"
