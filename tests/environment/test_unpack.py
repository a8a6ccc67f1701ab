"""An image's layers are untrusted, and unpack as they do for a container runtime."""

import errno
import gzip
import os
import shutil
import stat
import subprocess
import sys
import tarfile
from pathlib import Path
from random import Random

import pytest

from fumehood.environment import layers
from fumehood.environment.unpack import Blob, Limits, archive, client, unpack
from fumehood.environment.unpack.calls import Allowance, BadLayer
from fumehood.environment.unpack.stream import Stream
from fumehood.environment.unpack.tree import Tree
from fumehood.errors import SetupError
from tests.support import images
from tests.support.images import MTIME, file, folder, hardlink, special, symlink

LONG = "long/" + "n" * 200 + "/" + "m" * 200
PLAIN = images.tar({"a": "x" * 3000})


def blobs_of(place, *stack, compressions=("gzip", "zstd", None)):
    blobs = []
    for number, data in enumerate(map(images.tar, stack)):
        path = place / f"blob{number}"
        path.write_bytes(images.compress(data, compressions[number % len(compressions)]))
        blobs.append(Blob(str(path), images.digest(data)))
    return blobs


def listing(top):
    """With the owner's rights left out of modes, and each file named by its first hard link."""
    found, first = {}, {}
    for path in sorted(Path(top).rglob("*")):
        status, name = path.lstat(), str(path.relative_to(top))
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        time = status.st_mtime_ns if status.st_mtime < MTIME + 1000 else "implied"
        found[name] = (status.st_mode & ~0o700, content, time, first.setdefault(status.st_ino, name))
    return found


def apply(root, *stack, limits=Limits()):  # noqa: B008
    """In this process, which is quicker, and shows that paths stay inside with no help from the kernel."""
    root.mkdir(exist_ok=True)
    fd, allowance = os.open(root, os.O_RDONLY), Allowance(limits)
    try:
        tree = Tree(fd, allowance)
        for data in map(images.tar, stack):
            pieces = (data[at : at + 777] for at in range(0, len(data), 777))
            tree.apply(archive.entries(stream := Stream(pieces, "sha256", allowance)))
            stream.finish()
    finally:
        os.close(fd)
    return root


def random_layers(random, count):
    for number in range(count):
        layer = {}
        for _ in range(5):
            *above, name = ["random", *random.choices("abc", k=random.randint(1, 3))]
            for depth in range(len(above)):
                layer["/".join(above[: depth + 1])] = folder(mtime=MTIME + number)
            name = random.choice([name, name, name, f".wh.{name}", ".wh..wh..opq"])
            content = random.choice([file(str(number)), folder(0o750), symlink("/nowhere")])
            layer.setdefault("/".join([*above, name]), "" if ".wh." in name else content)
        yield layer


