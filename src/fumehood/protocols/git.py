"""git's smart protocol over HTTP: what a request is for, the commands of a push, and refusals. No I/O."""

import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from fumehood.protocols import http
from fumehood.protocols.attributes import Unreadable

MAX_START = 1024 * 1024  # of a push, up to its pack: as sent, and decompressed
MAX_COMMANDS = 2048  # each is decided and logged
MAX_OPTIONS = 64
MAX_NAME = 1000  # bytes of a repository's name, a ref or an option; the log keeps a resource whole
MAX_LINE = 65520  # git's own limit
BAND = 995  # bytes in one packet of the smaller side-band
FLUSH, GZIP = b"0000", b"\x1f\x8b"

SERVICE = "git-(?:upload|receive)-pack"
REQUEST = re.compile(rf"GET /(.+)/info/refs\?service=({SERVICE})|POST /(.+)/({SERVICE})")
GIT_PATH = re.compile(r"/git-(?:upload|receive)-(?:pack|archive)(?![\w-])|/info/refs(?![\w-]).*\?.", re.S)
SEGMENT = re.compile(r"[\w.~+@-]+(?:%20[\w.~+@-]+)*", re.ASCII)
BAD_IN_REF = re.compile(r"[ ~^:?*\[\\]|\.\.|@\{|//|/\.|\.lock(?:/|\Z)|[/.]\Z|/(?i:refs)(?:/|\Z)")
SIZE = re.compile(rb"[0-9a-f]{4}")
SHALLOW = re.compile(rb"shallow (?:[0-9a-f]{40}|[0-9a-f]{64})")
COMMAND = re.compile(rb"([0-9a-f]{40}|[0-9a-f]{64}) ([0-9a-f]{40}|[0-9a-f]{64}) (.*)", re.S)


class Incomplete(Exception):
    pass


class Push(msgspec.Struct):
    """What comes before the pack."""

    commands: list[tuple[str, str, str]] = []  # the old id, the new one and the ref
    options: list[str] = []
    report: bool = False  # whether the client reads a report-status
    side_band: bool = False


def could_be_git(paths: Iterable[str], query: bytes, headers: http.Headers) -> bool:
    """Whether a server might take it for the smart protocol. `paths` are its readings, in lower case."""
    asked = "?query" if query else ""
    return any(GIT_PATH.search(path + asked) for path in paths) or any(
        b"x-git-" in value.lower() for value in values(headers, b"content-type")
    )


def values(headers: http.Headers, name: bytes) -> list[bytes]:
    return [value for key, value in headers if http.fold(key) == name]


def purpose(method: str, path: str, query: bytes) -> tuple[str, str]:
    """The repository and git's service, of a request that is spelled just as git spells it."""
    found = REQUEST.fullmatch(f"{method} {path}" + ("?" + query.decode("latin-1") if query else ""))
    if not found or (query and method != "GET"):
        raise Unreadable("it is not a fetch or a push as git sends them")
    repository = (found[1] or found[3]).removesuffix(".git")
    # A server finds one repository under app, app.git and app/.git, and `refs` is where a ref starts.
    for segment in repository.lower().split("/"):
        if not SEGMENT.fullmatch(segment) or segment == "refs" or segment.endswith((".git", ".")):
            raise Unreadable("the repository's name could be read as another, or as a ref")
    if len(repository) > MAX_NAME:
        raise Unreadable(f"the repository's name is over {MAX_NAME} bytes")
    return repository, found[2] or found[4]


def is_ref(name: str) -> bool:
    """As git's own check, and with `refs` as its first segment only."""
    plain = name.startswith("refs/") and name.isprintable() and len(name.encode()) <= MAX_NAME
    return plain and not BAD_IN_REF.search(name)


def lines(data: bytes) -> Iterator[bytes | None]:
    """The pkt-lines, with None for a flush, until the data runs out."""
    at = 0
    while at + 4 <= len(data):
        if not SIZE.fullmatch(data, at, at + 4):
            raise Unreadable("the push is not made of pkt-lines")
        size = int(data[at : at + 4], 16)
        if size and not 4 < size <= MAX_LINE:
            raise Unreadable("a pkt-line has a length that a push cannot have")
        if at + size > len(data):
            break
        yield data[at + 4 : at + size].removesuffix(b"\n") if size else None
        at += size or 4
    raise Incomplete


