"""Whatever a stream or an archive says, and whatever is in the target, nothing outside it changes."""

import io
import os
import socket
import stat
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fumehood import FumehoodError, PolicyError
from fumehood.api.transfer.archive import ForwardReader, members
from fumehood.api.transfer.call import Call, WorkerFailed
from fumehood.api.transfer.copying import HOST_MODE
from fumehood.ipc.trees.entries import (
    END,
    FILE,
    FOLDER,
    LINK,
    OTHER,
    BrokenStream,
    Entry,
    Stream,
    is_well_formed,
)
from fumehood.ipc.trees.unpack import Unpacker

NAMES = st.sampled_from([b"a", b"b", b"canary", b"\xff"] * 8 + [b"..", b".", b"", b"a\0", b"x" * 300])
PATHS = st.lists(NAMES, max_size=3).map(b"/".join)
TARGETS = st.sampled_from(
    [b"../outside", b"../../outside", b"../outside/canary", b"OUTSIDE", b".", b"a", b""]
)
ENTRIES = st.tuples(
    st.sampled_from([FILE, FILE, FOLDER, FOLDER, LINK, LINK, OTHER]),
    PATHS,
    TARGETS,
    st.integers(0, 0o7777),
    st.integers(-(2**70), 2**70),
)
PLANTED = st.dictionaries(
    st.sampled_from(["a", "b", "canary"]), st.sampled_from(["link", "folder link", "hard"])
)


def snapshot(folder):
    found = {path: path.lstat() for path in (folder, *folder.rglob("*"))}
    return {path: (s.st_mode, s.st_size, s.st_mtime_ns) for path, s in found.items()}


@settings(max_examples=100)
@given(st.lists(ENTRIES, max_size=8), PLANTED, st.integers(0, 12))
def test_nothing_outside_the_target_changes_and_no_file_is_left_in_part(rows, planted, broken):
    def content(index):
        yield b"new"
        if index == broken:
            raise BrokenStream
        yield b" content"

    with tempfile.TemporaryDirectory() as name:
        top, outside = Path(name).resolve() / "top", Path(name).resolve() / "outside"
        top.mkdir()
        outside.mkdir()
        (outside / "canary").write_bytes(b"old")
        for where, how in planted.items():
            (os.link if how == "hard" else os.symlink)(
                outside / ("" if "folder" in how else "canary"), top / where
            )
        before = snapshot(outside)
        entries = [Entry(FOLDER, identity=(1, 1))] + [
            Entry(
                kind,
                path,
                target=to.replace(b"OUTSIDE", bytes(outside)),
                mode=mode,
                mtime_ns=time,
                content=content(n),
            )
            for n, (kind, path, to, mode, time) in enumerate(rows)
        ]
        with suppress(BrokenStream, OSError):
            list(Unpacker(bytes(top), HOST_MODE).unpack(entries))
        assert snapshot(outside) == before and sorted(os.listdir(name)) == ["outside", "top"]
        for folder, _, names in os.walk(top):
            for path in (Path(folder, one) for one in names):
                mode = path.lstat().st_mode
                if not stat.S_ISLNK(mode) and not path.samefile(outside / "canary"):
                    assert (
                        stat.S_ISREG(mode)
                        and not mode & 0o7022
                        and path.lstat().st_size == len("new content")
                    )


def test_a_private_file_stays_private_when_it_is_replaced(tmp_path):
    (tmp_path / "file").touch(0o600)
    list(Unpacker(bytes(tmp_path / "file"), HOST_MODE).unpack([Entry(FILE, mode=0o755, content=[b"new"])]))
    assert ((tmp_path / "file").stat().st_mode & 0o777, (tmp_path / "file").read_text()) == (0o700, "new")


def received(data):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.close()
        return [(entry, b"".join(entry.content or ())) for entry in Call(Stream(ours), True).tree()]


def encoded(*entries):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        stream = Stream(theirs)
        for entry in (*entries, Entry(END)):
            stream.send(entry)
        return ours.recv(65536)


WHOLE = encoded(Entry(FOLDER), Entry(LINK, b"l", target=b"/"), Entry(FILE, b"f", size=3, content=[b"abc"]))


def test_a_stream_that_is_cut_anywhere_or_leads_through_a_link_is_an_error():
    assert received(WHOLE)[2][1] == b"abc"
    through = encoded(Entry(FOLDER), Entry(LINK, b"l", target=b"/"), Entry(FOLDER, b"l/etc"))
    for data in (through, *(WHOLE[:size] for size in range(len(WHOLE)))):
        with pytest.raises(BrokenStream):
            received(data)


def damaged(data, changes):
    changed = bytearray(data)
    for place, byte in changes:
        changed[place % len(data)] = byte
    return bytes(changed)


CHANGES = st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 255)), max_size=4)


@given(CHANGES)
def test_a_damaged_stream_gives_well_formed_entries_or_an_error(changes):
    with suppress(BrokenStream, WorkerFailed):
        assert all(is_well_formed(entry) for entry, _ in received(damaged(WHOLE, changes)))


def archive(*names, compression="", **fields):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=f"w:{compression}") as tar:
        for name in names:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = 3, 1.5  # such a time takes an extended header
            info.pax_headers = fields
            tar.addfile(info, io.BytesIO(b"abc"))
    return data.getvalue()


def read(data, most=1 << 30):
    entries = members(ForwardReader(io.BufferedReader(io.BytesIO(data)), most))
    return {
        entry.path: b"".join(entry.content or ())
        for entry in entries
        if is_well_formed(entry) or pytest.fail()
    }


def test_an_archive_that_is_cut_short_or_leaves_its_folder_is_refused():
    whole, packed = archive("./a", "b/c"), archive("a", compression="gz")
    assert read(whole) == {b"": b"", b"a": b"abc", b"b/c": b"abc"} and read(packed)[b"a"] == b"abc"
    cut = [*(whole[:size] for size in range(0, 4097, 256)), packed[:-4], whole + whole]
    odd = [archive("../a"), archive("/a"), archive("."), archive("a", comment="x" * 20000)]
    for data in (*cut, *odd, archive("a", size="-1536"), archive("a", mtime="inf")):
        with pytest.raises(PolicyError, match="bad archive"):
            read(data)
    with pytest.raises(OSError, match="over 1KiB"):
        read(packed, 1024)


@given(CHANGES, st.sampled_from([archive("a", "b"), archive("a", compression="gz")]))
def test_a_damaged_archive_gives_well_formed_entries_or_an_error(changes, data):
    with suppress(FumehoodError):
        read(damaged(data, changes))


def test_a_gzipped_archive_may_come_a_byte_at_a_time():
    trickle = io.BufferedReader(io.BytesIO(archive("file", compression="gz")), buffer_size=1)
    assert [entry.path for entry in members(ForwardReader(trickle, 1 << 30))] == [b"", b"file"]
