"""What must hold of unpacking: the same tree at any split, nothing outside it, and nothing that is a mark."""

import gzip
import io
import os
import stat
import tarfile
import tempfile

from fumehood.environment.removal import remove_entry
from fumehood.environment.unpack import archive
from fumehood.environment.unpack.calls import Allowance, Limits
from fumehood.environment.unpack.stream import Stream, zstd
from fumehood.environment.unpack.tree import Tree

LIMITS = Limits(size=1 << 20, entries=200)
KINDS = {"f": b"0", "h": b"1", "l": b"2", "c": b"3", "d": b"5", "p": b"6"}


def tar(script: bytes, form: int = tarfile.PAX_FORMAT, records: dict[str, str] | None = None) -> bytes:
    """A line is a kind, a name, and a link's target."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=form) as writer:
        for line in script.decode("latin-1").splitlines():
            kind, name, target, *_ = [*line.split(" "), "", ""]
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.mode = KINDS.get(kind, b"0"), target, 0o6000
            info.pax_headers = records or {}
            writer.addfile(info)
        return out.getvalue()  # without the padding at the end


def with_checksums(data: bytes) -> bytes:
    """Or hardly any changed header would get past its checksum."""
    blocks = [data[at : at + 512] for at in range(0, len(data), 512)]
    for number, block in enumerate(blocks):
        if block[257:262] == b"ustar":
            blocks[number] = block[:148] + b"%06o\0 " % (sum(block[:148] + block[156:]) + 256) + block[156:]
    return b"".join(blocks)


def layer(data: bytes) -> None:
    def read(size: int) -> object:
        stream = Stream(
            (data[at : at + size] for at in range(0, len(data), size)), "sha256", Allowance(LIMITS)
        )
        found = []
        for entry in archive.entries(stream):
            parts = list(entry.data)
            assert all(0 <= offset <= entry.size - len(part) for offset, part in parts)
            found.append((entry[:-1], b"".join(part for _, part in parts)))
        return found, stream.finish()

    data = with_checksums(data)
    assert read(7) == read(1 << 20)


def paths(data: bytes) -> None:
    """Layers are separated by an empty line. Links cannot name anything outside the scratch folder."""
    top = tempfile.mkdtemp()
    data = data[:300].replace(b" /", b" " + top.encode() + b"/")
    os.makedirs(root := top + "/above" * (data.count(b"..") + 1) + "/root")
    fd, allowance = os.open(root, os.O_RDONLY), Allowance(LIMITS)
    try:
        tree = Tree(fd, allowance)
        for script in data.split(b"\n\n"):
            tree.apply(archive.entries(Stream(iter([tar(script)]), "sha256", allowance)))
    finally:
        os.close(fd)
        found = [f"{above}/{name}" for above, folders, files in os.walk(top) for name in folders + files]
        modes = [os.lstat(path).st_mode for path in found if path.startswith(root + "/")]
        remove_entry(None, top.encode())
        assert all(path.startswith(root + "/") or f"{root}/".startswith(path + "/") for path in found)
        assert all(mode & 0o6600 == 0o600 and not stat.S_ISCHR(mode) for mode in modes)


SPARSE = {"GNU.sparse.size": "9", "GNU.sparse.map": "1,0,9,0", "mtime": "-1.5"}
LAYERS = [
    tar(b"f a", records=SPARSE),
    tar(b"l " + b"a" * 101 + b" " + b"b" * 101, tarfile.GNU_FORMAT),
    gzip.compress(tar(b"d a"), mtime=0) * 2,
    zstd.compress(tar(b"p a")),
]
PATHS = [b"l a ../b\nf a/c\nh d a/c\nl e /f\nc g\nh h g\n\nf e/../i\nf e/j\nf a/.wh.c\nd d\nf .wh..wh..opq"]