def parse(data: bytes, push: Push) -> None:
    """Fills in `push` as far as it gets, so that even a refusal can be given in the form asked for."""
    if data.startswith(GZIP):
        try:
            data = zlib.decompressobj(31).decompress(data, MAX_START)
        except zlib.error:
            raise Unreadable("the body is not valid gzip") from None
    source, asked = lines(data), list[bytes]()
    while (line := next(source)) is not None:
        if SHALLOW.fullmatch(line):
            continue
        if not push.commands:
            line, _, capabilities = line.partition(b"\0")
            if re.search(rb"[^ -~]", capabilities):
                raise Unreadable("a capability is not printable")
            asked = [word.partition(b"=")[0] for word in capabilities.split()]
            push.report = b"report-status" in asked or b"report-status-v2" in asked
            push.side_band = b"side-band-64k" in asked or b"side-band" in asked
        push.commands.append(command(line))
        if len(push.commands) > MAX_COMMANDS:
            raise Unreadable(f"the push has over {MAX_COMMANDS} refs; push fewer at once")
    while b"push-options" in asked and (line := next(source)) is not None:
        if len(line) > MAX_NAME or len(push.options) == MAX_OPTIONS or not text(line).isprintable():
            raise Unreadable(f"a push may have {MAX_OPTIONS} printable options of up to {MAX_NAME} bytes")
        push.options.append(text(line))


def command(line: bytes) -> tuple[str, str, str]:
    if line == b"push-cert":
        raise Unreadable("signed pushes are not supported; push with --no-signed")
    if not (found := COMMAND.fullmatch(line)) or len(found[1]) != len(found[2]):
        raise Unreadable("a line of the push is not a command")
    if not is_ref(ref := text(found[3])):
        raise Unreadable("a ref's name is not valid, or has `refs` elsewhere than at its start")
    return found[1].decode(), found[2].decode(), ref


def text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")  # what is not UTF-8 is then not printable


def enough(prefix: bytes) -> bool:
    push = Push()
    try:
        parse(prefix, push)
    except Incomplete:
        return False
    except Unreadable:
        return True
    return bool(push.commands) or len(prefix) > len(FLUSH)


def read(request: Any, body: bytes, complete: bool, settings: None) -> tuple[dict[str, Any], dict[str, str]]:
    """A push. It has no commands only if it is the lone flush with which git probes before a large one."""
    push, problem = Push(), ""
    codings = [value for value in values(request.headers, b"content-encoding") if value != b"identity"]
    try:
        if codings not in ([[b"gzip"], [b"x-gzip"]] if body.startswith(GZIP) else [[]]):
            raise Unreadable("the body is not in its Content-Encoding, or that is not gzip")
        parse(body, push)
        if not push.commands and (body, complete) != (FLUSH, True):
            raise Unreadable("the push has no commands")
    except Unreadable as why:
        problem = str(why)
    except Incomplete:
        problem = f"the push's commands are cut short, or are over {MAX_START >> 20} MiB"
    if problem:
        return {"report": push.report, "side_band": push.side_band}, {"push": problem}
    return msgspec.structs.asdict(push), {}


def packet(data: bytes) -> bytes:
    return b"%04x%s" % (len(data) + 4, data)


def one_line(message: str) -> bytes:
    """git shows it on a terminal."""
    return "".join(c if c.isprintable() else " " for c in message[: 3 * MAX_NAME]).encode() + b"\n"


def error(message: str, side_band: bool = False) -> bytes:
    """Ends the exchange, and git prints it."""
    return packet(b"\3" + one_line(message)[:BAND] if side_band else b"ERR " + one_line(message))


def report(reasons: Iterable[tuple[str, str]], side_band: bool) -> bytes:
    """The report-status of a push in which each of these refs was refused, for its reason."""
    refused = (packet(b"ng " + one_line(f"{ref} {reason}")) for ref, reason in reasons)
    data = b"".join([packet(b"unpack ok\n"), *refused, FLUSH])
    if not side_band:
        return data
    return b"".join(packet(b"\1" + data[at : at + BAND]) for at in range(0, len(data), BAND)) + FLUSH
