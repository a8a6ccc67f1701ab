"""publish.py pypi|npm|conda|cargo URL: fills the current folder with such an index, for a case's setup.

Each index has a package `greet`. On PyPI and npm it depends on a second one, `words`.
"""

import hashlib
import io
import json
import sys
import tarfile
import zipfile
from pathlib import Path


def write(name: str, content: bytes | str) -> None:
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def tarball(files: dict[str, str], compression: str = "gz") -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(text), 0o755 if text.startswith("#!") else 0o644
            archive.addfile(entry, io.BytesIO(text.encode()))
    return buffer.getvalue()


def pypi(url: str) -> None:
    greet = "import words\ndef main():\n    print(words.HELLO)\n"
    for name, code in {"words": "HELLO = 'hello from the index'\n", "greet": greet}.items():
        info, wheel = f"{name}-1.0.dist-info", f"{name}-1.0-py3-none-any.whl"
        files = {
            f"{name}.py": code,
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        if name == "greet":
            files[f"{info}/METADATA"] += "Requires-Dist: words\n"
            files[f"{info}/entry_points.txt"] = "[console_scripts]\ngreet = greet:main\n"
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(wheel, "w") as archive:
            for path, text in files.items():
                archive.writestr(path, text)
        digest = hashlib.sha256(Path(wheel).read_bytes()).hexdigest()
        write(
            f"simple/{name}/index.html", f'<!DOCTYPE html><a href="{url}/{wheel}#sha256={digest}">{wheel}</a>'
        )


def npm(url: str) -> None:
    packages = {
        "words": ("module.exports = 'hello from the index';\n", {}),
        "greet": (
            "#!/usr/bin/env node\nconsole.log(require('words'));\n",
            {"dependencies": {"words": "1.0.0"}, "bin": {"greet": "index.js"}},
        ),
    }
    for name, (code, fields) in packages.items():
        manifest = {"name": name, "version": "1.0.0", **fields}
        packed = tarball({"package/package.json": json.dumps(manifest), "package/index.js": code})
        write(f"{name}.tgz", packed)
        manifest["dist"] = {"tarball": f"{url}/{name}.tgz", "shasum": hashlib.sha1(packed).hexdigest()}
        write(
            name,
            json.dumps({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}}),
        )


def conda(url: str) -> None:
    record = {"name": "greet", "version": "1.0", "build": "0", "build_number": 0, "noarch": "generic"}
    script = "#!/bin/sh\necho hello from the index\n"
    files = {"info/index.json": json.dumps(record), "info/files": "bin/greet\n", "bin/greet": script}
    write("noarch/greet-1.0-0.tar.bz2", packed := tarball(files, "bz2"))
    record |= {"depends": [], "size": len(packed), "sha256": hashlib.sha256(packed).hexdigest()}
    write("noarch/repodata.json", json.dumps({"packages": {"greet-1.0-0.tar.bz2": record}}))


def cargo(url: str) -> None:
    files = {
        "greet-1.0.0/Cargo.toml": '[package]\nname = "greet"\nversion = "1.0.0"\n',
        "greet-1.0.0/src/lib.rs": 'pub const HELLO: &str = "hello from the index";\n',
    }
    write("crates/greet/1.0.0/download", packed := tarball(files))
    write("config.json", json.dumps({"dl": f"{url}/crates"}))
    digest = hashlib.sha256(packed).hexdigest()
    write(
        "gr/ee/greet",
        json.dumps({"name": "greet", "vers": "1.0.0", "deps": [], "features": {}, "cksum": digest}),
    )


if __name__ == "__main__":
    {"pypi": pypi, "npm": npm, "conda": conda, "cargo": cargo}[sys.argv[1]](sys.argv[2])
