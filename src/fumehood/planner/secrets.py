"""Which files hold secrets that git does not have, and what stands in for a hidden file."""

import os
import re
import stat
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fumehood.errors import FumehoodError
from fumehood.ipc.plan import Repository, StandIn
from fumehood.planner.git_settings import FILTER
from fumehood.workspace.files.host import Host, Trace, nearest, parent
from fumehood.workspace.git.command import Git
from fumehood.workspace.git.ls_files import may_track, tracked
from fumehood.workspace.git.tracked import Tracked, is_as_tracked
from fumehood.workspace.project import ledger
from fumehood.workspace.sensitive import secret_files

MAX_PADDING = 1024  # the rest of a large stand-in is a hole
TEMPLATES = (".example", ".sample", ".template", ".dist")


class Indexes:
    """Says which repository a path is in, and whether it is tracked there."""

    def __init__(
        self, host: Host, repositories: Iterable[Repository], untrusted: tuple[str, ...], search: str
    ) -> None:
        self._host, self._asking = host, (untrusted, search)
        self._by_top = {repository.top: repository for repository in repositories}

    def repository_of(self, path: str) -> Repository | None:
        return self._by_top.get(nearest(parent(path), self._by_top))

    def by_repository(self, paths: Iterable[str]) -> dict[Repository, list[str]]:
        groups: dict[Repository, list[str]] = {}
        for path in paths:
            if (repository := self.repository_of(path)) and "/.git/" not in path[len(repository.top) :]:
                groups.setdefault(repository, []).append(path)
        return groups

    def tracked(self, paths: Iterable[str]) -> dict[str, Tracked]:
        """If git cannot tell, nothing is tracked, which hides the most."""
        found: dict[str, Tracked] = {}
        for repository, group in self.by_repository(paths).items():
            found |= self._host.cached(_tracked, repository, tuple(group), *self._asking)
        return found

    def indexed(self, path: str, entry: Tracked) -> bytes | None:
        """The version that git has, if it can stand in for the working file."""
        if not (repository := self.repository_of(path)) or not 0 < entry.size <= MAX_PADDING:
            return None
        git = Git(self._asking[0], {"PATH": self._asking[1]})
        try:
            content = git.run(repository.git_dir, repository.top, "cat-file", "blob", entry.blob)
        except (FumehoodError, OverflowError):
            return None
        return content if len(content) == entry.size else None


def _tracked(
    host: Host, repository: Repository, paths: tuple[str, ...], untrusted: tuple[str, ...], search: str
) -> dict[str, Tracked]:
    index = host.lstat(f"{repository.git_dir}/index")
    if not (index and stat.S_ISREG(index.st_mode) and may_track(repository.git_dir, repository.top, paths)):
        return {}
    try:
        return tracked(Git(untrusted, {"PATH": search}), repository.git_dir, repository.top, paths)
    except FumehoodError:
        return {}


class SecretFile(NamedTuple):
    file: Trace
    why: str
    stand_in: bytes
    name: str = ""  # the path whose name gave the stand-in its format


def candidates(host: Host, root: str, paths: Iterable[str], workspace: str) -> dict[str, SecretFile]:
    """Those of the paths that hold a secret, by their real paths."""
    found = {}
    for path in paths:
        if kind := secret_files.kind_of(path[len(root) :]):
            file, text = host.trace(path), host.read(path)
            note = secret_files.note(os.path.relpath(path, workspace))
            if stat.S_ISFIFO(file.mode):  # a password manager's
                found[file.real] = SecretFile(file, kind.why, f"# {note}\n".encode())
            elif not text or any(_is_template(host, path + ending, file, text) for ending in TEMPLATES):
                continue
            elif stand_in := kind.stand_in(os.fsdecode(text), note):
                found[file.real] = SecretFile(file, kind.why, os.fsencode(stand_in), path)
    return found


def _is_template(host: Host, path: str, file: Trace, text: bytes) -> bool:
    """Whether `path` is a separate, equal file. A run can link to a hidden file, but cannot copy it."""
    found = host.lstat(path)
    is_apart = found and stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and path != file.real
    return bool(is_apart) and host.read(path) == text


def is_copied_stand_in(host: Host, path: str) -> bool:
    """Such a file stays hidden all the same, since a secret may have been added to it."""
    found = host.lstat(path)
    is_file = found is not None and stat.S_ISREG(found.st_mode)
    return is_file and secret_files.note("").rstrip().encode() in host.read(path)


def is_only_stand_in(host: Host, secret: SecretFile) -> bool:
    """Whether it is a copied stand-in, with nothing added that would be hidden."""
    path, shown = secret.file.real, secret.stand_in.splitlines()
    return is_copied_stand_in(host, path) and all(
        line in shown or re.fullmatch(rb"|# \w+ is hidden|# Fumehood hides .*", line)
        for line in host.read(path).splitlines()
    )


def is_public(host: Host, state: str, path: str, entry: Tracked | None) -> bool:
    """Content that git has is public. A tracked name alone is not enough: the file may have a new key."""
    if entry is None or is_as_tracked(path, entry):
        return entry is not None
    was_hidden = any(host.lstat(ledger.entry(state, kind, path)) for kind in ("secret", "planted"))
    return not was_hidden and not secret_files.looks_secret(os.fsdecode(host.read(path)))


def stand_in(path: str, content: bytes, entry: Tracked | None) -> StandIn:
    if entry and stat.S_ISLNK(entry.mode) and os.path.islink(path):
        target = os.fsencode(os.readlink(path))
        return StandIn(path, target, len(target), entry.mode)
    if entry is None or not entry.size:
        return StandIn(
            path, content, len(content), entry.mode if entry and entry.mode != 0o120000 else 0o100644
        )
    padded = content[: entry.size].ljust(min(entry.size, MAX_PADDING), b"\n")
    return StandIn(path, padded, entry.size, 0o100644 if stat.S_ISLNK(entry.mode) else entry.mode)


def git_lines(top: str, paths: Sequence[str]) -> dict[str, bytes]:
    """For `info/exclude` and `info/attributes`: git neither lists these paths nor reads them."""
    patterns = [re.sub(r"[\\*?\[ ]", r"\\\g<0>", path[len(top) :]).replace("\n", "?") for path in paths]
    escaped = [pattern.replace("\\", "\\\\").replace('"', '\\"') for pattern in patterns]
    quoted = [f'"{pattern}{beneath}"' for pattern in escaped for beneath in ("", "/**")]
    attributes = [f"{pattern} filter={FILTER} -text -ident !working-tree-encoding" for pattern in quoted]
    return {
        name: os.fsencode("".join(f"{line}\n" for line in ("", "# Hidden in this sandbox", *lines)))
        for name, lines in (("exclude", patterns), ("attributes", attributes))
    }