def test_a_hundred_layers_unpack_as_they_do_for_umoci(tmp_path):
    assert shutil.which("umoci"), "install umoci"
    stack = [
        {
            **dict.fromkeys(("usr", "usr/lib", "etc", "opaque", "opaque/kept", "swap", "swap/in"), folder()),
            "usr/bin": folder(0o555),
            "usr/bin/tool": file("tool", 0o755),
            "usr/bin/same": hardlink("usr/bin/tool"),
            "usr/lib/old": "old",
            "lib": symlink("usr/lib"),
            "absolute": symlink("/usr/lib"),
            "dangling": symlink("../../made/later"),
            "replaced": symlink("etc"),
            "etc/gone": "gone",
            "opaque/old": "old",
            "opaque/kept/old": "old",
            "tmp": folder(0o1777),
            "pipe": special(tarfile.FIFOTYPE, mode=0o640),
            "caf\udce9": file("not UTF-8", mtime=MTIME + 0.25),
            LONG: file("long", mtime=-5),
            "far": symlink(LONG),
        },
        {
            "lib/new": "through a link",
            "absolute/.wh.old": "",
            "dangling/file": "made",
            "replaced": folder(),
            "/etc/absolute": "a",
            "../../etc/../etc/above": "b",
            "etc/.wh.gone": "",
            "etc/.wh.never": "",
            "etc/fresh": "a whiteout hides only what is lower",
            "etc/.wh.fresh": "",
            "opaque/kept": folder(),
            "opaque/kept/new": "before the mark",
            "opaque/.wh..wh..opq": "",
            "opaque/new": "after it",
            "usr/bin/tool": file("no longer the same", 0o755),
            "usr/bin/third": hardlink("/lib/../usr/bin/same"),
            "linked": hardlink("lib/new"),
            "swap": "a file",
        },
        images.tar({"swap": folder(), f"{LONG}2": "GNU", "near": symlink(f"{LONG}2")}, tarfile.GNU_FORMAT),
        images.tar({"u" * 90 + "/" + "v" * 90: "ustar"}, tarfile.USTAR_FORMAT),
        {},
        *random_layers(Random(0), 95),
    ]
    images.build(tmp_path / "image", *stack)
    umoci = [
        "umoci",
        "raw",
        "unpack",
        "--rootless",
        "--image",
        f"{tmp_path}/image:latest",
        tmp_path / "umoci",
    ]
    subprocess.run(umoci, check=True, umask=0o022)
    blobs, passed = blobs_of(tmp_path, *stack), []
    with layers.new(str(tmp_path)) as draft:
        unpack(blobs, draft, passed.append)
        ours, theirs = listing(draft.path), listing(tmp_path / "umoci")
    # umoci leaves a folder's time changed when an opaque mark above it removes something from it.
    assert ours.pop("opaque/kept")[2] == MTIME * 10**9 and theirs.pop("opaque/kept")
    assert ours == theirs and ours["usr/lib/new"][1] == b"through a link"
    assert sum(passed) == sum(os.path.getsize(blob.path) for blob in blobs)


def test_root_gets_its_rights_as_the_owner_and_nothing_becomes_a_mark(tmp_path):
    marks = {"SCHILY.xattr.user.overlay.opaque": "y", "SCHILY.xattr.user.overlay.redirect": "/etc"}
    layer = {
        ".": folder(0o555),
        "bin": folder(0o2555, pax_headers=marks),
        "bin/su": file("", 0o6011),
        "shadow": file("", 0),
        "null": "lower",
    }
    devices = {"null": special(tarfile.CHRTYPE), "disk": special(tarfile.BLKTYPE), "same": hardlink("null")}
    with layers.new(str(tmp_path)) as draft:
        unpack(blobs_of(tmp_path, layer, devices), draft)
        root = Path(draft.path)
        found = {str(path.relative_to(root)): path for path in (root, *root.rglob("*"))}
        modes = {name: stat.S_IMODE(path.stat().st_mode) for name, path in found.items()}
        assert modes == {".": 0o755, "bin": 0o755, "bin/su": 0o711, "shadow": 0o600}
        assert not [name for name in os.listxattr(root / "bin") if name.startswith("user.")]


def test_no_name_or_link_reaches_outside(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "canary").write_text("safe")
    before = listing(outside), outside.stat(), (outside / "canary").stat().st_ctime_ns
    links = {"up": symlink("../outside"), "full": symlink(str(outside)), "last": symlink(f"{outside}/canary")}
    root = apply(tmp_path / "root", links, {"up/.wh.canary": "", "full/.wh..wh..opq": ""})
    assert (root / "up/canary").read_text() == "safe"  # the host does follow it
    for target in ("../outside/canary", f"{outside}/canary", "up/canary", "full/canary"):
        with pytest.raises(BadLayer, match="which is no file"):
            apply(root, {"stolen": hardlink(target)})
    writes = dict.fromkeys(("up/canary", "full/canary", "../outside/canary", f"{outside}/canary"), "x")
    apply(root, writes, {"twin": hardlink("last"), "last": "x", "up": folder(0o700)}, {".wh.full": ""})
    assert (root / "outside/canary").read_text() == "x" and (root / "twin").is_symlink()
    assert (listing(outside), outside.stat(), (outside / "canary").stat().st_ctime_ns) == before


