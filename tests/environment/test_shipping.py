"""A layer that goes to another machine's store."""

import hashlib
import io
import os
import stat
from pathlib import Path

import pytest

from fumehood import SetupError
from fumehood.environment import layers, shipping
from fumehood.environment.shipping import Step

FOLDER, FILE, LINK = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o644, stat.S_IFLNK | 0o777
ID = "a" * layers.ID_LENGTH


def described(top):
    found = {}
    for path in [top, *top.rglob("*")]:
        about = path.lstat()
        content = path.readlink() if path.is_symlink() else about.st_size if path.is_file() else None
        found[path.relative_to(top)] = about.st_mode, about.st_mtime_ns, about.st_nlink, content
    return found


def test_a_layer_arrives_with_its_whiteouts_links_modes_and_holes(tmp_path):
    here, there, stream = str(tmp_path / "here"), str(tmp_path / "there"), io.BytesIO()
    with layers.new(here) as draft:
        top = Path(draft.path)
        (top / "opaque").mkdir()
        os.setxattr(top / "opaque", "user.overlay.opaque", b"y")
        os.setxattr(top / "opaque", "user.overlay.origin", b"of this machine")
        (top / "opaque" / os.fsdecode(b"caf\xe9")).write_text("text")
        os.link(top / "opaque" / os.fsdecode(b"caf\xe9"), top / "same")
        (top / "closed").write_text("closed")
        os.mknod(top / "gone", stat.S_IFCHR, 0)
        os.mkfifo(top / "pipe")
        (top / "out").symlink_to(tmp_path)
        with open(top / "sparse", "wb") as file:
            file.truncate(8 << 20)
        (top / "shut").mkdir(), (top / "shut/inner").write_text("inner"), (top / "a").write_text("first")
        (top / "closed").chmod(0), (top / "opaque").chmod(0o555), (top / "shut").chmod(0o100)
        id = draft.commit(sync=False)
        before = described(Path(layers.path(here, id)))
        closed = [Path(layers.path(here, id), name) for name in ("closed", "shut")]
        changed = [path.stat().st_ctime_ns for path in closed]
        shipping.send(here, id, stream.write)
        assert [path.stat().st_ctime_ns for path in closed] == changed  # sandboxes may have it mounted
        assert described(Path(layers.path(here, id))) == before
    assert shipping.missing(there, [id]) == [id]
    for _ in range(2):  # as from two fleets
        shipping.receive(there, id, io.BytesIO(stream.getvalue()))
    layers.collect(there)
    assert shipping.missing(there, [id]) == []
    assert described(copy := Path(layers.path(there, id))) == before
    assert os.listxattr(copy / "opaque") == ["user.overlay.opaque"]
    assert (copy / "same").read_text() == "text" and (copy / "sparse").stat().st_blocks == 0
    assert (copy / "shut/inner").read_text() == "inner"
    assert not shipping.prune(there) and shipping.prune(there, unused_since=float("inf"))
    assert layers.collect(there) == 1


@pytest.mark.parametrize("fault", [None, "path", "through a link", "over a link", "digest", "short", "block"])
def test_a_bad_stream_stores_nothing_and_writes_nothing_elsewhere(tmp_path, fault):
    (outside := tmp_path / "outside").mkdir()
    link = Step(b"out", LINK, target=bytes(outside))
    steps = {
        "path": [link, Step(b"out/file", FILE)],
        "through a link": [link, Step(b"out", FOLDER), Step(b"file", FILE), Step()],
        "over a link": [Step(b"out", LINK, target=bytes(outside / "file")), Step(b"out", FILE)],
        "block": [Step(b"disk", stat.S_IFBLK)],
    }.get(fault, [link])
    data = shipping.MAGIC + b"".join(map(shipping._encoded, [Step(b".", FOLDER), *steps, Step()]))
    data += hashlib.sha256(data + b"x" * (fault == "digest")).digest()
    source = io.BytesIO(shipping.zstd.compress(data)[: -9 if fault == "short" else None])
    state = str(tmp_path / "state")
    if fault:
        with pytest.raises(SetupError, match="cannot store layer"):
            shipping.receive(state, ID, source)
    else:
        shipping.receive(state, ID, source)
    assert layers.listed(state) == ([] if fault else [ID])
    assert os.listdir(outside) == os.listdir(f"{layers.store(state)}/drafts") == []
