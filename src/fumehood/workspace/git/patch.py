"""Writes git's patch format, without running git, which would obey the workspace's own settings."""

import base64
import hashlib
import os
import re
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

MAX_TEXT = 4 * 1024 * 1024  # a larger file is streamed as binary, in flat memory
MAX_FILE = 256 * 1024 * 1024  # a larger one is left out: git refuses a patch of 1 GiB
MAX_WORK = 2_000_000  # lines looked at to match one file; what is left is written as replaced
CONTEXT = 3
CHUNK = 256 * 1024
LINK = 0o120000
ABSENT = b"0" * 40
GIT_FOLDER = re.compile(r"(^|[/\\])(\.git|git~1)[. ]*($|[/\\:])", re.IGNORECASE)  # as git itself refuses
GIT_MODULES = re.compile(r"(^|[/\\])(\.gitmodules|gitmod~[1-4])[. ]*($|[/\\:])", re.IGNORECASE)
LENGTHS = b" ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


class Side(NamedTuple):
    """A file before or after. A symlink's content is its target."""

    mode: int  # 0o100644, 0o100755 or LINK
    size: int
    content: BinaryIO

    def chunks(self) -> Iterator[bytes]:
        self.content.seek(0)
        return iter(lambda: self.content.read(CHUNK), b"")


def git_accepts(path: str, is_link: bool) -> bool:
    return not (GIT_FOLDER.search(path) or (is_link and GIT_MODULES.search(path)))


def file_patch(path: str, old: Side | None, new: Side | None, binary: bool = True) -> Iterator[bytes]:
    """The patch for one path. Without `binary`, such content is only mentioned."""
    if old and new and (old.mode == LINK) != (new.mode == LINK):
        yield from file_patch(path, old, None, binary)
        yield from file_patch(path, None, new, binary)
        return
    before, after = _blob_id(old), _blob_id(new)
    same_mode = bool(old and new and old.mode == new.mode)
    if before == after and (same_mode or not old):
        return
    a, b = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    yield b"diff --git %s %s\n" % (a, b)
    if new and not old:
        yield b"new file mode %o\n" % new.mode
    elif old and not new:
        yield b"deleted file mode %o\n" % old.mode
    elif old and new and not same_mode:
        yield b"old mode %o\nnew mode %o\n" % (old.mode, new.mode)
    if before == after:
        return
    yield b"index %s..%s%s\n" % (before, after, b" %o" % old.mode if old and same_mode else b"")
    old_lines, new_lines = _lines(old), _lines(new)
    if old_lines is None or new_lines is None:
        yield b"GIT binary patch\n" if binary else b"Binary files %s and %s differ\n" % (a, b)
        for side in (new, old) if binary else ():
            yield from _literal(side)
    elif old_lines or new_lines:
        yield b"--- %s\n+++ %s\n" % (a if old else b"/dev/null", b if new else b"/dev/null")
        yield from _hunks(old_lines, new_lines)


def _quoted(path: str) -> bytes:
    raw = os.fsencode(path)
    if not re.search(rb'[^!-~]|["\\]', raw):
        return raw
    return b'"%s"' % re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], raw)


def _blob_id(side: Side | None) -> bytes:
    if side is None:
        return ABSENT
    digest = hashlib.sha1(b"blob %d\0" % side.size, usedforsecurity=False)
    for chunk in side.chunks():
        digest.update(chunk)
    return digest.hexdigest().encode()


def _lines(side: Side | None) -> list[bytes] | None:
    """None for what is not text. Only a line feed ends a line."""
    if side is None:
        return []
    side.content.seek(0)
    if side.size > MAX_TEXT or b"\0" in (text := side.content.read(MAX_TEXT)):
        return None
    return re.findall(rb"[^\n]*\n|[^\n]+", text)


def _literal(side: Side | None) -> Iterator[bytes]:
    def encoded(data: bytes) -> bytes:
        rows = (data[at : at + 52] for at in range(0, len(data), 52))
        return b"".join(b"%c%s\n" % (LENGTHS[len(row)], base64.b85encode(row, pad=True)) for row in rows)

    yield b"literal %d\n" % (side.size if side else 0)
    packer, pending = zlib.compressobj(1), b""
    for chunk in side.chunks() if side else ():
        pending += packer.compress(chunk)
        whole = len(pending) // 52 * 52
        yield encoded(pending[:whole])
        pending = pending[whole:]
    yield encoded(pending + packer.flush()) + b"\n"


def _edits(a: list[bytes], b: list[bytes]) -> list[tuple[int, int, int, int]]:
    """Each range of `a` with the range of `b` that replaces it, in order: a patience diff."""
    edits: list[tuple[int, int, int, int]] = []
    todo, work = [(0, len(a), 0, len(b))], MAX_WORK
    while todo:
        i, i_end, j, j_end = todo.pop()
        while i < i_end and j < j_end and a[i] == b[j]:
            i, j = i + 1, j + 1
        while i < i_end and j < j_end and a[i_end - 1] == b[j_end - 1]:
            i_end, j_end = i_end - 1, j_end - 1
        if i == i_end and j == j_end:
            continue
        work -= i_end - i + j_end - j
        anchors = _anchors(a[i:i_end], b[j:j_end]) if work > 0 else []
        for x, y in anchors:  # the last first, as `todo` is a stack
            if (i + x + 1, j + y + 1) != (i_end, j_end):
                todo.append((i + x + 1, i_end, j + y + 1, j_end))
            i_end, j_end = i + x, j + y
        (todo if anchors else edits).append((i, i_end, j, j_end))
    return edits


def _anchors(a: list[bytes], b: list[bytes]) -> list[tuple[int, int]]:
    """The most lines that occur once on each side and in the same order, the last first."""
    in_a, in_b = Counter(a), Counter(b)
    place = {line: y for y, line in enumerate(b) if in_a[line] == in_b[line] == 1}
    pairs = [(x, place[line]) for x, line in enumerate(a) if line in place]
    ends: list[int] = []
    ranks = []
    for _, y in pairs:
        ranks.append(rank := bisect_left(ends, y))
        ends[rank : rank + 1] = [y]
    found: list[tuple[int, int]] = []
    for pair, rank in zip(reversed(pairs), reversed(ranks), strict=True):
        if rank == len(ends) - len(found) - 1:
            found.append(pair)
    return found


def _hunks(a: list[bytes], b: list[bytes]) -> Iterator[bytes]:
    def marked(sign: bytes, lines: list[bytes]) -> bytes:
        text = sign + sign.join(lines) if lines else b""
        return text + b"\n\\ No newline at end of file\n" if lines and text[-1:] != b"\n" else text

    def span(start: int, end: int) -> bytes:
        return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)

    groups: list[list[tuple[int, int, int, int]]] = []
    for edit in _edits(a, b):
        if not groups or edit[0] - groups[-1][-1][1] > 2 * CONTEXT:
            groups.append([])
        groups[-1].append(edit)
    for group in groups:
        (i, _, j, _), (_, i_end, _, j_end) = group[0], group[-1]
        lead, trail = min(CONTEXT, i), min(CONTEXT, len(a) - i_end)
        yield b"@@ -%s +%s @@\n" % (span(i - lead, i_end + trail), span(j - lead, j_end + trail))
        at = i - lead
        for i, i_end, j, j_end in group:
            yield marked(b" ", a[at:i]) + marked(b"-", a[i:i_end]) + marked(b"+", b[j:j_end])
            at = i_end
        yield marked(b" ", a[at : at + trail])
