"""A service's `block_secrets` on what goes out, and its `untrusted` and `screen` on what comes back."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence

from fumehood.authority.wording import MAKE_ROOM
from fumehood.broker.exchange import Outgoing
from fumehood.broker.held import HeldBody
from fumehood.ipc.gateway.messages import Response
from fumehood.protocols import http, leaks
from fumehood.protocols.screen import Screener

MAX_SCANNED = 16 * 1024 * 1024  # of a request's body, all of which is held until it has been scanned
STEP = 16 * 1024  # of a response, screened between two turns of the event loop
HEADER = b"Fumehood-Screen"
STALE = (b"content-md5", b"content-digest", b"repr-digest", b"digest")  # once characters are stripped
JSON_TYPE = re.compile(rb"[/+-](?:nd)?json")
TEXT_TYPE = re.compile(rb"^text/|[/+-](?:xml|yaml|javascript)$")
FRAMED = (b"application/grpc", b"application/connect+")  # each message states its size
WIDE = re.compile(rb'charset="?(?:utf-?(?:16|32|7)|ucs|unicode|(?:cs)?iso-2022)')
CONTROL = bytes(set(range(32)) - set(b"\t\n\r\x1b"))
LETTER = rb"(?:[\x00-\x7f]|[\xc2-\xf4][\x80-\xbf]{1,3})"
TEXT_RUN = re.compile(rb"\A[\x80-\xbf]{0,3}%b*|%b{16,}" % (LETTER, LETTER))
TEXT_END = re.compile(rb"%b*[\xc2-\xf4]?\Z" % LETTER)


def text_in(piece: bytes) -> bytes:
    """The runs of text, as strings(1) finds them, and both ends. Screening noise would be very slow."""
    piece = piece.translate(None, CONTROL)
    runs = list(TEXT_RUN.finditer(piece))
    end = TEXT_END.search(piece, max(runs[-1].end(), len(piece) - 64))
    joint = b"\n" if end and end.start() > runs[-1].end() else b""
    return b"\n".join(run[0] for run in runs) + joint + (end[0] if end else b"")


def refuse_leak(kind: str | None, place: str) -> None:
    if kind:
        remedy = "take it out of the request; if it belongs there, leave block_secrets off for this service"
        raise http.Unacceptable("secret_in_request", f"there is {kind} in {place}", remedy=remedy)


def unscannable(why: str) -> http.Unacceptable:
    remedy = "send a smaller, uncompressed body, or leave block_secrets off for this service"
    return http.Unacceptable("unscannable", f"the request cannot be scanned for secrets: {why}", 403, remedy)


def scan_head(request: Outgoing, stand_ins: Sequence[bytes]) -> None:
    refuse_leak(leaks.find(request.target, stand_ins), "the request's target")
    refuse_leak(leaks.find_in_headers(request.headers, stand_ins), "a header")
    if request.websocket:
        raise unscannable("it opens a WebSocket")
    for name, value in request.headers:
        coding = http.fold(name) in (b"content-encoding", b"grpc-encoding")
        if coding and value.lower() != b"identity" and request.length != 0:
            raise unscannable("its body is compressed")


async def scan_body(held: HeldBody, stand_ins: Sequence[bytes]) -> None:
    if (held.request.length or 0) <= MAX_SCANNED:
        await held.take(MAX_SCANNED)
    if held.end is None:
        raise unscannable(f"its body is over {MAX_SCANNED >> 20} MiB, or is a stream that stays open")
    refuse_leak(leaks.find_in_headers(held.end.trailers, stand_ins), "a trailer")
    for kind in leaks.scan(bytes(held.data), stand_ins):
        refuse_leak(kind, "the body")
        await asyncio.sleep(0)


def unlogged() -> http.Unacceptable:
    reason = "the response was withheld: it could not be logged"
    return http.Unacceptable("audit_failed", reason, 502, MAKE_ROOM)


class Screening:
    """One response's. `report(findings, stripped)` must log; `taint` is awaited before flagged bytes go."""

    def __init__(
        self, report: Callable[[list[str], int], object], taint: Callable[[], Awaitable[None]]
    ) -> None:
        self.report = report
        self.taint = taint
        self.reported: tuple[bool, bool] | None = None
        self.screener = Screener("text")
        self.alters, self.binary = True, False

    async def begin(self, response: Response, empty: bool) -> bool:
        """Whether the body is to be screened. If not, the response is marked already."""
        response.headers = http.without(response.headers, HEADER.lower())
        stated = http.value_of(response.headers, b"content-type").lower()
        kind = stated.partition(b";")[0].strip()
        if empty or response.status == 101:
            response.headers.append((HEADER, b"skipped"))
            return False
        if WIDE.search(stated):  # text that a model will read, and this cannot
            self.screener.kinds.add("unreadable_charset")
            await self.account()
            self.mark(response, whole=True)
            return False
        if kind == b"text/event-stream":
            self.screener = Screener("events")
        elif JSON_TYPE.search(kind):
            self.screener = Screener("json")
        # A label proves nothing, so all is read. What may be binary, or is a range, keeps its bytes.
        labelled = bool(JSON_TYPE.search(kind) or TEXT_TYPE.search(kind)) and not kind.startswith(FRAMED)
        self.alters, self.binary = labelled and response.status != 206, bool(kind) and not labelled
        return True

    async def feed(self, data: bytes, final: bool = False) -> bytes:
        kept = []
        for start in range(0, len(data), STEP):
            piece = data[start : start + STEP]
            kept.append(self.screener.feed(text_in(piece) if self.binary else piece))
            await asyncio.sleep(0)
        if final:
            kept.append(self.screener.feed(b"", final=True))
        await self.account(due=final)
        return b"".join(kept) if self.alters else data

    async def account(self, due: bool = False) -> None:
        """Logs a response once, and a stream again when it is first flagged or ends otherwise."""
        kinds, stripped = self.screener.kinds, self.screener.stripped if self.alters else 0
        newly_flagged = bool(kinds) and not (self.reported and self.reported[0])
        if newly_flagged or (due and self.reported != (bool(kinds), bool(stripped))):
            self.report(sorted(kinds), stripped)
            self.reported = bool(kinds), bool(stripped)
        if newly_flagged:
            await self.taint()

    def mark(self, response: Response, whole: bool) -> None:
        verdict = b"flagged" if self.screener.kinds else b"passed" if whole else b"streaming"
        if self.alters and (self.screener.stripped or not whole):
            response.headers = http.without(response.headers, *STALE)
        response.headers.append((HEADER, verdict))