@pytest.mark.parametrize("form", ["gnu", "0.0", "0.1", "1.0"])
def test_sparse_files_keep_their_holes(tmp_path, form):
    with open(tmp_path / "sparse", "wb") as sparse:
        for number in range(60):
            os.pwrite(sparse.fileno(), b"data%d" % number, (number + 1) << 16)
        sparse.truncate(5 << 20)
    (tmp_path / "next").write_text("next")
    options = ["--format=gnu"] if form == "gnu" else ["--format=pax", f"--sparse-version={form}"]
    data = subprocess.check_output(["tar", "-cS", *options, "sparse", "next"], cwd=tmp_path)
    root = apply(tmp_path / "root", data)
    assert (root / "sparse").read_bytes() == (tmp_path / "sparse").read_bytes()
    assert (root / "sparse").stat().st_blocks < 2048 and (root / "next").read_text() == "next"
    with pytest.raises(BadLayer, match="more than 1,000,000 bytes"):
        apply(root, data, limits=Limits(size=1_000_000))


def test_members_frames_and_padding_are_read_through(tmp_path):
    data = images.tar({"zeros": bytes(3 << 20), "last": "x"})
    skippable = b"\x50\x2a\x4d\x18\2\0\0\0ab"
    for compression, gap in (("gzip", b""), ("gzip", bytes(9)), ("zstd", skippable)):
        parts = [images.compress(part, compression) + gap for part in (data[:700], b"", data[700:])]
        root = apply(tmp_path / f"root{len(gap)}", gap.strip(b"\0") + b"".join(parts))
        assert (root / "zeros").stat().st_size == 3 << 20 and (root / "last").read_text() == "x"


