"""Reads tar, in its V7, ustar, GNU and PAX forms, as Go's reader does, which container runtimes use.

`tarfile` takes a damaged header for the end of the archive, and puts no bound on a header's size.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from fumehood.environment.unpack.calls import MAX_EXTENSION, MAX_PATH, MAX_REGIONS, BadLayer, TooLarge, shown
from fumehood.environment.unpack.stream import Stream

BLOCK = 512
END = bytes(BLOCK)
MAX_SECONDS = (1 << 63) // 10**9 - 1
TIME = re.compile(rb"(-?)(\d{1,30})(?:\.(\d*))?")

Kind = Literal["file", "hardlink", "symlink", "device", "folder", "fifo"]
KINDS: dict[bytes, Kind] = {
    **dict.fromkeys((b"0", b"\0", b"7", b"S"), "file"),
    b"1": "hardlink",
    b"2": "symlink",
    b"3": "device",
    b"4": "device",
    b"5": "folder",
    b"6": "fifo",
}
Records = list[tuple[bytes, bytes]]


class Entry(NamedTuple):
    kind: Kind
    name: bytes
    target: bytes  # of a link
    mode: int
    mtime: int  # nanoseconds
    size: int  # with holes
    holes: int  # bytes
    data: Iterator[tuple[int, memoryview]]  # each part with its offset; valid until the next entry


def entries(stream: Stream) -> Iterator[Entry]:
    records: Records = []
    extended = 0
    while (header := stream.read(BLOCK)) and header != END:
        _check(header)
        flag, size = header[156:157], _number(header[124:136])
        if flag not in b"xgLKV":
            entry, stored = _entry(stream, header, records)
            yield entry
            for _ in entry.data:
                pass
            stream.read(-stored % BLOCK)  # some writers leave out the last padding
            records, extended = [], 0
            continue
        extended += BLOCK + size
        if size < 0 or extended > MAX_EXTENSION:
            raise TooLarge(f"an entry has more than {MAX_EXTENSION:,} bytes of headers")
        body = b"".join(stream.parts(size + -size % BLOCK))[:size]
        if flag == b"x":
            records += _records(body)
        elif flag in b"LK":
            records.append((b"path" if flag == b"L" else b"linkpath", _text(body)))
    if records:
        raise BadLayer("the archive is cut short")
    if header and stream.read(BLOCK).strip(b"\0"):
        raise BadLayer("the archive goes on after an empty header")


def _check(header: bytes) -> None:
    if len(header) == BLOCK and (field := header[148:156].strip(b" \0")) and not field.strip(b"01234567"):
        rest = header[:148] + header[156:]
        missing = sum(rest.replace(b"\0", b"")) + 8 * ord(" ") - int(field, 8)
        if not missing or missing == 256 * sum(byte > 127 for byte in rest):  # old writers sum signed bytes
            return
    raise BadLayer("it is not a tar archive, or a header is damaged")


def _entry(stream: Stream, header: bytes, records: Records) -> tuple[Entry, int]:
    """Also returns the number of bytes that its data takes in the archive."""
    flag, pax = header[156:157], {key: value for key, value in records if value}
    name = _text(header[:100])
    if header[257:263] == b"ustar\0" and header[345]:
        name = _text(header[345 : 476 if header[508:] == b"tar\0" else 500]) + b"/" + name
    name = pax.get(b"GNU.sparse.name") or pax.get(b"path", name)
    target = pax.get(b"linkpath") or _text(header[157:257])
    if len(name) > MAX_PATH or len(target) > 4095:
        raise TooLarge(f"the path or link of {shown(name)} is too long")
    if b"\0" in name or b"\0" in target:
        raise BadLayer(f"the path or link of {shown(name)} holds a zero byte")
    if flag not in KINDS:
        raise BadLayer(f"{shown(name)} has the unknown type {shown(flag)}")
    kind = "folder" if flag in b"0\0" and name.endswith(b"/") else KINDS[flag]
    stored = _decimal(pax[b"size"]) if b"size" in pax else _number(header[124:136])
    if stored < 0:
        raise BadLayer(f"{shown(name)} has a negative size")
    if kind != "file" and flag != b"0":
        stored = 0  # whatever the header says
    size, regions = stored, [0, stored]
    if flag == b"S":
        size, regions = _number(header[483:495]), _gnu_regions(stream, header)
    elif kind == "file" and (real := pax.get(b"GNU.sparse.realsize") or pax.get(b"GNU.sparse.size")):
        size = _decimal(real)
        regions, used = _pax_regions(stream, pax, records)
        stored -= used
    _check_regions(regions, size, stored)
    mode, mtime = _number(header[100:108]) & 0o7777, _mtime(header, pax)
    return Entry(kind, name, target, mode, mtime, size, size - stored, _data(stream, regions)), stored


def _data(stream: Stream, regions: list[int]) -> Iterator[tuple[int, memoryview]]:
    for offset, length in zip(regions[::2], regions[1::2], strict=True):
        for part in stream.parts(length):
            yield offset, part
            offset += len(part)


def _gnu_regions(stream: Stream, header: bytes) -> list[int]:
    """Offsets and lengths, in turn."""
    regions: list[int] = []
    table, has_more = header[386:482], header[482]
    while True:
        for at in range(0, len(table), 24):
            if table[at]:
                regions += _number(table[at : at + 12]), _number(table[at + 12 : at + 24])
        if not has_more:
            return regions
        _limit_regions(len(regions) // 2)
        block = b"".join(stream.parts(BLOCK))
        table, has_more = block[:504], block[504]


def _pax_regions(stream: Stream, pax: dict[bytes, bytes], records: Records) -> tuple[list[int], int]:
    """Also returns how much of the entry's data the map took."""
    if pax.get(b"GNU.sparse.major", b"0") == b"0":
        listed = [value for key, value in records if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes")]
        if b"GNU.sparse.map" in pax:
            listed = pax[b"GNU.sparse.map"].split(b",")
        return list(map(_decimal, listed)), 0
    if (pax[b"GNU.sparse.major"], pax.get(b"GNU.sparse.minor")) != (b"1", b"0"):
        raise BadLayer("a sparse file has an unknown form")
    lines: list[bytes] = []
    rest, used, count = b"", 0, 0
    while len(lines) <= 2 * count:
        *whole, rest = (rest + b"".join(stream.parts(BLOCK))).split(b"\n")
        lines += whole
        used += BLOCK
        if not whole:
            raise BadLayer("a sparse file's map is damaged")
        _limit_regions(count := _decimal(lines[0]))
    return list(map(_decimal, lines[1 : 1 + 2 * count])), used


def _limit_regions(count: int) -> None:
    if count > MAX_REGIONS:
        raise TooLarge(f"a sparse file has more than {MAX_REGIONS:,} regions")


def _check_regions(regions: list[int], size: int, stored: int) -> None:
    _limit_regions(len(regions) // 2)
    end, is_sound = 0, len(regions) % 2 == 0 and sum(regions[1::2]) == stored
    for offset, length in zip(regions[::2], regions[1::2], strict=False):
        is_sound &= offset >= end and length >= 0
        end = offset + length
    if not is_sound or end > size:
        raise BadLayer("a sparse file's map is damaged")


def _records(body: bytes) -> Records:
    """Each is `LENGTH KEY=VALUE` and a newline."""
    records, at = [], 0
    while at < len(body):
        digits = body[at : at + 20].partition(b" ")[0]
        end = at + _decimal(digits)
        key, equals, value = body[at + len(digits) + 1 : end].partition(b"=")
        if end > len(body) or not (key and equals and value.endswith(b"\n")):
            raise BadLayer("a PAX record is damaged")
        records.append((key, value[:-1]))
        at = end
    return records


def _mtime(header: bytes, pax: dict[bytes, bytes]) -> int:
    if b"mtime" not in pax:
        time = _number(header[136:148]) * 10**9
    elif found := TIME.fullmatch(pax[b"mtime"]):
        time = int(found[1] + found[2] + (found[3] or b"")[:9].ljust(9, b"0"))
    else:
        raise BadLayer(f"{shown(pax[b'mtime'])} is not a time")
    return max(-MAX_SECONDS * 10**9, min(time, MAX_SECONDS * 10**9))


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] & 0x80:  # GNU's binary form, in two's complement without the first bit
        return int.from_bytes(field) - (1 << 8 * len(field) - (0 if field[0] & 0x40 else 1))
    if (digits := _text(field.strip(b" \0"))).strip(b"01234567"):
        raise BadLayer(f"a header has {shown(digits)} for a number")
    return int(digits or b"0", 8)


def _decimal(digits: bytes) -> int:
    if not digits.isdigit() or len(digits) > 19:
        raise BadLayer(f"a header has {shown(digits)} for a number")
    return int(digits)
