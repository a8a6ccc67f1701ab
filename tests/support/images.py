"""Small OCI images, from dicts of files.

A layer is `{path: content}`, in order. Content is text or bytes for a file, or one of the entries below. A
whiteout is an empty file of that name, such as `etc/.wh.motd`. A layer may also be a tar archive's bytes.
"""

import gzip
import hashlib
import importlib
import io
import json
import platform
import shutil
import subprocess
import tarfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fumehood.protocols.codings import ZSTD

MTIME = 1_700_000_000
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
MEDIA_TYPE = "application/vnd.oci.image."
PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Member(NamedTuple):
    type: bytes
    data: bytes
    fields: dict  # of a TarInfo


def file(data="", mode=0o644, **fields):
    return Member(tarfile.REGTYPE, data.encode() if isinstance(data, str) else data, {"mode": mode, **fields})


def folder(mode=0o755, **fields):
    return Member(tarfile.DIRTYPE, b"", {"mode": mode, **fields})


def symlink(target, **fields):
    return Member(tarfile.SYMTYPE, b"", {"linkname": target, "mode": 0o777, **fields})


def hardlink(target, **fields):
    return Member(tarfile.LNKTYPE, b"", {"linkname": target, **fields})


def special(kind, **fields):
    return Member(kind, b"", fields)


def tar(files, form=tarfile.PAX_FORMAT):
    """`files` may be a list of pairs, in which a name can come twice."""
    if isinstance(files, bytes):
        return files
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=form) as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            member = content if isinstance(content, Member) else file(content)
            info = tarfile.TarInfo(name)
            info.type, info.size, info.mtime = member.type, len(member.data), MTIME
            for field, value in member.fields.items():
                setattr(info, field, value)
            archive.addfile(info, io.BytesIO(member.data))
    return out.getvalue()


def compress(data, compression):
    if compression == "zstd":
        return importlib.import_module(ZSTD).compress(data)
    return gzip.compress(data, 1, mtime=0) if compression == "gzip" else data


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def add_blob(layout, data, kind):
    """Returns its descriptor."""
    blobs = Path(layout, "blobs/sha256")
    blobs.mkdir(parents=True, exist_ok=True)
    (blobs / digest(data).removeprefix("sha256:")).write_bytes(data)
    return {"mediaType": MEDIA_TYPE + kind, "digest": digest(data), "size": len(data)}


def build(layout, *layers, compression="gzip", **options):
    """Adds an image to an OCI folder, in the place of any with that tag. Returns the manifest's digest.

    `compression` may be None. The options are those of `assemble`.
    """
    archives = [tar(layer) for layer in layers]
    blobs = [compress(archive, compression) for archive in archives]
    return assemble(layout, blobs, list(map(digest, archives)), compression, **options)


def assemble(
    layout, blobs, diff_ids, compression="gzip", tag="latest", config=None, architecture=ARCHITECTURE
):
    """`config` has the keys of an image's, such as Env, WorkingDir and User."""
    kind = "layer.v1.tar" + (f"+{compression}" if compression else "")
    settings = {
        "architecture": architecture,
        "os": "linux",
        "config": {"Env": [PATH], **(config or {})},
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": MEDIA_TYPE + "manifest.v1+json",
        "config": add_blob(layout, json.dumps(settings).encode(), "config.v1+json"),
        "layers": [add_blob(layout, blob, kind) for blob in blobs],
    }
    entry = add_blob(layout, json.dumps(manifest).encode(), "manifest.v1+json")
    entry["annotations"] = {"org.opencontainers.image.ref.name": tag}
    index = Path(layout, "index.json")
    known = json.loads(index.read_text())["manifests"] if index.exists() else []
    others = [other for other in known if other.get("annotations") != entry["annotations"]]
    index.write_text(json.dumps({"schemaVersion": 2, "manifests": [*others, entry]}))
    Path(layout, "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return entry["digest"]


@cache
def busybox_layer():
    program = shutil.which("busybox")
    assert program, "install busybox-static"
    applets = subprocess.run([program, "--list"], capture_output=True, text=True, check=True).stdout.split()
    return tar(
        {
            **dict.fromkeys(("bin", "etc", "home", "usr", "usr/bin", "var"), folder()),
            "root": folder(0o700),
            "tmp": folder(0o1777),
            "bin/busybox": file(Path(program).read_bytes(), 0o755),
            **{f"bin/{name}": symlink("busybox") for name in applets if name != "busybox"},
            "usr/bin/env": symlink("/bin/busybox"),
            "etc/passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/home:/bin/false\n",
            "etc/group": "root:x:0:\nnogroup:x:65534:\n",
        }
    )


def busybox(layout, *layers, tag="latest", **options):
    """An image with a shell and the usual tools, and then `layers`. Returns its `oci:` reference."""
    build(layout, busybox_layer(), *layers, tag=tag, **options)
    return f"oci:{layout}:{tag}"