REFUSED = {
    "not a tar archive": b"text" * 200,
    "header is damaged": PLAIN[:3584] + b"b" + PLAIN[1:],
    "archive is cut short": PLAIN[:2000],
    "goes on after an empty header": bytes(512) + PLAIN,
    "gzip stream is cut short": gzip.compress(PLAIN)[:-4],
    "zstd stream is cut short": images.compress(PLAIN, "zstd")[:-1],
    "cannot be decompressed": gzip.compress(PLAIN) + b"more",
    "compressed with xz": b"\xfd7zXZ\0" + PLAIN,
    "bytes of headers": {"a": file(pax_headers={"comment": "x" * (1 << 20)})},
    "is too long": {"a/" * 2000 + "b": ""},
    "path of 'a/b' is too long": {"a": symlink(("c" * 200 + "/") * 20), "a/b/c": ""},
    "File name too long": {"a" * 300: ""},
    "zero byte": {"a": file(pax_headers={"path": "a\0b"})},
    "is not a time": {"a": file(pax_headers={"mtime": "soon"})},
    "map is damaged": {"a": file("x", pax_headers={"GNU.sparse.size": "1", "GNU.sparse.map": "5,1"})},
    "unknown type": {"a": special(b"M")},
    "would replace the root": {"..": symlink("/")},
    "names no entry": {"a/.wh...": ""},
    "levels of symbolic links": {"a": symlink("a"), "a/b": ""},
    "Not a directory": {"a": "", "a/b": ""},
    "which is no file": {"a": folder(), "b": hardlink("a")},
    "more than 50 entries": {"a/" * 60 + "b": ""},
    "more than 2,000,000 bytes": gzip.compress(PLAIN + bytes(2_000_000)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_layer_is_refused_with_its_cause(tmp_path, cause):
    with pytest.raises(BadLayer, match=cause):
        apply(tmp_path / "root", REFUSED[cause], limits=Limits(2_000_000, 50))


def test_a_refusal_names_the_layer_and_leaves_nothing(tmp_path):
    large = {"\x1b[2J": hardlink("none"), "rest": bytes(4 << 20)}  # the owner is still sending
    good, bad = blobs_of(tmp_path, PLAIN, large, compressions=[None])
    (tmp_path / "outer").write_bytes(b"before" + PLAIN + b"after")
    inner = Blob(str(tmp_path / "outer"), good.diff_id, 6, len(PLAIN))
    for blob, cause in (
        (bad, "is a hard link"),
        (good._replace(diff_id=bad.diff_id), "does not match its diff ID"),
        (good._replace(size=1 << 20), "is cut short"),
    ):
        with pytest.raises(SetupError, match=f"layer 2 of 2: .*{cause}") as refusal:  # noqa: SIM117
            with layers.new(str(tmp_path)) as draft:
                unpack([inner, blob], draft)
        assert refusal.value.remedy and refusal.value.message.isprintable()
        assert not os.path.exists(draft.folder)


def test_a_full_disk_is_named_and_freed(tmp_path):
    [blob] = blobs_of(tmp_path, {"large": bytes(2 << 20)})
    script = f"""if True:
        import os, fumehood
        from fumehood.environment import layers
        from fumehood.environment.unpack import Blob, unpack
        try:
            with layers.new(os.environ["FUMEHOOD_HOME"]) as draft:
                unpack([{blob!r}], draft)
        except fumehood.SetupError as error:
            print(error, error.remedy, os.path.exists(draft.folder))"""
    (tmp_path / "small").mkdir()
    small_disk = [sys.executable, Path(images.__file__).with_name("small_disk.py"), tmp_path / "small", "1m"]
    said = subprocess.check_output([*small_disk, sys.executable, "-c", script], text=True)
    assert "No space left on device free some space" in said and said.endswith("False\n")


@pytest.mark.parametrize("is_confined", [True, False])
def test_a_process_that_was_taken_over_can_do_nothing_else(tmp_path, is_confined):
    (tmp_path / "root").mkdir()
    (canary := tmp_path / "canary").touch()
    script = f"""if True:
        import os, socket
        from fumehood.environment.unpack import worker
        os.chdir({str(tmp_path)!r} + "/root")
        if {is_confined}:
            worker.confine(os.open(".", os.O_RDONLY))
        made = os.open("made", os.O_WRONLY | os.O_CREAT)
        for act in (
            lambda: os.open("../canary", os.O_WRONLY),
            lambda: os.utime({str(canary)!r}, (1, 1)),
            lambda: os.chmod(made, 0o4700),
            lambda: os.setxattr(made, "user.overlay.opaque", b"y"),
            lambda: os.mknod("whiteout", 0o020600),
            lambda: socket.socket(),
            lambda: os.kill(os.getppid(), 0),
            lambda: os.fork() or os._exit(0),
        ):
            try:
                act()
            except OSError:
                continue
            os.pwrite(made, b"x", os.fstat(made).st_size)
        try:
            os.execv("missing", ["missing"])
        except OSError as error:
            os._exit(error.errno)"""
    status = subprocess.run([sys.executable, "-c", script]).returncode
    effects = status, (tmp_path / "root/made").stat().st_size, canary.stat().st_mtime == 1
    assert effects == ((errno.ENOSYS, 0, False) if is_confined else (errno.ENOENT, 8, True))


def test_a_process_that_is_not_confined_gets_no_layer(tmp_path, monkeypatch):
    read_back = client.mismatches
    monkeypatch.setattr(client, "mismatches", lambda _, *rest: read_back(os.getpid(), *rest))
    with layers.new(str(tmp_path)) as draft:
        with pytest.raises(SetupError, match=r"cannot confine.*seccomp.*not the draft.*host's network"):
            unpack(blobs_of(tmp_path, PLAIN), draft)
        assert os.listdir(draft.path) == []
