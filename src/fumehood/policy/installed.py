"""The index that pip, npm or cargo uses by default, as read from the tool's own installation."""

import glob
import mmap
import os
import re
import shutil
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple


class Default(NamedTuple):
    hosts: tuple[str, ...]  # the index first
    file: str  # where they were read


@lru_cache(maxsize=1)
def pip() -> Default | None:
    """Prefers the pip that Python bundles: a virtual environment's may lie in a workspace."""
    import importlib.util
    import sysconfig
    import zipfile

    inner = "_internal/models/index.py"
    folders = [
        f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled",
        sysconfig.get_config_var("WHEEL_PKG_DIR"),
    ]
    files = [path for top in folders if top for path in glob.glob(f"{glob.escape(top)}/pip-*.whl")]
    if (spec := importlib.util.find_spec("pip")) and spec.origin:
        files.append(f"{os.path.dirname(spec.origin)}/{inner}")
    for path in files:
        try:
            with open(path, "rb") as file:
                code = zipfile.ZipFile(file).read(f"pip/{inner}") if path.endswith(".whl") else file.read()
        except (OSError, KeyError, zipfile.BadZipFile):
            continue
        shape = rb'\nPyPI = PackageIndex\(\s*"https://([\w.-]+)/",\s*file_storage_domain="([\w.-]+)"'
        if found := re.search(shape, code.replace(b"'", b'"')):
            return Default((found[1].decode(), found[2].decode()), path)
    return None


def _npm_program() -> str:
    return os.path.realpath(program) if (program := shutil.which("npm")) else ""


def _npm_root(program: str) -> str:
    return os.path.dirname(os.path.dirname(program))


def npm_prefix() -> str:
    prefix, found, _ = _npm_root(_npm_program()).rpartition("/lib/node_modules/")
    return prefix if found else ""


def npm_files(program: str) -> list[str]:
    """Where an npm may keep its defaults. `program` has no link in it, or is empty."""
    inner = "@npmcli/config/lib/definitions/definitions.js"
    names = (f"node_modules/{inner}", f"../{inner}", "lib/utils/config/definitions.js")
    return [f"{_npm_root(program)}/{name}" for name in names if program]


def npm() -> Default | None:
    return npm_in(npm_files(_npm_program()))


def npm_in(files: Iterable[str]) -> Default | None:
    for path in files:
        if host := _only(path, rb"\('registry', \{\s*default: 'https://([\w.-]+)/'"):
            return Default((host,), path)
    return None


def cargo() -> Default | None:
    program = shutil.which("cargo")
    rustup = os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup")
    behind = sorted(glob.glob(f"{glob.escape(rustup)}/toolchains/*/bin/cargo"), reverse=True)
    return cargo_in([os.path.abspath(program), *behind] if program else ())


def cargo_in(programs: Iterable[str]) -> Default | None:
    """The index names the host of its downloads only when asked, so all of its domain is allowed."""
    for path in programs:
        if domain := _only(path, rb"https://index\.([a-z]+\.[a-z]+)/") or _only(
            path, rb"index\.([a-z]+\.io)/"
        ):
            return Default((f"index.{domain}", f"*.{domain}"), path)
    return None


def _only(path: str, pattern: bytes) -> str | None:
    """What a pattern captures in a file, if that is always the same."""
    try:
        return _search(path, pattern, os.stat(path).st_ctime_ns) if os.path.isfile(path) else None
    except (OSError, ValueError):
        return None


@lru_cache(maxsize=32)
def _search(path: str, pattern: bytes, changed: int) -> str | None:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        found: set[bytes] = set(re.findall(pattern, content))
    return found.pop().decode() if len(found) == 1 else None
